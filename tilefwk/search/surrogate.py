"""A Gaussian process that guesses which untimed points will beat the best one so far.

It models the rank of a cost, not its size: one failure or one very slow point then weighs no more
than any other bad one.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.search.values import are_numbers

Features: TypeAlias = NDArray[np.float32]

PRIOR_DISTANCE = 0.5  # between two points whose every parameter differs, order aside
ORDER_WEIGHT = 2.0  # of crossing a whole axis, against merely changing its value
PRIOR_NOISE = 0.02
PRIOR_SPREAD = 0.5  # of a weight's logarithm; a few dozen points easily mislead a looser fit
LEARNING_RATE = 0.2

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class Surrogate:
    """Points are rows of indices into `axes`, which hold each parameter's values in order.

    Two points are alike as far as they share values, lie close along numeric axes, and agree in
    which values are powers of two, as hardware favours those. A weight for each is learnt.
    """

    def __init__(self, labels: Sequence[Sequence[Any]]) -> None:
        axes = [
            np.array(each) if are_numbers(each) else np.full(len(each), None) for each in labels
        ]
        self._hints: tuple[Features, Floats] | None = None
        free = [(column, axis) for column, axis in enumerate(axes) if len(axis) > 1]
        self._tables: list[tuple[int, Features]] = []
        weights = []
        for column, axis in free:
            for feature, weight in _features(axis):
                self._tables.append((column, feature.astype(np.float32)))
                weights.append(weight * PRIOR_DISTANCE / len(free))
        self._prior = np.log([*weights, PRIOR_NOISE])
        self._log_weights = self._prior.copy()
        self._momentum = self._energy = np.zeros_like(self._prior)
        self._steps = 0

    @property
    def has_hints(self) -> bool:
        return self._hints is not None

    def take_hints(self, points: Integers, slowdowns: Floats) -> None:
        """Results of similar problems give the prior mean."""
        ranks = np.sort(slowdowns).searchsorted(slowdowns)
        if ranks.any() and self._tables:
            known = self._encode(points)
            similarity = _similarity(_gaps(known, known), np.exp(self._prior[:-1]))
            scores = (ranks - ranks.mean()) / ranks.std()
            self._hints = known, np.linalg.solve(similarity + 0.05 * np.eye(len(scores)), scores)

    def _hinted(self, points: Integers) -> Floats:
        if self._hints is None:
            return np.zeros(len(points))
        known, coefficients = self._hints
        gaps = _gaps(self._encode(points), known)
        return np.asarray(_similarity(gaps, np.exp(self._prior[:-1])) @ coefficients)

    def expected_gains(self, timed: Integers, costs: Floats, candidates: Integers) -> Floats:
        """Each candidate's expected improvement. Each call also refines the fit."""
        ranks = np.sort(costs).searchsorted(costs)
        if not ranks.any():
            return -self._hinted(candidates)
        scores = (ranks - ranks.mean()) / ranks.std()
        best, hinted = scores.min(), self._hinted(timed)
        trust = max(0.0, (hinted @ scores + 1) / (len(hinted) * hinted.var() + 1))
        scores = scores - trust * hinted
        known = self._encode(timed)
        gaps = _gaps(known, known)
        weights = np.exp(self._log_weights)
        similarity = _similarity(gaps, weights[:-1])
        inverse = np.linalg.inv(similarity + weights[-1] * np.eye(len(scores)))
        level = inverse.sum(axis=0) @ scores / inverse.sum()
        pull = inverse @ (scores - level)
        variance = (scores - level) @ pull / len(scores)

        slope = (np.outer(pull, pull) / variance - inverse) / 2
        by_feature = -np.einsum("fij,ij->f", gaps, slope * similarity)
        self._learn(np.append(by_feature, slope.trace()) * weights)

        cross = _similarity(_gaps(self._encode(candidates), known), weights[:-1])
        unexplained = np.maximum(1 - ((cross @ inverse) * cross).sum(axis=1), 1e-9)
        mean = level + cross @ pull + trust * self._hinted(candidates)
        return _expected_gain(best - mean, np.sqrt(variance * unexplained))

    def _encode(self, points: Integers) -> Features:
        return np.array([table[points[:, column]] for column, table in self._tables])

    def _learn(self, likelihood_gradient: Floats) -> None:
        """One Adam step up the posterior of the weights."""
        gradient = likelihood_gradient - (self._log_weights - self._prior) / PRIOR_SPREAD**2
        self._steps += 1
        self._momentum = 0.7 * self._momentum + 0.3 * gradient
        self._energy = 0.9 * self._energy + 0.1 * gradient**2
        scale = np.sqrt(self._energy / (1 - 0.9**self._steps) + 1e-8)
        self._log_weights += LEARNING_RATE * self._momentum / scale


def _features(axis: NDArray[Any]) -> list[tuple[NDArray[Any], float]]:
    """Each feature's value along the axis, and its weight before any learning."""
    indices = np.arange(len(axis))
    features: list[tuple[NDArray[Any], float]] = [(indices, 1.0)]
    if len(axis) > 2 and axis.dtype.kind in "if":
        features.append((indices / (len(axis) - 1), ORDER_WEIGHT))
    if len(axis) > 2 and axis.dtype.kind == "i":
        is_power = (axis & (axis - 1)) == 0
        if is_power.any() and not is_power.all():
            features.append((is_power, 1.0))
    return features


def _gaps(left: Features, right: Features) -> Features:
    """By feature, left point and right point. The cap makes all unequal indices equally far."""
    gaps = left[:, :, None] - right[:, None, :]
    np.minimum(np.abs(gaps, out=gaps), 1, out=gaps)
    return gaps


def _similarity(gaps: Features, weights: Floats) -> Floats:
    distances = np.einsum("f,fij->ij", weights.astype(np.float32), gaps)
    return np.asarray(np.exp(-distances, dtype=np.float64))


def _expected_gain(mean: Floats, deviation: Floats) -> Floats:
    """The mean of max(gain, 0) for a normal gain."""
    z = mean / deviation
    density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return np.asarray(mean * _erfc(-z / math.sqrt(2)) / 2 + deviation * density)
