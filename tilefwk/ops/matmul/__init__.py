"""Matrix products on the cube cores: plain, batched, quantised and grouped."""

from tilefwk.ops.matmul.constants import MODEL
from tilefwk.ops.matmul.profile import from_profile
from tilefwk.ops.matmul.record import MatmulOp
from tilefwk.ops.matmul.template import DenseTemplate, GroupedTemplate
from tilefwk.ops.registry import OpKind

KIND = OpKind(MatmulOp, {0: GroupedTemplate, 1: DenseTemplate}, MODEL, from_profile)

__all__ = ["KIND", "MatmulOp"]
