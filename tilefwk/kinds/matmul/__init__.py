"""Matrix products on the cube cores: plain, batched, quantised and grouped."""

from tilefwk.kinds.matmul.constants import MODEL
from tilefwk.kinds.matmul.profile import from_profile
from tilefwk.kinds.matmul.record import MatmulOp
from tilefwk.kinds.matmul.template import DenseTemplate, GroupedTemplate
from tilefwk.kinds.registry import OpKind

KIND = OpKind(MatmulOp, {0: GroupedTemplate, 1: DenseTemplate}, MODEL, from_profile)

__all__ = ["KIND", "MatmulOp"]
