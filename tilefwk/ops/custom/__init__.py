"""The user's own kernels: a space that they describe, and times that only a device can give."""

from tilefwk.ops.custom.record import CustomOp
from tilefwk.ops.custom.template import CustomTemplate
from tilefwk.ops.registry import OpKind
from tilefwk.sim.constants import CostModel

__all__ = ["KIND", "CustomOp", "CustomTemplate"]

KIND = OpKind(CustomOp, {0: CustomTemplate}, CostModel(version=0, declared={}))
