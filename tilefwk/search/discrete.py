"""The budgeted search for any discrete space and any cost function."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_SEARCH_EVALUATIONS
from tilefwk.search.evaluator import Evaluator
from tilefwk.search.sampler_choice import SamplerChoice, make_sampler
from tilefwk.search.settings import LARGEST_SEED, require_integer, require_seconds
from tilefwk.search.values import Constraint as Constraint
from tilefwk.search.values import Constraints, ValueSpace
from tilefwk.search.values import Point as Point
from tilefwk.space import Candidates, Space, Tiling, as_tiling

Results: TypeAlias = Iterable[tuple[Tiling, float | None]]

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
    constraints: Constraints = (),
    evaluations: int = 100,
    seed: int = 0,
    seconds: float | None = None,
    known: Iterable[tuple[Mapping[str, Any], float | None]] = (),
    starts: Iterable[Mapping[str, Any]] = (),
    sampler: SamplerChoice = None,
) -> Minimum:
    """Returns the cheapest point found with at most `evaluations` calls of `cost`.

    `cost` gets each point once, and only if every constraint is true of it; it returns None for
    a failure. `known` results are reused free, and `starts` are tried first; either is passed
    over where it is illegal or outside `values`. Among equal costs the earliest point wins.
    `sampler` is an Optuna sampler, or the name of one, to use in place of ours.
    Raises InputError, with the rejections and the closest miss, if no point has a cost.
    """
    space = ValueSpace(values, constraints)
    found = search_space(
        space,
        lambda tiling: cost(space.describe(tiling)),
        evaluations=evaluations,
        seed=seed,
        seconds=seconds,
        known=[(row, result) for point, result in known if (row := space.locate(point))],
        starts=[row for start in starts if (row := _locate_start(space, start))],
        sampler=sampler,
    )
    if not evaluations and not len(found.costs):
        raise InputError("0 is not allowed without a known result", "give 1 or more", "evaluations")
    found.require_result()
    trials = [Trial(space.describe(step.point), step.cost, step.origin) for step in found.steps]
    best = space.describe(as_tiling(found.points[found.costs.argmin()]))
    return Minimum(best, found.best_cost, trials, found.rejections)


def search_space(
    space: Space,
    cost: Callable[[Tiling], float | None],
    *,
    evaluations: int,
    seed: int = 0,
    seconds: float | None = None,
    known: Results = (),
    starts: Iterable[Tiling] = (),
    sampler: SamplerChoice = None,
) -> Evaluator:
    """Searches a `Space` as `minimize` does, and gives all results, even if none has a cost."""
    from tilefwk.search.study import run_study

    require_integer("evaluations", evaluations, 0, MAX_SEARCH_EVALUATIONS)
    require_integer("seed", seed, 0, LARGEST_SEED)
    if seconds is not None:
        require_seconds(seconds)
    chosen = make_sampler(sampler, seed)

    def batch_cost(rows: Candidates) -> Floats:
        return np.array([_as_cost(cost(as_tiling(row))) for row in rows])

    def as_rows(tilings: Iterable[Tiling]) -> Candidates:
        return np.array(list(tilings), np.int64).reshape(-1, len(space.parameters))

    evaluator = Evaluator(space, batch_cost, evaluations, seconds or math.inf)
    earlier = {tiling: _as_cost(result) for tiling, result in known}
    reused = evaluator.untimed(as_rows(earlier))
    evaluator.add_results(reused, np.array([earlier[as_tiling(row)] for row in reused]))
    for row in evaluator.untimed(as_rows(starts)):  # one by one, to heed the time limit
        evaluator.evaluate(row[None], "start", keep_all=True)
    run_study(evaluator, evaluations, seed, chosen)
    return evaluator


def _locate_start(space: ValueSpace, start: Mapping[str, Any]) -> Tiling | None:
    if (found := space.locate(start)) is None:
        log.warning("the start %r is passed over: it is not among the given values", start)
    return found


def _as_cost(result: object) -> float:
    if result is None:
        return math.inf
    if not isinstance(result, Real):
        raise InputError(f"{result!r} is not a cost", "return a number, or None for a failure")
    return float(result) if math.isfinite(result) else math.inf
