"""The Optuna study behind every search: in memory, and only ever offered legal unseen points."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from tilefwk.arithmetic import Floats
from tilefwk.search.grid import Grid, thin
from tilefwk.search.ledger import Ledger, rank
from tilefwk.search.proposals import scattered
from tilefwk.search.surrogate import Surrogate
from tilefwk.space import Candidates, Tiling, as_candidates, as_tiling

RANDOM_TRIALS = 10
TRAINING_POINTS = 200


class _ExhaustedError(Exception):
    """No legal unseen point is left."""


def run_study(
    ledger: Ledger, grid: Grid, trials: int, random: np.random.Generator, *, breadth: int
) -> None:
    """Time up to `trials` points, each the most promising of about `breadth` candidates."""
    sampler = SurrogateSampler(ledger, grid, random, breadth)
    with quiet_optuna():
        study = optuna.create_study(study_name="search", sampler=sampler)
        for row in _telling_rows(ledger.points, ledger.costs, breadth // 8):
            study.add_trial(sampler.as_trial(as_tiling(ledger.points[row]), ledger.costs[row]))
        for _ in range(trials):
            if not ledger.remaining:
                break
            try:
                trial = study.ask(sampler.distributions)
            except _ExhaustedError:
                break
            # Checked again, as Optuna asks no sampler when no parameter has a choice.
            point = ledger.fresh(as_candidates([sampler.as_point(trial.params)]))
            spent = ledger.evaluations
            ledger.spend(point, "optuna", keep_all=True)
            if ledger.evaluations == spent:
                break
            study.tell(trial, float(ledger.costs[-1]))


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class SurrogateSampler(optuna.samplers.BaseSampler):
    """Ranks neighbours of the best trials, and points from anywhere, by a surrogate's promise."""

    def __init__(
        self, ledger: Ledger, grid: Grid, random: np.random.Generator, breadth: int
    ) -> None:
        self._ledger, self._grid, self._random, self._breadth = ledger, grid, random, breadth
        self._surrogate = Surrogate()
        self._pool = ledger.points[:0]
        # Earlier points may lie off the grid, and their neighbours with them.
        ends = np.vstack([ledger.points, [a[0] for a in grid.axes], [a[-1] for a in grid.axes]])
        self.distributions: dict[str, BaseDistribution] = {
            parameter.name: IntDistribution(int(column.min()), int(column.max()))
            for parameter, column in zip(ledger.space.parameters, ends.T, strict=True)
        }

    def as_point(self, params: dict[str, Any]) -> Tiling:
        return tuple(params[name] for name in self.distributions)

    def as_params(self, point: Tiling) -> dict[str, Any]:
        return dict(zip(self.distributions, point, strict=True))

    def as_trial(self, point: Tiling, cost: float) -> FrozenTrial:
        params = self.as_params(point)
        return optuna.create_trial(params=params, distributions=self.distributions, value=cost)

    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        points = as_candidates(self.as_point(each.params) for each in done)
        costs = np.array([each.value for each in done], np.float64)
        return self.as_params(as_tiling(self._choose(points, costs)))

    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        raise NotImplementedError("parameters are only legal together, so none is sampled alone")

    def _choose(self, points: Candidates, costs: Floats) -> Candidates:
        grid, random = self._grid, self._random
        candidates = self._ledger.fresh(grid.sample(self._breadth // 2, random))
        is_guided = len(costs) >= RANDOM_TRIALS and costs.min() < math.inf
        if is_guided:
            leaders = points[rank(points, costs, 5)]
            near = grid.mutate(random.choice(leaders, self._breadth), 1.5, random)
            candidates = np.concatenate([self._ledger.fresh(near), candidates])
        if not len(candidates):
            self._pool = self._ledger.unseen(self._pool)
            if not len(self._pool):
                self._pool = scattered(self._ledger, grid, self._breadth, random)
            candidates = self._pool
        if not len(candidates):
            raise _ExhaustedError
        if not is_guided:
            return np.asarray(candidates[0])
        rows = _telling_rows(points, costs, TRAINING_POINTS)
        timed = grid.positions(points[rows])
        promise = self._surrogate.promise(timed, costs[rows], grid.positions(candidates))
        return np.asarray(candidates[promise.argmax()])


def _telling_rows(points: Candidates, costs: Floats, count: int) -> Candidates:
    """At most `count` rows to learn from: the best, and an even spread of the others."""
    order = np.argsort(costs, kind="stable")
    return np.concatenate([order[: count // 2], thin(order[count // 2 :], count - count // 2)])
