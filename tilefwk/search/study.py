"""The Optuna study behind every search. It is in memory, and any sampler can drive it."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.samplers import BaseSampler

from tilefwk.base.errors import InputError
from tilefwk.search.encoding import Encoding
from tilefwk.search.evaluator import Evaluator
from tilefwk.search.grid import Grid
from tilefwk.search.proposer import training_rows
from tilefwk.search.random_points import random_legal
from tilefwk.search.sampler import BREADTH, RANDOM_TRIALS, ExhaustedError, SurrogateSampler
from tilefwk.space import Candidates, as_candidates, as_tiling

MOST_EARLIER_TRIALS = 2000
# A sampler ends once it has offered so many repeated, or illegal, points since its last new one.
MOST_REPEATS, MOST_ILLEGAL = 200, 1000
REPEATS_BEFORE_LISTING = 10  # then it is worth finding out whether any legal point is left

_verbosity_lock = threading.Lock()


def run_study(
    evaluator: Evaluator,
    trials: int,
    seed: int,
    sampler: BaseSampler | None = None,
    *,
    breadth: int = BREADTH,
    earlier_trials: int = MOST_EARLIER_TRIALS,
) -> None:
    """Time up to `trials` new points that the sampler offers; without one, ours.

    The sampler learns of the results so far: up to `earlier_trials`, the best and a spread.
    """
    if not evaluator.remaining:
        return
    rows = np.sort(training_rows(evaluator.costs, earlier_trials))
    points, costs = evaluator.points[rows], evaluator.costs[rows]
    encoding = Encoding.of_grid(evaluator.legality, Grid(evaluator.space, points))
    if sampler:
        study = _Study(evaluator, encoding, sampler, seed)
        study.add_results(points, costs.tolist())
    else:  # ours takes the results as they are: Optuna would check and copy each as a trial
        ours = SurrogateSampler(
            seed=seed,
            random_trials=min(RANDOM_TRIALS, 2 + (len(costs) + trials) // 5),
            breadth=breadth,
            encoding=encoding,
            earlier=list(zip(map(as_tiling, points), costs.tolist(), strict=True)),
        )
        study = _Study(evaluator, encoding, ours, seed)
    last = evaluator.evaluations + trials
    while evaluator.remaining and evaluator.evaluations < last:
        if not study.time_new_point():
            break
    if sampler and not len(evaluator.costs):  # it met no legal point, but the space may have one
        evaluator.evaluate(study.any_new_point(), "start", keep_all=True)


def create_study(name: str, **options: Any) -> optuna.Study:
    """As Optuna's, but without its line on stderr."""
    with _verbosity_lock:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            return optuna.create_study(study_name=name, **options)
        finally:
            optuna.logging.set_verbosity(verbosity)


class _Study:
    """An illegal point is told to the sampler as infinite, and a repeated one as it was timed."""

    def __init__(
        self, evaluator: Evaluator, encoding: Encoding, sampler: BaseSampler, seed: int
    ) -> None:
        self._evaluator, self._encoding, self._seed = evaluator, encoding, seed
        self._study = create_study("search", sampler=sampler)
        # Samplers that list a grid end by `stop`, which Optuna allows only inside `optimize`.
        self._stopped = threading.Event()
        self._study.stop = self._stopped.set  # type: ignore[method-assign]

    def add_results(self, points: Candidates, costs: Sequence[float]) -> None:
        params, distributions = self._encoding.params, self._encoding.distributions
        self._study.add_trials(
            optuna.create_trial(value=cost, params=params(point), distributions=distributions)
            for point, cost in zip(points, costs, strict=True)
        )

    def time_new_point(self) -> bool:
        """False if the sampler has none left to offer."""
        evaluator, repeats, illegal = self._evaluator, 0, 0
        while repeats < MOST_REPEATS and illegal < MOST_ILLEGAL and evaluator.remaining:
            if self._stopped.is_set() or not (trial := self._ask()):
                break
            point = self._encoding.point(trial.params)
            assert point is not None  # `ask` has set every parameter
            rows = as_candidates([point])
            before = evaluator.evaluations
            evaluator.evaluate(evaluator.untimed(rows), "optuna", keep_all=True)
            costs = evaluator.costs[(evaluator.points == rows).all(axis=1)]
            self._study.tell(trial, float(costs.min(initial=math.inf)))
            if evaluator.evaluations > before:
                return True
            repeats, illegal = repeats + len(costs), illegal + (not len(costs))
            if len(costs) and repeats == REPEATS_BEFORE_LISTING and not len(self.any_new_point()):
                break
        return False

    def any_new_point(self) -> Candidates:
        evaluator, random = self._evaluator, np.random.default_rng(self._seed)
        grid = self._encoding.grid
        return random_legal(evaluator.legality, grid, evaluator.timed, BREADTH, random)[:1]

    def _ask(self) -> optuna.Trial | None:
        sampler = self._study.sampler
        try:
            return self._study.ask(self._encoding.distributions)
        except ExhaustedError:
            return None
        except ValueError as error:
            if isinstance(sampler, SurrogateSampler):  # it comes from the user's constraints
                raise
            problem = f"{type(sampler).__name__} cannot sample this space ({error})"
            fix = f"its parameters are {', '.join(self._encoding.distributions)}"
            raise InputError(problem, fix, "sampler") from error
