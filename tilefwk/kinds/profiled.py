"""A profiler row as the op kinds see it, free of any file's dialect."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod

from tilefwk.base.hardware import Chip

_MACS_PER_CYCLE = 16**3


@dataclass(frozen=True)
class Slot:
    """An input or output position. An empty shape is a scalar or an omitted optional tensor."""

    shape: tuple[int, ...]
    dtype: str | None  # canonical; None where the profiler gives none
    format: str = "ND"  # every plain layout is ND; padded ones keep their name (FRACTAL_NZ)

    @property
    def elements(self) -> int:
        """0 without a shape: neither a scalar nor an omitted tensor changes a tiling."""
        return prod(self.shape) if self.shape else 0

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) or "a scalar"


@dataclass(frozen=True)
class ProfiledKernel:
    """Omitted inputs may leave no empty slot, so readers go by dtype and rank."""

    op_type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]  # none where the profiler wrote N/A, as for in-place ops
    duration_us: float = 0.0
    mac_us: float | None = None  # the cube pipe's busy time, the only trace of a causal mask
    block_dim: int = 0
    clock_mhz: float | None = None  # from the row's cycle counters if they tell, else the chip's
    attributes: Mapping[str, str] = field(default_factory=dict)
    """msmodeling's columns without their `Runtime ` prefix, and `kv_lens` from `--kv-lens`."""
    chip: Chip | None = None

    @property
    def is_static(self) -> bool:
        """Whether it was compiled for its shapes, with its tiling as constants."""
        return self.attributes.get("op_state", "").lower() == "static"

    @property
    def most_macs(self) -> float | None:
        """The 16-bit products that the cubes had time for: by their busy time, else the row's."""
        time_us = self.mac_us or self.duration_us
        cores = self.block_dim or (self.chip.cube_cores if self.chip else 0)
        per_cycle = self.chip.fp16_macs_per_cycle if self.chip else _MACS_PER_CYCLE
        return time_us * (self.clock_mhz or 0) * cores * per_cycle or None


def left_out(slots: Iterable[Slot]) -> list[str]:
    """The assumption that names the inputs which an op has no field for, if there are any."""
    shown = [f"{slot.dtype or 'untyped'} {slot}" for slot in slots if slot.elements]
    return [f"these inputs are not timed: {', '.join(shown[:8])}"] if shown else []
