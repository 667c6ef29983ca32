"""A tiling in the terms of a kernel language: PyPTO or Triton."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tilefwk.base.arithmetic import round_up

_ROUNDED = (
    "sizes were rounded to PyPTO's alignment, so the times are of a slightly different tiling"
)


class TileSetting(NamedTuple):
    code: str | None  # a Python expression; None where the tiling has no such form
    note: str = ""
    details: Mapping[str, Any] = {}


NO_PYPTO_FIT = TileSetting(None, "no tile of PyPTO's alignment near this one fits the buffers")


def pypto_call(call: str, *, is_rounded: bool, **details: Any) -> TileSetting:
    return TileSetting(f"lambda: pypto.{call}", _ROUNDED * is_rounded, details)


def triton_config(blocks: Mapping[str, Any], **details: Any) -> TileSetting:
    """Triton on Ascend takes neither num_warps nor num_stages."""
    return TileSetting(f"triton.Config({blocks!a})", details=details)


def aligned_sizes(size: int, unit: int) -> tuple[int, int]:
    """Rounded up, and rounded down."""
    return round_up(size, unit), max(size // unit, 1) * unit
