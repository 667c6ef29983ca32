"""What an op is tiled for: the chip, the AutoFuse settings, and what timings come from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.hardware import Chip
from tilefwk.sim.constants import Calibration

_DEFAULTS = AutoFuseConfig()


@dataclass(frozen=True)
class Target:
    chip: Chip
    config: AutoFuseConfig = _DEFAULTS
    calibration: Calibration | None = None
    toolchain: str = ""  # the user's tag for the software that measurements were made with

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"config": self.changed_settings()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Target":
        calibration = Calibration(**fields["calibration"]) if fields["calibration"] else None
        config = AutoFuseConfig(**fields["config"])
        return cls(Chip(**fields["chip"]), config, calibration, fields["toolchain"])

    def changed_settings(self) -> dict[str, Any]:
        defaults = vars(_DEFAULTS)
        return {name: value for name, value in vars(self.config).items() if value != defaults[name]}
