"""Points as vectors, whose weighted squared distance says how unlike two points are."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, clamp
from tilefwk.search.values import are_numbers

# Weights before any learning, against 1 for merely changing a parameter's value.
ORDER_WEIGHT = 2.5  # of crossing a whole axis
POWER_WEIGHT = 1.0  # of leaving the powers of two
PAIR_WEIGHT = 8.0  # of all products and ratios that a parameter is part of, together
ORDER_STEPS, PAIR_STEPS = 16, 4  # distance grows in proportion over each such share of a range
MOST_CATEGORIES = 64
MOST_PAIRED = 10  # parameters; their pairs grow with the square


class Features:
    """Points are rows of indices into `labels`, which holds each parameter's values.

    A feature is a parameter's value, its place along a numeric axis, whether it is a power of two,
    or the product or ratio of two sizes: buffers, threads and the work of each are such. A feature
    has one weight and several columns; `owners` gives each column's feature.
    """

    def __init__(self, labels: Sequence[Sequence[Any]]) -> None:
        categories: list[tuple[int, int]] = []  # (parameter, value) for each 0-or-1 column
        weights: list[float] = []
        owners: list[int] = []
        self._scales: list[tuple[int, Floats]] = []  # a parameter's values, each from 0 to 1
        steps: list[int] = []  # for each scale, and then for each pair
        scale_weights: list[float] = []
        sizes: list[tuple[int, Floats]] = []
        free = [(column, values) for column, values in enumerate(labels) if len(values) > 1]
        for column, values in free:
            is_ordered = len(values) > 2 and are_numbers(values)
            if not is_ordered or len(values) <= MOST_CATEGORIES:
                count = min(len(values), MOST_CATEGORIES)
                categories += [(column, value) for value in range(count)]
                owners += [len(weights)] * count
                weights.append(1.0)
            if not is_ordered:
                continue
            numbers = np.array(values, np.float64)
            self._scales.append((column, numbers.argsort().argsort() / (len(values) - 1)))
            steps.append(min(len(values) - 1, ORDER_STEPS))
            scale_weights.append(ORDER_WEIGHT)
            mantissas = np.frexp(numbers)[0]
            is_power = (mantissas == 0) | (mantissas == 0.5)
            if is_power.any() and not is_power.all() and (numbers == numbers.round()).all():
                self._scales.append((column, is_power.astype(np.float64)))
                steps.append(1)
                scale_weights.append(POWER_WEIGHT)
            if 0 < numbers.min() < numbers.max() < np.inf:
                sizes.append((column, np.log(numbers / numbers.min())))
        self._sizes = sorted(sizes, key=lambda size: -size[1].max())[:MOST_PAIRED]
        self._pairing, self._pair_offsets = _pairing([logs.max() for _, logs in self._sizes])
        pairs = len(self._pair_offsets)
        steps += [PAIR_STEPS] * pairs
        scale_weights += [PAIR_WEIGHT / max(len(self._sizes) - 1, 1)] * pairs

        self._parameters, self._values = np.array(categories, np.int64).reshape(-1, 2).T
        self._sources = np.repeat(np.arange(len(steps)), steps)
        self._steps = np.array(steps, np.int64)[self._sources]
        self._starts = np.array([start for count in steps for start in range(count)])
        self.owners = np.concatenate([np.array(owners, np.int64), len(weights) + self._sources])
        self.weights = np.array(weights + scale_weights) / max(len(free), 1)
        self.is_pair = np.arange(len(self.weights)) >= len(self.weights) - pairs
        # With these, the ends of a range, or two values of a parameter, lie 1 apart.
        self._norms = np.concatenate([np.full(len(owners), 0.5), 1 / self._steps]) ** 0.5

    def of(self, points: Integers) -> Floats:
        scaled = _columns(self._scales, points)
        paired = _columns(self._sizes, points) @ self._pairing + self._pair_offsets
        ramps = np.concatenate([scaled, paired], 1)[:, self._sources] * self._steps - self._starts
        matches = (points % MOST_CATEGORIES)[:, self._parameters] == self._values
        return np.asarray(np.concatenate([matches, clamp(ramps, 0, 1)], 1) * self._norms)


def _columns(tables: Sequence[tuple[int, Floats]], points: Integers) -> Floats:
    columns = [table[points[:, column]] for column, table in tables]
    return np.array(columns).reshape(len(tables), len(points)).T


def _pairing(spans: Sequence[float]) -> tuple[Floats, Floats]:
    """The linear map from sizes' logarithms to each pair's product and ratio, from 0 to 1."""
    pairs = [(*pair, sign) for pair in combinations(range(len(spans)), 2) for sign in (1, -1)]
    matrix, offsets = np.zeros((len(spans), len(pairs))), np.zeros(len(pairs))
    for index, (first, second, sign) in enumerate(pairs):
        span = spans[first] + spans[second]
        matrix[[first, second], index] = 1 / span, sign / span
        offsets[index] = (sign < 0) * spans[second] / span
    return matrix, offsets
