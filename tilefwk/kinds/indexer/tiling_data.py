"""The vendor's host results: the 440 bytes of tiling data, the tiling key and the workspace."""

import struct
from typing import NamedTuple

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rows import MAX_CORES, Starts
from tilefwk.kinds.indexer.rules import CAUSAL

_SHAPE = struct.Struct("<11i4xqqfB3x")
_SPLIT = struct.Struct(f"<I4xqq{MAX_CORES}q")
_INIT_AND_SOFTMAX = struct.Struct("<I4xq32I")
TILING_BYTES = _SHAPE.size + _SPLIT.size + _INIT_AND_SOFTMAX.size
LIBRARY_WORKSPACE_BYTES = 16 * 2**20


class IndexerPlan(NamedTuple):
    """The part of the tiling data that a tiling decides."""

    cores: int
    starts: Starts


def init_split(op: IndexerGradOp, vector_cores: int) -> tuple[int, int]:
    """The elements of dk for each of the chip's vector cores to clear, and their total."""
    total = op.key_rows * op.head_dim
    per_core = ceil_div(total, vector_cores)
    if per_core >= 2**32:  # the vendor's last validity rule
        problem = f"each vector core would clear {per_core} elements of dk, over 32 bits"
        raise InputError(problem, "use fewer keys", "kv_lens")
    return per_core, total


def encode(op: IndexerGradOp, vector_cores: int, plan: IndexerPlan) -> bytes:
    heads, dim, topk = op.q_heads, op.head_dim, op.topk
    s1, s2 = op.token_axes(op.q_lens)[-1], op.token_axes(op.kv_lens)[-1]
    sizes = (op.batch, 1, heads, heads, s1, s2, dim, dim, topk, op.sparse_mode, 0)
    has_softmax_input, scale, rows = 1, 1.0, op.query_rows
    softmax = (1, topk, topk, 1, 8, 8) * 2 + (1, 0, 0, 0)  # the library's tiling of one fp32 row
    return (
        _SHAPE.pack(*sizes, op.cmp_ratio, has_softmax_input, scale, op.layout == "TND")
        + _SPLIT.pack(plan.cores, ceil_div(rows, plan.cores), rows, *plan.starts)
        + _INIT_AND_SOFTMAX.pack(*init_split(op, vector_cores), *softmax * 2)
    )


def decode(data: bytes) -> IndexerPlan:
    cores, _, _, *starts = _SPLIT.unpack_from(data, _SHAPE.size)
    return IndexerPlan(cores, tuple(starts))


def tiling_key(op: IndexerGradOp) -> int:
    """Each field holds the position of its value in the kernel's declared list."""
    is_packed, is_causal = op.layout == "TND", op.sparse_mode == CAUSAL
    layouts = is_packed << 15 | is_packed << 19
    return (op.topk // 1024) << 1 | layouts | is_causal << 23 | op.deterministic << 27


def workspace_bytes(op: IndexerGradOp, cores: int) -> int:
    """Two slots a core for gathered keys, dK, scores and exchange; then dk's fp32 accumulator."""
    slot_bytes = op.topk * (8 * op.head_dim + 12 * op.q_heads + 8)
    return 2 * cores * slot_bytes + 4 * op.key_rows * op.head_dim + LIBRARY_WORKSPACE_BYTES
