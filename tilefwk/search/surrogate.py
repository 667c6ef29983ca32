"""A Gaussian process that guesses which untimed points will beat the best one so far.

It models the rank of a cost, not its size: one failure or one very slow point then weighs no more
than any other bad one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.search.features import Features

PRIOR_DISTANCE = 0.7  # between two points whose every parameter differs, order and pairs aside
PRIOR_NOISE = 0.01
# Of a weight's logarithm. A few dozen points easily mislead a looser fit; few pairs matter.
PRIOR_SPREAD, PAIR_SPREAD = 0.8, 1.0
LEARNING_RATE = 0.2
FAILURE_NOISE = 0.15  # a lone failure says little of its neighbours; several together do

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


@dataclass(frozen=True)
class _Posterior:
    known: Floats  # the features of the timed points
    weights: Floats
    inverse: Floats  # of their covariance
    coefficients: Floats
    level: float
    variance: float
    best: float


class Surrogate:
    """Points are rows of indices into `labels`. Each `fit` also refines the features' weights."""

    def __init__(self, labels: Sequence[Sequence[Any]]) -> None:
        self._features = features = Features(labels)
        self._prior = np.log([*features.weights * PRIOR_DISTANCE, PRIOR_NOISE])
        self._spreads = np.where([*features.is_pair, False], PAIR_SPREAD, PRIOR_SPREAD)
        self._log_weights = self._prior.copy()
        self._first_moment = self._second_moment = np.zeros_like(self._prior)
        self._steps = 0
        self._posterior: _Posterior | None = None

    def fit(self, points: Integers, costs: Floats, power: float) -> None:
        """Fits the ranks, raised to `power`. Below 1 the best stand out, and it is bolder."""
        if (scores := _scores(costs, power)) is None:
            self._posterior = None
            return
        known, weights = self._features.of(points), np.exp(self._log_weights)
        similarity = self._similarity(known, known, weights)
        inverse = np.linalg.inv(similarity + np.diag(weights[-1] + FAILURE_NOISE * np.isinf(costs)))
        level = inverse.sum(axis=0) @ scores / inverse.sum()
        coefficients = inverse @ (scores - level)
        variance = max((scores - level) @ coefficients / len(scores), 0.1)
        self._posterior = _Posterior(
            known, weights, inverse, coefficients, level, variance, scores.min()
        )

        by_covariance = (np.outer(coefficients, coefficients) / variance - inverse) / 2
        by_distance = -by_covariance * similarity
        by_column = by_distance.sum(axis=1) @ known**2 - ((by_distance @ known) * known).sum(axis=0)
        by_feature = 2 * np.bincount(self._features.owners, by_column)
        self._adam_step(np.append(by_feature, by_covariance.trace()) * weights)

    def expected_gains(self, candidates: Integers) -> Floats:
        """Returns each one's expected improvement, which is 0 while all costs are equal."""
        features, fit = self._features.of(candidates), self._posterior
        if fit is None:
            return np.zeros(len(features))
        cross = self._similarity(features, fit.known, fit.weights)
        unexplained = np.maximum(1 - ((cross @ fit.inverse) * cross).sum(axis=1), 1e-9)
        mean = fit.level + cross @ fit.coefficients
        return _expected_gain(fit.best - mean, np.sqrt(fit.variance * unexplained))

    def _similarity(self, left: Floats, right: Floats, weights: Floats) -> Floats:
        by_column = weights[self._features.owners]
        exponents = left @ (2 * by_column * right).T
        exponents -= (left**2 @ by_column)[:, None]
        exponents -= right**2 @ by_column
        return np.asarray(np.exp(exponents, out=exponents))

    def _adam_step(self, likelihood_gradient: Floats) -> None:
        gradient = likelihood_gradient - (self._log_weights - self._prior) / self._spreads**2
        self._steps += 1
        self._first_moment = 0.7 * self._first_moment + 0.3 * gradient
        self._second_moment = 0.9 * self._second_moment + 0.1 * gradient**2
        scale = np.sqrt(self._second_moment / (1 - 0.9**self._steps) + 1e-8)
        self._log_weights += LEARNING_RATE * self._first_moment / scale


def _scores(costs: Floats, power: float) -> Floats | None:
    """Returns standardised ranks; None if all are equal."""
    ranks = np.sort(costs).searchsorted(costs)
    if not ranks.any():
        return None
    scores = (ranks + 0.5) ** power
    return np.asarray((scores - scores.mean()) / scores.std())


def _expected_gain(mean: Floats, deviation: Floats) -> Floats:
    """Returns the mean of max(gain, 0) for a normal gain."""
    z = mean / deviation
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return np.asarray(mean * _erfc(-z / math.sqrt(2)) / 2 + deviation * density)
