"""A cost model's named constants: their physical values and bounds, and the values in force."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from tilefwk.base.caching import cached_property

Constants: TypeAlias = Mapping[str, float]


@dataclass(frozen=True)
class Constant:
    """A fit starts at `physical` and stays within [low, high], all above zero."""

    name: str
    physical: float
    low: float
    high: float
    meaning: str


@dataclass(frozen=True)
class Calibration:
    """A user's own constants, by op kind, for the chips of one architecture."""

    name: str
    npu_arch: int
    values: Mapping[str, Constants] = field(hash=False)


@dataclass(frozen=True)
class CostModel:
    """Raise `version` whenever a formula changes a time: stored results then count as stale."""

    version: int
    declared: Mapping[int, tuple[Constant, ...]]  # by NpuArch
    fitted_file: Path | None = None  # {NpuArch: {name: value}}, written by `make refit`

    @cached_property
    def shipped(self) -> dict[int, dict[str, float]]:
        """The fitted values, and the physical one for any constant that no data reaches."""
        path = self.fitted_file
        fitted = json.loads(path.read_text()) if path and path.exists() else {}
        return {
            arch: {
                constant.name: float(
                    fitted.get(str(arch), {}).get(constant.name, constant.physical)
                )
                for constant in constants
            }
            for arch, constants in self.declared.items()
        }
