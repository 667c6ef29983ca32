"""The op behind a profiler row of SparseLightningIndexerKLLossGrad."""

from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_BATCH
from tilefwk.kinds.indexer.execution import OUTPUT_LIKE
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rules import (
    CAUSAL,
    INPUT_NAMES,
    MAX_CMP_RATIO,
    REQUIRED_INPUTS,
    Call,
    first_broken_rule,
)
from tilefwk.kinds.profiled import ProfiledKernel
from tilefwk.kinds.record import Tensor

OP_TYPE = "SparseLightningIndexerKLLossGrad"


def from_profile(kernel: ProfiledKernel) -> IndexerGradOp | None:
    if kernel.op_type.lower() != OP_TYPE.lower():
        return None
    tensors = {
        name: Tensor(slot.shape, slot.dtype or "unknown")
        for name, slot in zip(INPUT_NAMES, kernel.inputs, strict=False)
        if slot.shape
    }
    layout = "TND" if "q" in tensors and len(tensors["q"].shape) == 3 else "BSND"
    if broken := first_broken_rule(Call(tensors, layout, layout, CAUSAL, 1)):
        raise InputError(broken.problem)
    q, k, _, indices, _ = shapes = [tensors[name].shape for name in REQUIRED_INPUTS]
    _check_agreement(kernel, shapes)
    assumed = ["a causal mask", "not deterministic"]
    batch = tensors["cu_seqlens_q"].shape[0] - 1 if layout == "TND" else q[0]
    if batch > MAX_BATCH:
        raise InputError(f"the row holds {batch} requests; the limit is {MAX_BATCH}")
    q_lens, kv_lens = [q[-3]], [k[-3]]
    if layout == "TND" and batch > 1:
        q_lens, kv_lens = ([(each[0] + at) // batch for at in range(batch)] for each in (q, k))
        assumed.append(f"tokens spread evenly over {batch} requests")
    if "seqused_q" in tensors or "seqused_k" in tensors:
        assumed.append("every request fills its padded length")
    if "metadata" in tensors:
        assumed.append("the even split as the default, though this call ran with the balanced one")
    fields: dict[str, Any] = {
        "dtype": tensors["q"].dtype,
        "layout": layout,
        "batch": batch,
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "q_heads": q[-2],
        "head_dim": q[-1],
        "topk": indices[-1],
        "cmp_ratio": min(max(q[-3] // k[-3], 1), MAX_CMP_RATIO) if k[-3] else 1,
    }
    assumed.append(f"cmp_ratio {fields['cmp_ratio']}, from the queries per key, and no residual")
    return IndexerGradOp.parse(fields | {"assumed": assumed})


def _check_agreement(kernel: ProfiledKernel, shapes: list[tuple[int, ...]]) -> None:
    """What the vendor's host takes on trust."""
    q, k, w, indices, target = shapes
    if not q[:-2] == w[:-1] == indices[:-2] == target[:-2] or q[:-3] != k[:-3]:
        raise InputError("the inputs disagree on the number of requests or tokens")
    for slot, at in zip(kernel.outputs, OUTPUT_LIKE, strict=False):
        if slot.shape and slot.shape != shapes[at]:
            raise InputError(f"an output is {slot.shape}, but {INPUT_NAMES[at]} is {shapes[at]}")
