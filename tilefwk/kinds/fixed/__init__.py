"""Ops that have a time and no tiling: collectives, sparse and linear attention, fused MoE."""

from tilefwk.kinds.fixed.constants import MODEL
from tilefwk.kinds.fixed.profile import from_profile
from tilefwk.kinds.fixed.record import FixedOp
from tilefwk.kinds.fixed.template import FixedTemplate
from tilefwk.kinds.registry import OpKind

KIND = OpKind(FixedOp, {0: FixedTemplate}, MODEL, from_profile)
