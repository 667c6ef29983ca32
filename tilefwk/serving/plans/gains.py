"""Gains, their ranges, and when one is only a tie."""

from collections.abc import Sequence
from typing import TypeAlias

GainRange: TypeAlias = tuple[float, float]
"""The least and the most gain under other plausible constants of the cost model."""

TIE_RATIO = 1.03  # published timings of one kernel under two tilings differ this much by chance
LARGE_RATIO = 1.1  # half of the gain that is published for tuning on real chips


def gain_of(default_us: float, time_us: float) -> float:
    return default_us / time_us if time_us else 1.0


def is_tie(default_us: float, time_us: float, gain_range: Sequence[float] | None = None) -> bool:
    """Within 3% either way, or with a range that reaches 1; unless it is worth measuring."""
    is_small = 1 / TIE_RATIO < gain_of(default_us, time_us) < TIE_RATIO
    return (is_small or _reaches_one(gain_range)) and not is_worth_measuring(gain_range)


def is_worth_measuring(gain_range: Sequence[float] | None) -> bool:
    """The model cannot tell it from no gain, nor from a large one."""
    return bool(gain_range and _reaches_one(gain_range) and gain_range[1] >= LARGE_RATIO)


def _reaches_one(gain_range: Sequence[float] | None) -> bool:
    return bool(gain_range and gain_range[0] <= 1 <= gain_range[1])


def pooled_range(parts: Sequence[tuple[float, float, GainRange | None]]) -> GainRange:
    """Pool the ranges of kernels that run in turn, if all err the same way.

    Each is given as (default time, time, range).
    """
    total_us = slowest_us = fastest_us = 0.0
    for default_us, time_us, gain_range in parts:
        total_us += default_us
        slowest_us += default_us / gain_range[0] if gain_range else time_us
        fastest_us += default_us / gain_range[1] if gain_range else time_us
    return gain_of(total_us, slowest_us), gain_of(total_us, fastest_us)
