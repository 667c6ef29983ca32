"""Other values that a cost model's constants might well have, to see what a result rests on."""

import math
import random
from functools import lru_cache

from tilefwk.sim.constants import Constant, Constants

_MIRRORED_PAIRS = 2
_REACH = 0.25  # of the span between a constant's bounds, on a log scale, to either side


def plausible_constants(declared: tuple[Constant, ...], fitted: Constants) -> tuple[Constants, ...]:
    """The physical values, and a few draws near the fitted ones. Always the same draws."""
    return _plausible(declared, tuple(fitted[constant.name] for constant in declared))


@lru_cache(maxsize=32)
def _plausible(declared: tuple[Constant, ...], values: tuple[float, ...]) -> tuple[Constants, ...]:
    """Each draw comes with its mirror image, so that every constant is moved both ways."""
    sets = [{constant.name: constant.physical for constant in declared}]
    for pair in range(_MIRRORED_PAIRS):
        shifts = [random.Random(f"{pair} {each.name}").uniform(-1, 1) for each in declared]
        sets += [
            {
                constant.name: _shifted(constant, value, sign * shift)
                for constant, value, shift in zip(declared, values, shifts, strict=True)
            }
            for sign in (1, -1)
        ]
    return tuple(sets)


def _shifted(constant: Constant, value: float, shift: float) -> float:
    moved = value * math.pow(constant.high / constant.low, _REACH * shift)
    return min(max(moved, constant.low), constant.high)
