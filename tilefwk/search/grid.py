"""Ways to pick points of a space's grid. They know nothing of legality or cost."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Integers
from tilefwk.base.caching import cached_property
from tilefwk.space import Candidates, Space

EXTRA_MOVES = 0.7  # parameters that a mutation moves on average, beside its first
_SHORT_STEPS = np.array([-2, -1, -1, 1, 1, 2])


class Grid:
    def __init__(self, space: Space, including: Candidates | None = None) -> None:
        """`including` holds points that may lie off the space's grid, whose values then join it."""
        self._parameters = space.parameters
        self.axes = [np.array(parameter.values, np.int64) for parameter in space.parameters]
        if including is not None:
            self.axes = [
                np.array(sorted({*each.values, *extra}), np.int64)
                for each, extra in zip(space.parameters, including.T.tolist(), strict=True)
            ]
        self.lengths = np.array([len(axis) for axis in self.axes])
        self.size = math.prod(len(axis) for axis in self.axes)
        self.free = [column for column, axis in enumerate(self.axes) if len(axis) > 1]
        self._values = np.concatenate(self.axes)
        self._columns = np.repeat(np.arange(len(self.axes)), self.lengths)
        self.offsets = np.cumsum(self.lengths) - self.lengths

    @cached_property
    def labels(self) -> list[list[Any]]:
        """Each axis's values, as people write them."""
        return [
            [each.labels[value] for value in axis.tolist()] if each.labels else axis.tolist()
            for each, axis in zip(self._parameters, self.axes, strict=True)
        ]

    def every_point(self) -> Candidates:
        return product(self.axes)

    def sample(self, count: int, random: "np.random.Generator") -> Candidates:
        shares = random.random((count, len(self.free)))
        rows = np.repeat(self._values[None, self.offsets], count, axis=0)
        places = (shares * self.lengths[self.free]).astype(np.int64) + self.offsets[self.free]
        rows[:, self.free] = self._values[places]
        return rows

    def indices(self, points: Candidates) -> Integers:
        """Where each value stands on its axis; one that lies off the grid counts as the next."""
        found = np.zeros(points.shape, np.int64)
        for column in self.free:
            found[:, column] = self.axes[column][:-1].searchsorted(points[:, column])
        return found

    def mutate(
        self, points: Candidates, random: "np.random.Generator", indices: Integers | None = None
    ) -> Candidates:
        """Move one parameter of each row, or sometimes more, by a short step or anywhere.

        A caller that has the points' `indices` spares their look-up.
        """
        if not self.free or not len(points):
            return points
        extra = random.integers(len(points), size=int(EXTRA_MOVES * len(points)))
        rows = np.concatenate([np.arange(len(points)), extra])
        which, step, reach, place = random.random((4, len(rows)))
        columns = np.take(self.free, (which * len(self.free)).astype(np.int64))
        lengths = self.lengths[columns]
        near = (self.indices(points) if indices is None else indices)[rows, columns]
        near += _SHORT_STEPS[(step * len(_SHORT_STEPS)).astype(np.int64)]
        stays_near = (reach < 0.5) & (near >= 0) & (near < lengths)
        chosen = np.where(stays_near, near, (place * lengths).astype(np.int64))
        moved = points.copy()
        moved[rows, columns] = self._values[self.offsets[columns] + chosen]
        return moved

    def copy_pairs(
        self, points: Candidates, others: Candidates, random: np.random.Generator
    ) -> Candidates:
        """Two values of each row come from the other row, so that a tied pair stays legal."""
        keys = random.random(points.shape) + (self.lengths == 1)
        return np.where(keys.argsort(axis=1).argsort(axis=1) < 2, others, points)

    def sweeps(self, points: Candidates, limit: int) -> Candidates:
        """Each row with each parameter at each other value, at most about `limit` for a row."""
        columns, values = self._columns, self._values
        if len(values) > limit:  # a long axis is then taken densest near the first row
            count = _longest_within(self.lengths.tolist(), limit)
            axes = [_around(*pair, count) for pair in zip(self.axes, points[0], strict=True)]
            columns = np.repeat(np.arange(len(axes)), [len(axis) for axis in axes])
            values = np.concatenate(axes)
        rows = np.repeat(points[:, None], len(values), axis=1)
        rows[:, np.arange(len(values)), columns] = values
        return rows.reshape(-1, len(self.axes))

    def pair_sweeps(self, point: Integers, limit: int) -> Candidates:
        """As `sweeps`, for every two parameters at once."""
        moves = self.sweeps(point[None], math.isqrt(2 * limit) + len(self.axes))
        rows, columns = np.nonzero(moves != point)
        first, second = np.nonzero(columns[:, None] < columns)
        pairs = moves.take(rows[first], axis=0)
        pairs[np.arange(len(pairs)), columns[second]] = moves[rows, columns][second]
        return pairs


def cross(first: Candidates, second: Candidates, random: "np.random.Generator") -> Candidates:
    """Each value from either parent. Parameters that a rule ties together can move together so."""
    from_first = random.integers(2, size=first.shape, dtype=np.bool_)
    return np.asarray(second + (first - second) * from_first)  # np.where is slow on a random mask


def product(axes: Sequence[Integers]) -> Integers:
    """Every combination, a row each, with the last axis changing fastest."""
    rows = np.array([[axis[0] for axis in axes]], np.int64)
    for column in reversed(range(len(axes))):  # whole rows copy far faster than columns fill
        if len(axes[column]) > 1:
            blocks = np.repeat(rows[None], len(axes[column]), axis=0)
            blocks[:, :, column] = axes[column][:, None]
            rows = blocks.reshape(-1, len(axes))
    return rows


def spread(length: int, count: int) -> Integers:
    """At most `count` evenly spaced indices below `length`, both ends among them."""
    if length <= count:
        return np.arange(length)
    return np.linspace(0, length - 1, count).round().astype(np.int64)


def thin(rows: Integers, count: int) -> Integers:
    return rows if len(rows) <= count else rows[spread(len(rows), count)]


def share_out(lengths: Sequence[int], limit: int) -> list[int]:
    """How many values each axis keeps for a product within `limit`. Short axes keep all."""
    counts, room = list(lengths), float(limit)
    for done, axis in enumerate(sorted(range(len(counts)), key=lengths.__getitem__)):
        fair = int(room ** (1 / (len(counts) - done)) + 1e-9)
        counts[axis] = max(1, min(counts[axis], fair))
        room /= counts[axis]
    return counts


def _longest_within(lengths: Sequence[int], limit: int) -> int:
    """The most values that an axis may keep, for a sum within `limit`. Short axes keep all."""
    for done, length in enumerate(sorted(lengths)):
        if (fair := limit // (len(lengths) - done)) < length:
            return max(fair, 2)
        limit -= length
    return max(lengths)


def _around(axis: Integers, value: int, count: int) -> Integers:
    if count >= len(axis):
        return axis
    near = (count + 1) // 2
    start = min(max(int(axis.searchsorted(value)) - near // 2, 0), len(axis) - near)
    return np.concatenate([axis[start : start + near], thin(axis, count - near)])
