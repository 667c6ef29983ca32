"""The inputs and the yardstick with which tiled and untiled runs in NumPy are compared."""

import numpy as np

from tilefwk.base.dtypes import is_float
from tilefwk.kinds.protocols import Array
from tilefwk.kinds.record import Tensor

_TOLERANCE = 1e-6  # both sides compute in float64, and differ only in the order of their sums


def sample(tensor: Tensor, random: np.random.Generator) -> Array:
    if is_float(tensor.dtype):
        return random.standard_normal(tensor.shape)
    return np.asarray(random.integers(0, 2 if tensor.dtype == "bool" else 100, tensor.shape), float)


def agree(computed: Array, expected: Array) -> bool:
    """False if any element was never written, and so is NaN."""
    return np.allclose(computed.ravel(), expected.ravel(), _TOLERANCE, _TOLERANCE)
