"""What a tile takes of the unified buffer (UB)."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from tilefwk.base.arithmetic import Numbers
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.hardware.chip import KIB
from tilefwk.kinds.vector.layout import BLOCK_BYTES, FULL, Extent, PlaneLayout
from tilefwk.kinds.vector.primitives import PRIMITIVES

_SCRATCH_BYTES = 8 * KIB  # what ATT sets aside for library routines, and again for masks
_LIBRARY_ROUTINES = {"sigmoid", "tanh", "erf", "sin", "cos", "pow", "sign", "transpose"}


@dataclass(frozen=True)
class Buffer:
    name: str
    bits: int
    extent: Extent
    count: int
    queued: bool  # a load or store queue, which buffering multiplies

    def size_bytes(self, tile_rows: Numbers, tile_cols: Numbers) -> Numbers:
        length = tile_cols if self.extent.cols else tile_rows if self.extent.rows else 1
        blocks = -(-length * self.bits // (8 * BLOCK_BYTES))
        return BLOCK_BYTES * (blocks * tile_rows if self.extent == FULL else blocks)


@dataclass(frozen=True)
class UbUse:
    buffers: tuple[Buffer, ...]
    scratch_bytes: int

    def __call__(self, tile_rows: Numbers, tile_cols: Numbers, buffering: Numbers = 2) -> Numbers:
        total = self.scratch_bytes
        for each in self.buffers:
            copies = each.count * buffering if each.queued else each.count
            total = total + copies * each.size_bytes(tile_rows, tile_cols)
        return total

    def itemised(self, tile_rows: int, tile_cols: int, buffering: int) -> str:
        parts = [
            f"{each.name} {each.count * (buffering if each.queued else 1)} x "
            f"{each.size_bytes(tile_rows, tile_cols):,}"
            for each in self.buffers
        ]
        return ", ".join([*parts, f"scratch {self.scratch_bytes:,}"])


@lru_cache(maxsize=4096)
def ub_use(layout: PlaneLayout) -> UbUse:
    streams = layout.loads if layout.kernel.only_copies else (*layout.loads, *layout.stores)
    queues = Counter((each.name, each.element_bits, each.extent) for each in streams)
    steps = [step for step in layout.kernel.steps if step.is_instruction]
    uses_library = any(step.is_reduction or step.primitive in _LIBRARY_ROUTINES for step in steps)
    uses_masks = any(
        step.primitive == "where" or PRIMITIVES[step.primitive].is_compare for step in steps
    )
    buffers = (
        *(Buffer(*key, count, queued=True) for key, count in queues.items()),
        *(
            Buffer("temporaries", *key, count, queued=False)
            for key, count in _temporaries(layout).items()
        ),
    )
    return UbUse(buffers, _SCRATCH_BYTES * (uses_library + uses_masks))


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
            live[index] = dtype_bits(step.dtype), layout.extent(step.shape)
            peak |= Counter(live.values())
    return peak
