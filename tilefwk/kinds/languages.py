"""A tiling in the terms of a kernel language: PyPTO or Triton."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilefwk.base.arithmetic import round_up

_ADJUSTED = "sizes were adjusted to {}, so the times are of a different tiling"
PYPTO_ADJUSTED = _ADJUSTED.format("PyPTO's alignment, rank and buffers")
TRITON_ADJUSTED = _ADJUSTED.format("powers of two that fit Triton's buffers")


class TileSetting(NamedTuple):
    code: str | None  # a Python expression; None where the tiling has no such form
    note: str = ""
    details: Mapping[str, Any] = {}


NO_PYPTO_FIT = TileSetting(None, "no tile of PyPTO's alignment near this one fits the buffers")


def pypto_call(call: str, notes: Mapping[str, bool], **details: Any) -> TileSetting:
    """`notes` says of each remark whether it applies."""
    return TileSetting(f"pypto.{call}", _joined(notes), details)


def triton_config(
    blocks: Mapping[str, Any], notes: Mapping[str, bool], **details: Any
) -> TileSetting:
    """Triton on Ascend takes neither num_warps nor num_stages."""
    return TileSetting(f"triton.Config({blocks!a})", _joined(notes), details)


def aligned_sizes(size: int, unit: int) -> tuple[int, int]:
    """Rounded up, and rounded down."""
    return round_up(size, unit), max(size // unit, 1) * unit


def triton_block(size: int, length: int) -> int:
    """The nearest power of two, as upstream Triton needs, which covers an axis if `size` does."""
    return 1 << ((length - 1).bit_length() if size >= length else round(math.log2(size)))


def _joined(notes: Mapping[str, bool]) -> str:
    return "; ".join(note for note, applies in notes.items() if applies)
