"""Rounding and comparing that work alike on plain numbers and NumPy arrays."""

from typing import Any, TypeAlias, overload

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]
Numbers: TypeAlias = Any
"""A number, or an array with one per candidate. Stage costs are written once for both."""


@overload
def ceil_div(value: int, divisor: int) -> int: ...
@overload
def ceil_div(value: Integers, divisor: Integers | int) -> Integers: ...
@overload
def ceil_div(value: int, divisor: Integers) -> Integers: ...
def ceil_div(value: Numbers, divisor: Numbers) -> Numbers:
    return -(-value // divisor)


@overload
def round_up(value: int, multiple: int) -> int: ...
@overload
def round_up(value: Integers, multiple: Integers | int) -> Integers: ...
@overload
def round_up(value: int, multiple: Integers) -> Integers: ...
def round_up(value: Numbers, multiple: Numbers) -> Numbers:
    return -(-value // multiple) * multiple


def minimum(one: Numbers, other: Numbers) -> Numbers:
    """Return the smaller. Plain numbers stay plain, which is many times quicker than NumPy."""
    if type(one) is ndarray or type(other) is ndarray:
        return np.minimum(one, other)
    return other if other < one else one


def maximum(one: Numbers, other: Numbers) -> Numbers:
    if type(one) is ndarray or type(other) is ndarray:
        return np.maximum(one, other)
    return other if other > one else one


def where(condition: Numbers, if_so: Numbers, if_not: Numbers) -> Numbers:
    if type(condition) is ndarray or type(if_so) is ndarray or type(if_not) is ndarray:
        return np.where(condition, if_so, if_not)
    return if_so if condition else if_not


def clamp(value: Numbers, lowest: Numbers, highest: Numbers) -> Numbers:
    """`np.clip` between two plain numbers, without its overhead of several microseconds."""
    if type(value) is ndarray:
        return np.minimum(np.maximum(value, lowest), highest)
    value = lowest if value < lowest else value
    return highest if value > highest else value


def any_of(condition: Numbers) -> bool:
    """Say whether a condition holds for any candidate."""
    return bool(np.count_nonzero(condition) if type(condition) is ndarray else condition)


def all_of(condition: Numbers) -> bool:
    return bool(condition.all() if type(condition) is ndarray else condition)


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple
