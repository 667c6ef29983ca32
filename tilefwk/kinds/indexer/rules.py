"""The vendor's validity rules for a call of SparseLightningIndexerKLLossGrad, in its order."""

from collections.abc import Mapping
from typing import NamedTuple

from tilefwk.kinds.record import Tensor

INPUT_NAMES = (
    *("q", "k", "w", "sparse_indices", "attn_softmax_l1_norm"),
    *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "cmp_residual_k", "metadata"),
)
REQUIRED_INPUTS = INPUT_NAMES[:5]
HEAD_COUNTS = (8, 16, 32, 64)
TOPK_WIDTHS = (512, *range(1024, 8192 + 1, 1024))
MAX_CMP_RATIO = 128
NO_MASK, CAUSAL = 0, 3


class Call(NamedTuple):
    """What the vendor's host sees: tensors by input name, and attributes."""

    tensors: Mapping[str, Tensor]
    layout_q: str
    layout_k: str
    mask_mode: int
    cmp_ratio: int


class BrokenRule(NamedTuple):
    number: int  # its place in the vendor's order
    problem: str
    fix: str
    field: str = ""  # of the workload op, where one can break it


def first_broken_rule(call: Call) -> BrokenRule | None:
    """Rules 1 to 14. Rule 15 depends on the chip; see `tiling_data.init_split`."""
    if missing := [name for name in REQUIRED_INPUTS if name not in call.tensors]:
        return BrokenRule(1, f"the input {missing[0]} is missing", "give the first five inputs")
    return _attributes(call) or _dtypes(call) or _layouts(call) or _sizes(call)


def _attributes(call: Call) -> BrokenRule | None:
    if call.mask_mode not in (NO_MASK, CAUSAL):
        fix = "use 0 (none) or 3 (right-down causal)"
        return BrokenRule(2, f"the indexer has no mask mode {call.mask_mode}", fix, "sparse_mode")
    if not 1 <= call.cmp_ratio <= MAX_CMP_RATIO:
        fix = f"use 1 to {MAX_CMP_RATIO}"
        return BrokenRule(3, f"keys cannot be compressed by {call.cmp_ratio}", fix, "cmp_ratio")
    return None


def _dtypes(call: Call) -> BrokenRule | None:
    query = call.tensors["q"].dtype
    if query not in ("fp16", "bf16"):
        return BrokenRule(4, f"q is {query}", "use fp16 or bf16", "dtype")
    floats = {"q": query, "k": query, "w": "fp32", "attn_softmax_l1_norm": "fp32"}
    for name, tensor in call.tensors.items():
        if tensor.dtype != (wanted := floats.get(name, "int32")):
            return BrokenRule(4, f"{name} is {tensor.dtype}", f"use {wanted}", "dtype")
    return None


def _layouts(call: Call) -> BrokenRule | None:
    rank, fix = len(call.layout_q), "use BSND or TND, for queries and keys alike"
    ranks = [len(call.tensors[name].shape) for name in REQUIRED_INPUTS]
    if ranks != [rank, rank, rank - 1, rank, rank] or len(call.layout_k) != rank:
        problem = f"inputs of ranks {ranks} do not suit {call.layout_q} and {call.layout_k}"
        return BrokenRule(5, problem, fix, "layout")
    for layout in (call.layout_q, call.layout_k):
        if layout not in ("BSND", "TND"):
            return BrokenRule(6, f"the indexer has no layout {layout}", fix, "layout")
    if call.layout_q == "TND":
        ends = [call.tensors.get(name) for name in ("cu_seqlens_q", "cu_seqlens_k")]
        q_ends, k_ends = (tensor.shape if tensor else () for tensor in ends)
        if len(q_ends) != 1 or q_ends != k_ends or q_ends[0] < 2:
            fix = "give each one entry more than there are requests"
            return BrokenRule(7, "TND needs cu_seqlens_q and cu_seqlens_k of equal length", fix)
    return None


def _sizes(call: Call) -> BrokenRule | None:
    q, k, w, indices, target = (call.tensors[name].shape for name in REQUIRED_INPUTS)
    heads, topk = q[-2], indices[-1]
    if k[-2] != 1:
        return BrokenRule(8, f"k has {k[-2]} heads", "give it one")
    if heads not in HEAD_COUNTS:
        return BrokenRule(9, f"q has {heads} heads", "use 8, 16, 32 or 64", "q_heads")
    if q[-1] != k[-1]:
        return BrokenRule(10, f"q's head size is {q[-1]} and k's {k[-1]}", "make them equal")
    if w[-1] != heads:
        return BrokenRule(11, f"w has {w[-1]} weights for {heads} heads", "give one for each")
    if not indices[-2:] == target[-2:] == (1, topk):
        problem = "sparse_indices and attn_softmax_l1_norm differ, or have several heads"
        return BrokenRule(12, problem, "give both one head and the same top-k width")
    if topk not in TOPK_WIDTHS:
        fix = "use 512, or a multiple of 1024 up to 8192"
        return BrokenRule(13, f"the kernel has no top-k width {topk}", fix, "topk")
    if 0 in q[:-2]:
        return BrokenRule(14, "the call has no query token", "give at least one", "q_lens")
    return None
