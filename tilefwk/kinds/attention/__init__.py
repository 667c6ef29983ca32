"""Fused attention: GQA, MLA and the backward pass, over ragged and paged batches."""

from tilefwk.kinds.attention.backward import BackwardTemplate
from tilefwk.kinds.attention.constants import MODEL
from tilefwk.kinds.attention.forward import GroupedTemplate, LatentTemplate
from tilefwk.kinds.attention.order.stock import StockTemplate
from tilefwk.kinds.attention.profile import from_profile
from tilefwk.kinds.attention.record import AttentionOp
from tilefwk.kinds.attention.torch_call import torch_call
from tilefwk.kinds.registry import OpKind

KIND = OpKind(
    AttentionOp,
    {10: LatentTemplate, 15: StockTemplate, 20: GroupedTemplate, 30: BackwardTemplate},
    MODEL,
    from_profile,
    row_alignment_bytes=64,  # two of the cube's blocks
    torch_call=torch_call,
)

__all__ = ["KIND", "AttentionOp"]
