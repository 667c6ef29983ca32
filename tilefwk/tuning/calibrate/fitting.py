"""A bounded, robust fit of one op kind's constants, and its error on rows left out."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from tilefwk.base.arithmetic import Floats
from tilefwk.cache.key import canonical_json
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.protocols import Modelled
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import model_for
from tilefwk.kinds.target import Target
from tilefwk.sim.constants import Constant, Constants
from tilefwk.space import Tiling, as_candidates

_OUTLIER_LOG_ERROR = 0.05  # errors beyond this count linearly, as they do in a median
_PRIOR_WEIGHT = 0.05  # moving a constant by a factor of e costs as much as one row 5% off
_FOLDS = 3
_DERIVATIVE_STEP = 1e-3
_MAX_ITERATIONS = 30


@dataclass(frozen=True)
class Observation:
    template: Modelled[Any]
    tiling: Tiling
    measured_us: float
    group: str  # errors are reported by group
    unit: str  # rows of one unit (a head configuration, say) are left out together
    weight: float = 1.0
    sweep: str = ""  # rows of one sweep are fitted on their ratios to each other alone

    def fitted_us(self, constants: Constants) -> float:
        return float(self.template.batch_time_us(as_candidates([self.tiling]), constants)[0])

    def simulated_us(self, constants: Constants) -> float:
        """What `estimate` gives under these constants, which may also move a split's cuts."""
        old = self.template
        template = type(old)(old.op, Target(old.chip, old.config), constants)
        return template.simulate(template.launch(self.tiling)).time_us


def observe(op: Op, target: Target, measured_us: float) -> Observation:
    """The op at its pinned tiling, else its default one. All tilings of a shape are one unit."""
    template = model_for(op, target)
    tiling = pinned_tiling(template, op.tiling) if op.tiling else template.default_tiling()
    shape = canonical_json(op.identity() | {"tiling": None})
    return Observation(template, tiling, measured_us, group=op.kind, unit=shape)


def fit(
    observations: Sequence[Observation],
    declared: Sequence[Constant],
    start: Constants | None = None,
    prior_weight: float = _PRIOR_WEIGHT,
) -> dict[str, float]:
    """Minimise the log error. Constants are drawn to `start`, or else to their physical values."""
    names = [constant.name for constant in declared]
    low, high = np.log([(each.low, each.high) for each in declared]).T
    initial = [start[each.name] if start else each.physical for each in declared]
    prior = np.clip(np.log(initial), low, high)
    log_measured = np.log([each.measured_us for each in observations])
    weights = np.sqrt([each.weight for each in observations])[:, None]

    def constants_at(point: Floats) -> dict[str, float]:
        return dict(zip(names, np.exp(point).tolist(), strict=True))

    def log_times(point: Floats, rows: Sequence[Observation]) -> Floats:
        return np.log(_fitted_us(rows, constants_at(point)))

    def residuals(point: Floats) -> Floats:
        errors = (log_times(point, observations) - log_measured)[:, None]
        data = weights * _within_sweeps(errors, observations)
        return np.concatenate([data.ravel(), prior_weight * (point - prior)])

    def jacobian(point: Floats) -> Floats:
        slopes = np.zeros((len(observations), len(names)))
        base = log_times(point, observations)
        for column, rows in enumerate(readers):
            moved = point + _DERIVATIVE_STEP * (np.arange(len(names)) == column)
            times = log_times(moved, [observations[row] for row in rows])
            slopes[rows, column] = (times - base[rows]) / _DERIVATIVE_STEP
        data = weights * _within_sweeps(slopes, observations)
        return np.vstack([data, prior_weight * np.eye(len(names))])

    read = [_constants_read(each, constants_at(prior)) for each in observations]
    readers = [[row for row, used in enumerate(read) if name in used] for name in names]
    solution = least_squares(
        residuals,
        prior,
        jacobian,
        bounds=(low - 1e-9, high + 1e-9),
        loss="soft_l1",
        f_scale=_OUTLIER_LOG_ERROR,
        ftol=1e-3,
        max_nfev=_MAX_ITERATIONS,
    )
    return {name: float(f"{value:.4g}") for name, value in constants_at(solution.x).items()}


def held_out_times_us(
    observations: Sequence[Observation],
    fit_to: Callable[[Sequence[Observation]], Constants],
    folds: int = _FOLDS,
) -> list[float]:
    """Return each row's simulated time under constants that were fitted without its whole unit."""
    units = sorted({each.unit for each in observations}, key=_shuffled)
    fold_of = {unit: index % folds for index, unit in enumerate(units)}
    fits = {
        fold: fit_to([each for each in observations if fold_of[each.unit] != fold])
        for fold in set(fold_of.values())
    }
    return [each.simulated_us(fits[fold_of[each.unit]]) for each in observations]


def thinned(observations: Sequence[Observation], most: int) -> list[Observation]:
    """Keep at most `most` rows of each group, the same ones every time, and whole sweeps."""
    groups = defaultdict(list)
    for index, each in enumerate(observations):
        groups[each.group].append(index)
    kept = {index for rows in groups.values() for index in sorted(rows, key=_shuffled)[:most]}
    return [each for index, each in enumerate(observations) if index in kept or each.sweep]


def percent_errors(observations: Sequence[Observation], times_us: Sequence[float]) -> Floats:
    measured_us = np.array([each.measured_us for each in observations])
    return np.asarray(100 * np.abs(np.array(times_us) / measured_us - 1))


def _fitted_us(observations: Sequence[Observation], constants: Constants) -> list[float]:
    """Neighbouring rows of one template are timed in one batch."""
    times_us: list[float] = []
    for template, rows in groupby(observations, lambda each: each.template):
        tilings = as_candidates(each.tiling for each in rows)
        times_us += template.batch_time_us(tilings, constants).tolist()
    return times_us


def _shuffled(label: object) -> tuple[int, str]:
    """A sort key that follows no pattern in the labels, and is the same in every process."""
    return zlib.crc32(str(label).encode()), str(label)


def _within_sweeps(values: Floats, observations: Sequence[Observation]) -> Floats:
    """Take each sweep's weighted mean off its rows."""
    weights = np.array([each.weight for each in observations])
    centred = values.copy()
    sweeps = np.array([each.sweep for each in observations])
    for sweep in set(sweeps.tolist()) - {""}:
        rows = sweeps == sweep
        centred[rows] -= np.average(values[rows], axis=0, weights=weights[rows])
    return centred


class _Recorder(Mapping[str, float]):
    """Constants that note which of them are read, so that derivatives skip the others."""

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> float:
        self.read.add(name)
        return self.constants[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.constants)

    def __len__(self) -> int:
        return len(self.constants)


def _constants_read(observation: Observation, constants: Constants) -> set[str]:
    recorder = _Recorder(constants)
    observation.fitted_us(recorder)
    return recorder.read
