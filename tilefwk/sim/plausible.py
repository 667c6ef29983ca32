"""Other values that a cost model's constants might well have, to see what a result rests on."""

import math
import random
from functools import lru_cache

from tilefwk.sim.constants import Constant, Constants

_SHIFTS = (-0.2, 0.0, 0.2)  # shares of the span between a constant's bounds, on a log scale


def plausible_constants(declared: tuple[Constant, ...], fitted: Constants) -> tuple[Constants, ...]:
    """The physical values, and a few draws near the fitted ones. Always the same draws."""
    return _plausible(declared, tuple(fitted[constant.name] for constant in declared))


@lru_cache(maxsize=32)
def _plausible(declared: tuple[Constant, ...], values: tuple[float, ...]) -> tuple[Constants, ...]:
    """Over the draws, every constant takes each shift once, in a seeded order of its own."""
    orders = [random.Random(each.name).sample(_SHIFTS, len(_SHIFTS)) for each in declared]
    draws = (
        {
            constant.name: _shifted(constant, value, shift)
            for constant, value, shift in zip(declared, values, shifts, strict=True)
        }
        for shifts in zip(*orders, strict=True)
    )
    return {constant.name: constant.physical for constant in declared}, *draws


def _shifted(constant: Constant, value: float, shift: float) -> float:
    moved = value * math.pow(constant.high / constant.low, shift)
    return min(max(moved, constant.low), constant.high)
