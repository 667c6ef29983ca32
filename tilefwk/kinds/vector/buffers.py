"""What a tile takes of the unified buffer (UB)."""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.hardware.chip import KIB
from tilefwk.kinds.vector.kernel import VectorKernel
from tilefwk.kinds.vector.layout import BLOCK_BYTES, Extent, PlaneLayout, shared_layout
from tilefwk.kinds.vector.primitives import PRIMITIVES

_BLOCK_BITS = 8 * BLOCK_BYTES
_SCRATCH_BYTES = 8 * KIB  # what ATT sets aside for library routines, and again for masks
_LIBRARY_ROUTINES = {"sigmoid", "tanh", "erf", "sin", "cos", "pow", "sign", "transpose"}


class Buffers(NamedTuple):
    """The buffers of one size."""

    bits: int
    spans_rows: bool
    spans_cols: bool
    queues: int  # of loads and stores, which buffering multiplies
    temporaries: int


@dataclass(frozen=True, eq=False)  # `ub_use` is memoised, so a kernel has just one
class UbUse:
    """Gives the bytes of a tile, for integers and arrays alike. They never fall as it grows."""

    by_size: tuple[Buffers, ...]
    scratch_bytes: int
    by_name: tuple[tuple[str, Buffers], ...] = ()  # the same buffers, for messages

    def __call__(self, tile_rows: Numbers, tile_cols: Numbers, buffering: Numbers = 2) -> Numbers:
        total = 0
        for bits, spans_rows, spans_cols, queues, temporaries in self.by_size:
            length = tile_cols if spans_cols else tile_rows if spans_rows else 1
            blocks = (length * bits + (_BLOCK_BITS - 1)) // _BLOCK_BITS
            if spans_rows and spans_cols:
                blocks = blocks * tile_rows
            total = total + (queues * buffering + temporaries) * blocks
        return self.scratch_bytes + BLOCK_BYTES * total

    def itemised(self, tile_rows: int, tile_cols: int, buffering: int) -> str:
        parts = []
        for name, buffers in self.by_name:
            copies = buffers.queues * buffering + buffers.temporaries
            total = UbUse((buffers,), 0)(tile_rows, tile_cols, buffering)
            parts.append(f"{name} {copies} x {total // copies:,}")
        return ", ".join([*parts, f"scratch {self.scratch_bytes:,}"])


@lru_cache(maxsize=4096)
def ub_use(kernel: VectorKernel) -> UbUse:
    layout = shared_layout(kernel)
    streams = layout.loads if kernel.only_copies else (*layout.loads, *layout.stores)
    steps = [step for step in kernel.steps if step.is_instruction]
    uses_library = any(step.is_reduction or step.primitive in _LIBRARY_ROUTINES for step in steps)
    uses_masks = any(
        step.primitive == "where" or PRIMITIVES[step.primitive].is_compare for step in steps
    )
    named = Counter((each.name, each.element_bits, each.extent) for each in streams)
    queues = Counter((each.element_bits, each.extent) for each in streams)
    temporaries = _temporaries(layout)
    by_size = tuple(
        Buffers(bits, *extent, queues[bits, extent], temporaries[bits, extent])
        for bits, extent in {**queues, **temporaries}
    )
    by_name = (
        *((name, Buffers(bits, *extent, n, 0)) for (name, bits, extent), n in named.items()),
        *(
            ("temporaries", Buffers(bits, *extent, 0, n))
            for (bits, extent), n in temporaries.items()
        ),
    )
    return UbUse(by_size, _SCRATCH_BYTES * (uses_library + uses_masks), by_name)


@lru_cache(maxsize=4096)  # a model's ops have few widths
def most_fitting(
    use: UbUse, on_rows: bool, other: int, limit_bytes: int, buffering: int = 2
) -> int:
    """Return the most rows, or cols, that fit beside `other` of the other side; 0 if none do.

    It is `sys.maxsize` where they fit and no buffer spans that side.
    """

    def use_at(size: int) -> Numbers:
        return use(size, other, buffering) if on_rows else use(other, size, buffering)

    fixed = use_at(0)
    if fixed > limit_bytes:
        return 0
    # But for rounding up to blocks, which this size is free of, the use is a straight line.
    if not (growth := use_at(_BLOCK_BITS) - fixed):
        return sys.maxsize
    size: int = (limit_bytes - fixed) * _BLOCK_BITS // growth
    # Fewer cols save nothing until the widest type gives up a block.
    step = 1 if on_rows else _BLOCK_BITS // max(use.by_size).bits
    size -= size % step
    while use_at(size) > limit_bytes:
        size -= step
    return size


def _temporaries(layout: PlaneLayout) -> Counter[tuple[int, Extent]]:
    """The most of each size that are live at once. A result may overwrite a dying operand."""
    steps = layout.kernel.steps
    stored = {index for index, _ in layout.kernel.stores}
    last_read = {operand: index for index, step in enumerate(steps) for operand in step.operands}
    live: dict[int, tuple[int, Extent]] = {}
    peak: Counter[tuple[int, Extent]] = Counter()
    for index, step in enumerate(steps):
        live = {each: size for each, size in live.items() if last_read[each] > index}
        if step.is_instruction and index not in stored:
            size = live[index] = dtype_bits(step.dtype), layout.extent(step.shape)
            peak[size] = max(peak[size], list(live.values()).count(size))
    return peak
