"""The Optuna study behind every search: in memory, and only ever offered legal unseen points."""

import math
import threading
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.search.grid import Grid, cross, thin
from tilefwk.search.ledger import Ledger, rank
from tilefwk.search.proposals import scattered
from tilefwk.search.surrogate import Surrogate
from tilefwk.space import Candidates, Tiling, as_candidates

RANDOM_TRIALS = 10  # before the surrogate takes over; fewer under a small budget
TRIALS_PER_DRAW = 8  # random points are checked in bulk, as each call of the checks is dear
LEADERS = 5  # best trials whose neighbours are candidates

_verbosity_lock = threading.Lock()


class _ExhaustedError(Exception):
    """No legal unseen point is left."""


def run_study(
    ledger: Ledger,
    grid: Grid,
    surrogate: Surrogate,
    trials: int,
    breadth: int,
    random: np.random.Generator,
) -> None:
    """Time up to `trials` points, each the most promising of about `breadth` candidates.

    The study starts from what the ledger holds: its best points, and a spread of the others.
    """
    warm_up = min(RANDOM_TRIALS, 2 + (len(ledger.costs) + trials) // 5)
    sampler = SurrogateSampler(ledger, grid, surrogate, breadth, warm_up, random)
    study = create_study("search", sampler=sampler)
    for _ in range(min(trials, ledger.remaining)):
        try:
            trial = study.ask(sampler.distributions)
        except _ExhaustedError:
            return
        point = as_candidates([sampler.as_point(trial.params)])
        if not grid.free:  # Optuna asks no sampler when no parameter has a choice
            point = ledger.fresh(point)
        if not ledger.spend(point, "optuna", keep_all=True):
            return
        study.tell(trial, float(ledger.costs[-1]))


def create_study(name: str, **options: Any) -> optuna.Study:
    """As Optuna's, but without its line on stderr."""
    with _verbosity_lock:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            return optuna.create_study(study_name=name, **options)
        finally:
            optuna.logging.set_verbosity(verbosity)


class SurrogateSampler(optuna.samplers.BaseSampler):
    """Ranks neighbours of the best trials, and points from anywhere, by a surrogate's promise."""

    def __init__(
        self,
        ledger: Ledger,
        grid: Grid,
        surrogate: Surrogate,
        breadth: int,
        warm_up: int,
        random: np.random.Generator,
    ) -> None:
        self._ledger, self._grid, self._surrogate = ledger, grid, surrogate
        self._breadth, self._warm_up, self._random = breadth, warm_up, random
        self._seeds, self._first_trial = self._telling_rows(ledger.costs), len(ledger.costs)
        self._pool = ledger.points[:0]
        # Earlier points may lie off the grid, and their neighbours with them.
        ends = np.vstack([ledger.points, np.array([axis[[0, -1]] for axis in grid.axes]).T])
        self.distributions: dict[str, BaseDistribution] = {
            parameter.name: IntDistribution(int(column.min()), int(column.max()))
            for parameter, column in zip(ledger.space.parameters, ends.T, strict=True)
        }

    def as_point(self, params: dict[str, Any]) -> Tiling:
        return tuple(params[name] for name in self.distributions)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if trial.number % TRIALS_PER_DRAW == 0:
            self._top_up_pool()
        # The ledger holds the study's trials too, as arrays; they follow the points it began with.
        rows = np.append(self._seeds, self._first_trial + np.arange(trial.number))
        point = self._choose(self._ledger.points[rows], self._ledger.costs[rows])
        return dict(zip(self.distributions, point.tolist(), strict=True))

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise NotImplementedError("parameters are only legal together, so none is sampled alone")

    def _telling_rows(self, costs: Floats) -> Integers:
        """The few rows to learn from: the best, and an even spread of the others."""
        order, half = np.argsort(costs, kind="stable"), self._breadth // 12
        return np.concatenate([order[:half], thin(order[half:], half)])

    def _choose(self, points: Candidates, costs: Floats) -> Integers:
        is_guided = len(costs) >= self._warm_up and costs.min() < math.inf
        self._pool = self._ledger.unseen(self._pool)
        candidates = self._pool[self._random.permutation(len(self._pool))[: self._breadth // 3]]
        if is_guided:
            near = self._neighbours(points[rank(points, costs, LEADERS)])
            candidates = np.concatenate([near, candidates])
        if not len(candidates):
            self._pool = scattered(self._ledger, self._grid, self._breadth, self._random)
            candidates = self._pool
        if not len(candidates):
            raise _ExhaustedError
        choice = 0
        if is_guided:
            rows, indices = self._telling_rows(costs), self._grid.indices
            timed = indices(points[rows])
            choice = self._surrogate.most_promising(timed, costs[rows], indices(candidates))
        return np.asarray(candidates[choice])

    def _top_up_pool(self) -> None:
        """Legal draws are kept from trial to trial, as tight constraints make them rare."""
        drawn = self._grid.sample(TRIALS_PER_DRAW * self._breadth // 3, self._random)
        self._pool = np.concatenate([self._ledger.fresh(drawn), self._pool])[: 4 * self._breadth]

    def _neighbours(self, leaders: Candidates) -> Candidates:
        grid, random = self._grid, self._random
        parents = random.choice(leaders, self._breadth * 2 // 3)
        mothers = parents[: self._breadth // 4]
        fathers = random.choice(np.concatenate([leaders, self._pool]), len(mothers))
        swept = grid.sweeps(leaders[0], 1, self._breadth // 3)
        near = [swept, grid.mutate(parents, random), cross(mothers, fathers, random)]
        return self._ledger.fresh(np.concatenate(near))
