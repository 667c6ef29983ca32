"""The budgeted search for any discrete space and any cost function."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.base.arithmetic import Floats
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_PARAMETER_VALUES, MAX_SEARCH_EVALUATIONS
from tilefwk.search.grid import Grid
from tilefwk.search.ledger import Ledger
from tilefwk.search.settings import LARGEST_SEED, require_integer, require_seconds
from tilefwk.search.surrogate import Surrogate
from tilefwk.space import Candidates, Check, Parameter, Space, Tiling, as_tiling

Point: TypeAlias = dict[str, Any]
Constraint: TypeAlias = Callable[[Point], object]

STUDY_BREADTH = 1024  # an evaluation may take seconds on a device, so the sampler looks widely

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    point: Point
    cost: float | None  # None: it failed
    origin: str  # start or optuna


@dataclass(frozen=True)
class Minimum:
    point: Point
    cost: float
    trials: list[Trial]  # this run's evaluations, in order
    rejections: dict[str, int]  # distinct points that broke each constraint

    @property
    def evaluations(self) -> int:
        return len(self.trials)


def minimize(
    values: Mapping[str, Sequence[Hashable]],
    cost: Callable[[Point], float | None],
    *,
    constraints: Iterable[Constraint] | Mapping[str, Constraint] = (),
    evaluations: int = 100,
    seed: int = 0,
    seconds: float | None = None,
    known: Iterable[tuple[Mapping[str, Any], float | None]] = (),
    starts: Iterable[Mapping[str, Any]] = (),
) -> Minimum:
    """The cheapest point found with at most `evaluations` calls of `cost`.

    `cost` gets each point once, and only if every constraint is true of it; it returns None for
    a failure. `known` results are reused free, and `starts` are tried first; either is passed
    over where it is illegal or outside `values`. Among equal costs the earliest point wins.
    Raises InputError, with the rejections and the closest miss, if no point has a cost.
    """
    from tilefwk.search.study import run_study

    require_integer("evaluations", evaluations, 0, MAX_SEARCH_EVALUATIONS)
    require_integer("seed", seed, 0, LARGEST_SEED)
    if seconds is not None:
        require_seconds(seconds)
    space = _ValueSpace(values, constraints)

    def batch_cost(rows: Candidates) -> Floats:
        return np.array([_as_cost(cost(point)) for point in space.points(rows)])

    ledger = Ledger(space, batch_cost, evaluations, seconds or math.inf)
    earlier = {space.locate(point): _as_cost(result) for point, result in known}
    reused = ledger.fresh(space.rows(earlier))
    ledger.remember(reused, np.array([earlier[as_tiling(row)] for row in reused]))
    if not evaluations and not len(reused):
        raise InputError("0 is not allowed without a known result", "give 1 or more", "evaluations")
    for row in ledger.fresh(space.rows(_locate_start(space, start) for start in starts)):
        ledger.spend(row[None], "start", keep_all=True)  # one by one, to heed the time limit
    surrogate, random = Surrogate(space.axes()), np.random.default_rng(seed)
    run_study(ledger, Grid(space), surrogate, evaluations, STUDY_BREADTH, random)
    if ledger.best_cost == math.inf:
        raise ledger.empty_space_error()
    trials = [
        Trial(space.describe(step.point), step.cost if step.cost < math.inf else None, step.origin)
        for step in ledger.steps
    ]
    best = space.describe(as_tiling(ledger.points[ledger.costs.argmin()]))
    return Minimum(best, ledger.best_cost, trials, dict(ledger.rejections.most_common()))


class _ValueSpace(Space):
    """Values of any type, searched by their index. Numbers are put in order first."""

    def __init__(
        self,
        values: Mapping[str, Sequence[Hashable]],
        constraints: Iterable[Constraint] | Mapping[str, Constraint],
    ) -> None:
        if not isinstance(values, Mapping) or not values:
            raise InputError("no parameters", "map each name to a list of its values", "values")
        self._values = {name: _distinct(name, choices) for name, choices in values.items()}
        self._indices = {
            name: {value: index for index, value in enumerate(choices)}
            for name, choices in self._values.items()
        }
        self._parameters = tuple(
            Parameter(name, tuple(range(len(choices)))) for name, choices in self._values.items()
        )
        self._constraints = _named(constraints)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self._parameters

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        points = self.points(candidates) if self._constraints else []
        for name, holds in self._constraints.items():
            broken = np.array([not _is_true(holds, point) for point in points], np.int64)
            yield Check(name, broken, 0, "does not hold")

    def describe(self, tiling: Tiling) -> Point:
        pairs = zip(self._values.items(), tiling, strict=True)
        return {name: choices[index] for (name, choices), index in pairs}

    def axes(self) -> list[NDArray[Any]]:
        """Each parameter's values as an array: of numbers if they all are, else of blanks."""
        return [
            np.array(choices) if _are_numbers(choices) else np.full(len(choices), None)
            for choices in self._values.values()
        ]

    def points(self, rows: Candidates) -> list[Point]:
        columns = [
            [choices[index] for index in indices]
            for choices, indices in zip(self._values.values(), rows.T.tolist(), strict=True)
        ]
        return [dict(zip(self._values, row, strict=True)) for row in zip(*columns, strict=True)]

    def locate(self, point: Mapping[str, Any]) -> Tiling | None:
        """The indices of a point's values; None if it is not of this space."""
        if not isinstance(point, Mapping):
            raise InputError(f"{point!r} is not a point", "map each parameter to a value")
        is_hashable = all(isinstance(value, Hashable) for value in point.values())
        if point.keys() != self._indices.keys() or not is_hashable:
            return None
        found = tuple(indices.get(point[name], -1) for name, indices in self._indices.items())
        return None if -1 in found else found

    def rows(self, located: Iterable[Tiling | None]) -> Candidates:
        return np.array([row for row in located if row], np.int64).reshape(-1, len(self._values))


