"""The user's own kernels: a space that they describe, and times that only a device can give."""

from tilefwk.kinds.custom.record import CustomOp
from tilefwk.kinds.custom.template import CustomTemplate
from tilefwk.kinds.registry import OpKind

__all__ = ["KIND", "CustomOp", "CustomTemplate"]

KIND = OpKind(CustomOp, {0: CustomTemplate})
