"""A profiler row as the op kinds see it, free of any CSV dialect."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Slot:
    """An input or output position. An empty shape is a scalar or an omitted optional tensor."""

    shape: tuple[int, ...]
    dtype: str | None  # canonical; None where the profiler gives none
    format: str = "ND"  # every plain layout is ND; padded ones keep their name (FRACTAL_NZ)


@dataclass(frozen=True)
class ProfiledKernel:
    op_type: str
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]  # none where the profiler wrote N/A, as for in-place ops
    duration_us: float = 0.0
    mac_us: float | None = None  # the cube pipe's busy time, the only trace of a causal mask
    block_dim: int = 0
    clock_mhz: float | None = None  # from the row's cycle counters
    attributes: Mapping[str, str] = field(default_factory=dict)
    """msmodeling's columns without their `Runtime ` prefix, and `kv_lens` from `--kv-lens`."""