def _locate_start(space: _ValueSpace, start: Mapping[str, Any]) -> Tiling | None:
    if (found := space.locate(start)) is None:
        log.warning("the start %r is passed over: it is not among the given values", start)
    return found


def _distinct(name: str, choices: Sequence[Hashable]) -> list[Any]:
    place = f"values, {name}"
    if isinstance(choices, str | set | frozenset):  # a set's order differs between processes
        raise InputError(f"a {type(choices).__name__} is not a list of values", place=place)
    try:
        distinct: list[Any] = list(dict.fromkeys(islice(choices, MAX_PARAMETER_VALUES + 1)))
    except TypeError as error:
        raise InputError(str(error), "give a list of hashable values", place) from error
    if len(distinct) > MAX_PARAMETER_VALUES:
        raise InputError(f"more than {MAX_PARAMETER_VALUES:,} values", "use a coarser step", place)
    if not distinct:
        raise InputError("no values", "give at least one", place)
    return sorted(distinct) if _are_numbers(distinct) else distinct


def _are_numbers(values: Sequence[object]) -> bool:
    return all(isinstance(value, Real) for value in values)


def _named(constraints: Iterable[Constraint] | Mapping[str, Constraint]) -> dict[str, Constraint]:
    if isinstance(constraints, Mapping):
        named = dict(constraints)
    else:
        named = {f"constraint {number}": rule for number, rule in enumerate(constraints, 1)}
    for name, rule in named.items():
        if not callable(rule):
            raise InputError(f"{rule!r} is not callable", "give a function of a point", name)
    return named


def _is_true(constraint: Constraint, point: Point) -> bool:
    try:
        return bool(constraint(point))
    except ZeroDivisionError:  # as in `n % tile == 0`, where another constraint rules out 0
        return False


def _as_cost(result: object) -> float:
    if result is None:
        return math.inf
    if not isinstance(result, Real):
        raise InputError(f"{result!r} is not a cost", "return a number, or None for a failure")
    return float(result) if math.isfinite(result) else math.inf
