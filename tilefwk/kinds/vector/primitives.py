"""The instructions that formulas are made of: the vendor's name, the cost and the NumPy meaning."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Primitive(NamedTuple):
    """Costs are for fp32: A2 cycles per element, and 950 issue slots per register.

    They follow ATT's calibration tables; library routines that those leave out are estimates.
    """

    instruction: str
    a2_cycles: float
    slots_950: float
    compute: Callable[..., Any]
    with_scalar: str = ""  # the primitive that takes its place when an operand is a scalar
    neutral: float | None = None  # a reduction's starting value; `compute` is then a ufunc
    is_compare: bool = False


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give 0 outside the domain, so that NaN in a result only ever means `never written`."""
    return lambda *values: np.nan_to_num(function(*values), nan=0.0, posinf=0.0, neginf=0.0)


def _compare(function: Callable[..., Any]) -> Primitive:
    return Primitive("Compare", 0.031, 1, lambda a, b: function(a, b) * 1.0, is_compare=True)


PRIMITIVES = {
    "add": Primitive("Add", 0.0206, 1, np.add, "adds"),
    "sub": Primitive("Sub", 0.0213, 1, np.subtract, "subs"),
    "mul": Primitive("Mul", 0.0206, 1, np.multiply, "muls"),
    "div": Primitive("Div", 0.0454, 4, _total(np.divide)),
    "maximum": Primitive("Max", 0.0215, 1, np.maximum, "maxs"),
    "minimum": Primitive("Min", 0.0215, 1, np.minimum, "mins"),
    "adds": Primitive("Adds", 0.0141, 1, np.add),
    "subs": Primitive("Adds", 0.0141, 1, np.subtract),
    "muls": Primitive("Muls", 0.0142, 1, np.multiply),
    "maxs": Primitive("Maxs", 0.0141, 1, np.maximum),
    "mins": Primitive("Mins", 0.0141, 1, np.minimum),
    "neg": Primitive("Neg", 0.0142, 1, np.negative),
    "abs": Primitive("Abs", 0.0147, 1, np.abs),
    "relu": Primitive("Relu", 0.0154, 1, lambda x: np.maximum(x, 0.0)),
    "sign": Primitive("Sign", 0.1701, 4, np.sign),
    "exp": Primitive("Exp", 0.0307, 4, _total(np.exp)),
    "log": Primitive("Ln", 0.0307, 4, _total(np.log)),
    "sqrt": Primitive("Sqrt", 0.0313, 4, _total(np.sqrt)),
    "rsqrt": Primitive("Rsqrt", 0.0143, 9, _total(lambda x: 1 / np.sqrt(x))),
    "reciprocal": Primitive("Reciprocal", 0.0146, 5, _total(lambda x: np.divide(1.0, x))),
    "pow": Primitive("Pow", 0.62, 30, _total(np.power)),
    "sigmoid": Primitive("Sigmoid", 0.1256, 11, lambda x: 0.5 + 0.5 * np.tanh(x / 2)),
    "tanh": Primitive("Tanh", 0.157, 14, np.tanh),
    "erf": Primitive("Erf", 0.6038, 28, np.vectorize(math.erf, otypes=[float])),
    "sin": Primitive("Erf", 0.6038, 28, np.sin),  # a polynomial of about the same length
    "cos": Primitive("Erf", 0.6038, 28, np.cos),
    "floor": Primitive("Cast", 0.0147, 2, np.floor),
    "round": Primitive("Cast", 0.0147, 2, np.rint),
    "truncate": Primitive("Cast", 0.0147, 2, np.trunc),
    "cast": Primitive("Cast", 0.0117, 2, np.positive),  # the mean of widening and narrowing
    "copy": Primitive("Copy", 0.0157, 1, np.positive),
    "fill": Primitive("Duplicate", 0.0156, 1, np.positive),
    "transpose": Primitive("Transpose", 0.06, 4, np.positive),
    "where": Primitive("Select", 0.0229, 1, lambda mask, a, b: np.where(mask != 0, a, b)),
    "eq": _compare(np.equal),
    "ne": _compare(np.not_equal),
    "lt": _compare(np.less),
    "le": _compare(np.less_equal),
    "gt": _compare(np.greater),
    "ge": _compare(np.greater_equal),
    # A reduction folds its tile with the elementwise instruction, then finishes each row.
    "sum": Primitive("ReduceSum", 0.0206, 1, np.add, neutral=0.0),
    "prod": Primitive("ReduceProd", 0.0206, 1, np.multiply, neutral=1.0),
    "max": Primitive("ReduceMax", 0.0215, 1, np.maximum, neutral=-math.inf),
    "min": Primitive("ReduceMin", 0.0215, 1, np.minimum, neutral=math.inf),
    # The sum over the axes that are not reduced, as for the gradient of a norm's weight.
    "sum_across": Primitive("Add", 0.0206, 1, np.add, neutral=0.0),
}
