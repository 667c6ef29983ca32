"""Triton kernels under `tilefwk.autotune`: a list of configs, timed where they are launched."""

from tilefwk.kinds.registry import OpKind
from tilefwk.kinds.triton.record import INTERPRETER, RULES, TritonOp
from tilefwk.kinds.triton.template import TritonTemplate

__all__ = ["INTERPRETER", "KIND", "RULES", "TritonOp", "TritonTemplate"]

KIND = OpKind(TritonOp, {0: TritonTemplate})
