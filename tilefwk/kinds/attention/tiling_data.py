"""The launch record of a plan, with the tiling data of the vendor's fused infer attention."""

import struct
from functools import cache
from typing import NamedTuple

from tilefwk.base.arithmetic import round_up
from tilefwk.kinds.attention.record import LATENT_DIM, ROPE_DIM
from tilefwk.kinds.attention.space import MAX_FD_SLICE, MLA, SHORT_HEIGHT, Shape
from tilefwk.split import EndPoint, FlashDecodeResult, TileParams

_USED_CORES, _HEIGHT, _WIDTH, _ENDS = 12, 34, 35, 36  # positions, in words
# The words ahead of the end points, in the order of `encode`: sizes at 0, used cores at 12, pages
# at 20, the mask at 22 with its two signed token limits at 25, and buffers and tiles from 29 on.
_HEADER = struct.Struct("<7I20xI28x3I8x2i8x7I")
_FD_PLACES = (0, 1, 2, 4, 5, 6, 8, 3)  # where each array of a FlashDecodeResult lies, in arrays
NO_TASKS = FlashDecodeResult(*[()] * len(_FD_PLACES))


class AttentionPlan(NamedTuple):
    """All that the tiling data says beyond the op itself."""

    m_base_size: int
    s2_base_size: int
    fd_slice: int
    ends: tuple[EndPoint, ...]
    tasks: FlashDecodeResult

    @property
    def tiles(self) -> TileParams:
        return TileParams(self.m_base_size, self.s2_base_size, self.fd_slice)

    @property
    def cuts_rows(self) -> bool:
        return bool(self.tasks.bn2_idx_of_fd_head)


@cache
def _layout(slots: int, merges: bool) -> struct.Struct:
    """Return all the words. The backward kernel's end with `s2_end`."""
    return struct.Struct(f"<{_ENDS + 3 * slots + merges * (4 + 10 * slots)}I")


def size_bytes(shape: Shape) -> int:
    return _layout(shape.slots, shape.kernel.merges).size


def _workspace_rows(shape: Shape, height: int) -> int:
    rows = min(shape.s1 * shape.op.group, height)
    return round_up(rows, 16) if shape.kernel is MLA else rows


def encode(shape: Shape, plan: AttentionPlan) -> bytes:
    op, m, s, slots = shape.op, plan.m_base_size, plan.s2_base_size, shape.slots
    rope, dim = ROPE_DIM * (op.head_dim > LATENT_DIM), shape.padded_dim
    rows, part_rows = _workspace_rows(shape, m), 2 * shape.chip.cube_cores * m
    sizes = op.batch, op.kv_heads, op.group, shape.s1, shape.s2, op.head_dim_v, rope
    pages = op.page_size, op.page_size and -(-shape.s2 // op.page_size)
    mask = op.is_masked, *op.tokens, op.sparse_mode
    buffers = rows * round_up(s, 32), rows * dim, part_rows * dim, part_rows * 16
    data = bytearray(size_bytes(shape))
    _HEADER.pack_into(data, 0, *sizes, len(plan.ends), *pages, *mask, *buffers, m, s)
    for place, values in enumerate(zip(*plan.ends, strict=True)):
        _put(data, _ENDS + place * slots, values)
    if shape.kernel.merges:
        tasks, at = plan.tasks, _ENDS + 3 * slots + 4
        vectors = len(tasks.gs1_idx_end_of_fd_head)
        _put(data, at - 4, (len(tasks.bn2_idx_of_fd_head), 0, plan.fd_slice, vectors))
        for place, values in zip(_FD_PLACES, tasks, strict=True) if vectors else ():
            _put(data, at + place * slots, values)
    return bytes(data)


def _put(data: bytearray, at: int, words: tuple[int, ...]) -> None:
    struct.pack_into(f"<{len(words)}I", data, 4 * at, *words)


def decode(shape: Shape, data: bytes) -> AttentionPlan:
    """Decode a plan from data of the right size."""
    slots, merges = shape.slots, shape.kernel.merges
    words = _layout(slots, merges).unpack(data)
    used = min(words[_USED_CORES], slots)
    columns = [words[at : at + used] for at in range(_ENDS, _ENDS + 3 * slots, slots)]
    ends, at = tuple(zip(*columns, strict=True)), _ENDS + 3 * slots + 4
    tasks, _, fd_slice, vectors = words[at - 4 : at] if merges else (0, 0, MAX_FD_SLICE, 0)
    counts = (min(tasks, slots),) * 5 + (min(vectors, 2 * slots),) * 2 + (used,)
    starts = [at + place * slots for place in _FD_PLACES]
    arrays = [words[start : start + count] for start, count in zip(starts, counts, strict=True)]
    return AttentionPlan(words[_HEIGHT], words[_WIDTH], fd_slice, ends, FlashDecodeResult(*arrays))


def workspace_bytes(shape: Shape, plan: AttentionPlan) -> int:
    """Return the workspace's size, without the library's own share, which is not published."""
    cores, m, dim = shape.chip.cube_cores, plan.m_base_size, shape.padded_dim
    rows = cores * _workspace_rows(shape, m)
    scores = 12 * rows * round_up(plan.s2_base_size, 32)  # two slots of fp32 in and 16 bits out
    if not shape.kernel.merges:
        return 2 * scores + 4 * gradient_elements(shape)
    total = scores + 16 * rows * dim + 16 * cores * m * (shape.kernel is MLA)
    return total + 8 * cores * m * (dim + 16) * plan.cuts_rows


def gradient_elements(shape: Shape) -> int:
    """Count the elements of dQ, dK and dV, which the backward kernel sums in fp32."""
    op, problem = shape.op, shape.problem
    keys = sum(problem.kv_lens) * (op.head_dim + op.head_dim_v)
    return op.kv_heads * (problem.merged_queries * op.head_dim + keys)


def tiling_key(shape: Shape, plan: AttentionPlan) -> int:
    """Decimal digits of our own: the kernel, its variant for low rows, and the merge."""
    is_short = shape.kernel.has_wide_variant and plan.m_base_size <= SHORT_HEIGHT
    return 100 * shape.kernel.key + 10 * is_short + plan.cuts_rows
