"""Triton kernels under `tilefwk.autotune`: a list of configs, timed where they are launched."""

from tilefwk.kinds.registry import OpKind
from tilefwk.kinds.triton.record import INTERPRETER, TritonOp
from tilefwk.kinds.triton.template import TritonTemplate

__all__ = ["INTERPRETER", "KIND", "TritonOp", "TritonTemplate"]

KIND = OpKind(TritonOp, {0: TritonTemplate})
