"""Fit each op kind to a user's rows, and keep the constants that predict unseen rows better."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy.stats import wilcoxon

from tilefwk.base.arithmetic import Floats
from tilefwk.base.errors import InputError
from tilefwk.kinds.registry import kind_named
from tilefwk.sim.calibrations import calibration_file, load_calibration, save_calibration
from tilefwk.sim.constants import Calibration, Constant, Constants
from tilefwk.tuning.calibrate.fitting import (
    Observation,
    fit,
    held_out_times_us,
    percent_errors,
    thinned,
)

FEWEST_SHAPES = 6  # with fewer, even a gain on every one could be chance
_MOST_ROWS = 120  # of a kind; more take longer and hardly move some twenty constants
_PRIOR_WEIGHT = 0.2  # firmer than for the shipped fit: few rows must not bend many constants
_SLOWER_BY = 2  # how far past its bound a constant may go, on the side that slows kernels
_CHANCE = 0.1  # the level of the signed-rank test; a profile has only some ten matmul shapes
_LEAST_GAIN_SHARE = 0.1  # of the median error
_LEAST_GAIN_PERCENT = 0.5


@dataclass(frozen=True)
class KindFit:
    """Errors are medians, in percent. `after` is on rows that were left out of the fit."""

    kind: str
    rows: int
    shapes: int
    before_percent: float
    after_percent: float | None
    verdict: Literal["better", "no better", "too few shapes"]
    constants: Constants  # the new ones if they are better, else none


@dataclass(frozen=True)
class CalibrationReport:
    name: str
    kinds: tuple[KindFit, ...]
    path: str | None  # None where nothing was better, and so nothing saved

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"saved": self.path is not None}


def earlier_calibration(name: str, npu_arch: int) -> Calibration:
    """The saved calibration that a new fit starts from and must beat; empty for a new name."""
    if not calibration_file(name).exists():
        return Calibration(name, npu_arch, {})
    earlier = load_calibration(name)
    if earlier.npu_arch != npu_arch:
        problem = f"calibration {name} is already saved, for another chip family"
        raise InputError(problem, "choose another name")
    return earlier


def improve(earlier: Calibration, observations: Sequence[Observation]) -> CalibrationReport:
    """Save the kinds that fit better. The rows' templates hold the constants of `earlier`."""
    by_kind = defaultdict(list)
    for each in observations:
        by_kind[each.group].append(each)
    fits = tuple(_fit_kind(kind, thinned(rows, _MOST_ROWS)) for kind, rows in by_kind.items())
    better = {each.kind: each.constants for each in fits if each.constants}
    if not better:
        return CalibrationReport(earlier.name, fits, None)
    path = save_calibration(replace(earlier, values={**earlier.values, **better}))
    return CalibrationReport(earlier.name, fits, str(path))


def _fit_kind(kind: str, rows: Sequence[Observation]) -> KindFit:
    start, units = rows[0].template.constants, [each.unit for each in rows]
    before = percent_errors(rows, [each.simulated_us(start) for each in rows])
    result = partial(KindFit, kind, len(rows), len(set(units)), float(np.median(before)))
    if len(set(units)) < FEWEST_SHAPES:
        return result(None, "too few shapes", {})
    declared = kind_named(kind).model.declared[rows[0].template.chip.npu_arch]
    widened = [_widened(constant, rows, start) for constant in declared]
    fit_to = partial(fit, declared=widened, start=start, prior_weight=_PRIOR_WEIGHT)
    after = percent_errors(rows, held_out_times_us(rows, fit_to))
    if not _is_better(before, after, units):
        return result(float(np.median(after)), "no better", {})
    return result(float(np.median(after)), "better", fit_to(rows))


def _widened(constant: Constant, rows: Sequence[Observation], start: Constants) -> Constant:
    """A user's chip may be slower than any that was published, but never beats its roofline."""
    low_us, high_us = (
        sum(each.fitted_us({**start, constant.name: value}) for each in rows)
        for value in (constant.low, constant.high)
    )
    value = start[constant.name]
    low = constant.low / _SLOWER_BY if low_us > high_us else constant.low
    high = constant.high * _SLOWER_BY if high_us > low_us else constant.high
    return replace(constant, low=min(low, value), high=max(high, value))


def _is_better(before: Floats, after: Floats, units: Sequence[str]) -> bool:
    """Tell whether a fit is clearly better.

    It must be so by a margin worth a new search, and on more shapes than chance would give.
    """
    margin = max(_LEAST_GAIN_SHARE * float(np.median(before)), _LEAST_GAIN_PERCENT)
    if np.median(after) > np.median(before) - margin:
        return False
    _, unit_of_row = np.unique(units, return_inverse=True)
    gains = np.bincount(unit_of_row, before - after) / np.bincount(unit_of_row)
    return bool(wilcoxon(gains, alternative="greater").pvalue < _CHANCE)
