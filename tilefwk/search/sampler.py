"""Our Optuna sampler. It reads costs from its study, after any that it was given at the start."""

import math
import threading
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.search_space import intersection_search_space
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from tilefwk.base.errors import InputError
from tilefwk.search.encoding import Encoding, values_of
from tilefwk.search.proposer import Proposer
from tilefwk.space import Tiling

Result: TypeAlias = tuple[Tiling, float]

RANDOM_TRIALS = 10
BREADTH = 1024  # an evaluation may take seconds on a device, so the sampler looks widely

_lock = threading.Lock()  # for `n_jobs`; outside the sampler, so that one can be pickled


class ExhaustedError(Exception):
    """No legal point of a sampler's own space is left untried."""


class SurrogateSampler(BaseSampler):
    """Chooses the point of greatest expected improvement, by a Gaussian process over the trials.

    It repeats no point while another is left. A trial that failed, was pruned or broke a
    constraint counts as the worst. The first `random_trials` points are random.
    """

    def __init__(
        self,
        *,
        seed: int | None = None,
        random_trials: int = RANDOM_TRIALS,
        breadth: int = BREADTH,
        encoding: Encoding | None = None,
        earlier: Sequence[Result] = (),
    ) -> None:
        """With an `encoding`, only its legal points are offered. Else the trials give the space.

        `earlier` results are of that encoding's points, and count as the study's first trials.
        """
        self._seed, self._random_trials, self._breadth = seed, random_trials, breadth
        self._encoding, self._earlier = encoding, earlier
        self._random: np.random.Generator | None = None
        self._model: _StudyModel | None = None

    def reseed_rng(self) -> None:
        self._seed = self._random = None

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        if len(study.directions) > 1:
            raise InputError("SurrogateSampler takes one objective", "use Optuna's NSGAIISampler")
        if self._encoding:
            return self._encoding.distributions
        return intersection_search_space(study.get_trials(deepcopy=False), include_pruned=True)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        if not search_space:
            return {}
        with _lock:
            model = self._model
            if not model or not model.is_of(study, search_space):
                encoding = self._encoding or Encoding.of_distributions(search_space)
                model = self._model = _StudyModel(study, encoding, self._breadth, self._generator())
            params = model.next_params(study, trial.number, self._random_trials, self._earlier)
        if not params and self._encoding:
            raise ExhaustedError
        return params

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        values = values_of(param_distribution)
        return values[int(self._generator().integers(len(values)))]

    def _generator(self) -> np.random.Generator:
        self._random = self._random or np.random.default_rng(self._seed)
        return self._random


class _StudyModel:
    """The fit to one study's trials, which is refined from trial to trial."""

    def __init__(
        self, study: Study, encoding: Encoding, breadth: int, random: np.random.Generator
    ) -> None:
        self._study_name, self._encoding = study.study_name, encoding
        self._proposer = Proposer(encoding.legality, encoding.grid, breadth, random)
        self._finished: dict[int, tuple[FrozenTrial, Tiling | None, float]] = {}
        self._offered: dict[int, Tiling] = {}  # a running trial may not hold its params yet

    def is_of(self, study: Study, distributions: dict[str, BaseDistribution]) -> bool:
        return (self._study_name, self._encoding.distributions) == (study.study_name, distributions)

    def next_params(
        self, study: Study, number: int, random_trials: int, earlier: Sequence[Result]
    ) -> dict[str, Any]:
        sign = -1 if study.direction == StudyDirection.MAXIMIZE else 1
        read = (self._read(each) for each in study.get_trials(deepcopy=False))
        results = [*earlier, *((point, cost) for point, cost in read if point)]
        points = np.array([point for point, _ in results], np.int64)
        costs = np.array([cost for _, cost in results])
        costs[np.isfinite(costs)] *= sign
        points = points.reshape(-1, len(self._encoding.distributions))
        if (point := self._proposer.propose(points, costs, random_trials)) is None:
            return {}
        self._offered[number] = tuple(point.tolist())
        return self._encoding.params(point)

    def _read(self, trial: FrozenTrial) -> tuple[Tiling | None, float]:
        """Its point and value: NaN while it runs, and infinity if it has none that counts."""
        if not trial.state.is_finished():
            return self._offered.get(trial.number) or self._encoding.point(trial.params), math.nan
        if (read := self._finished.get(trial.number)) is None or read[0] is not trial:
            is_feasible = all(value <= 0 for value in trial.constraints.values())
            value = trial.value if trial.state == TrialState.COMPLETE and is_feasible else None
            cost = value if value is not None and math.isfinite(value) else math.inf
            read = self._finished[trial.number] = trial, self._encoding.point(trial.params), cost
        return read[1:]
