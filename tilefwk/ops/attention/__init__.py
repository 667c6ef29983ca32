"""Fused attention: GQA, MLA and the backward pass, over ragged and paged batches."""

from tilefwk.ops.attention.backward import BackwardTemplate
from tilefwk.ops.attention.constants import MODEL
from tilefwk.ops.attention.forward import GroupedTemplate, LatentTemplate
from tilefwk.ops.attention.profile import from_profile
from tilefwk.ops.attention.record import AttentionOp
from tilefwk.ops.registry import OpKind

KIND = OpKind(
    AttentionOp,
    {10: LatentTemplate, 20: GroupedTemplate, 30: BackwardTemplate},
    MODEL,
    from_profile,
)

__all__ = ["KIND", "AttentionOp"]
