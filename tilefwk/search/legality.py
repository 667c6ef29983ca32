"""Which points of a space are legal, and how many each constraint has ruled out."""

from collections import Counter
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.base.arithmetic import Floats, Mask
from tilefwk.space import Candidates, Space

Keys: TypeAlias = NDArray[np.uint64]
BATCH_ROWS = 8192  # the temporary arrays of checks and cost models then stay in the CPU's cache


class PointSet:
    """Points by a 64-bit hash. A collision would skip a point; it cannot mix up results."""

    def __init__(self, points: Candidates | None = None) -> None:
        self._keys: Keys = np.empty(0, np.uint64)  # sorted
        self._added = [] if points is None else [points]  # hashed only once they are asked for

    def add(self, points: Candidates) -> None:
        self._added.append(points)

    def lacks(self, keys: Keys) -> Mask:
        while self._added:
            both = np.concatenate([self._keys, np.sort(_keys(self._added.pop()))])
            self._keys = np.sort(both, kind="stable")  # merges two sorted runs in linear time
        if not len(self._keys):
            return np.ones(len(keys), np.bool_)
        return np.asarray(self._keys.take(self._keys.searchsorted(keys), mode="clip") != keys)


class Legality:
    """It knows nothing of costs. An illegal point is checked and counted once."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.rejections: Counter[str] = Counter()
        self.misses: list[Candidates] = []  # the illegal rows, until a legal one is met
        self._illegal = PointSet()
        self._has_legal = False

    def select(self, candidates: Candidates, taken: PointSet) -> Candidates:
        """The distinct legal rows that are not `taken`, in their order."""
        rows = distinct(candidates, taken, self._illegal)
        if not len(rows):
            return rows
        batches = (rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))
        illegal = np.concatenate([self._count_broken(batch) for batch in batches])
        self._has_legal |= not illegal.all()
        if not illegal.any():
            return rows
        self._illegal.add(rows.compress(illegal, axis=0))
        self.misses = [] if self._has_legal else [*self.misses, rows]
        return rows.compress(~illegal, axis=0)

    def excess(self, rows: Candidates) -> Floats:
        """How far each row is from legal: 0 if it is, and 1 to 2 for each rule that it breaks."""
        total = np.zeros(len(rows))
        for check in self.space.checks(rows):
            over = np.maximum(np.asarray(check.used, np.float64) - check.limit, 0)
            total += (check.used > check.limit) + over / (over + np.abs(check.limit) + 1)
        return total

    def _count_broken(self, rows: Candidates) -> Mask:
        illegal = np.zeros(len(rows), np.bool_)
        for check in self.space.checks(rows):
            broken = check.used > check.limit
            if broken is not False and (count := int(np.count_nonzero(broken))):
                self.rejections[check.name] += count if np.ndim(broken) else len(rows)
                illegal |= broken
        return illegal


def distinct(candidates: Candidates, *excluded: PointSet) -> Candidates:
    """Each row once, in their order. Several times quicker than np.unique."""
    if not len(candidates):
        return candidates
    candidates = np.asarray(candidates, np.int64)
    keys = _keys(candidates)
    order = keys.argsort()
    keys = keys[order]
    is_first = np.ones(len(keys), np.bool_)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    (runs,) = is_first.nonzero()
    keys, first_rows = keys[runs], np.minimum.reduceat(order, runs)
    for points in excluded:
        is_new = points.lacks(keys)
        keys, first_rows = keys[is_new], first_rows[is_new]
    return candidates.take(np.sort(first_rows), axis=0)


def _keys(rows: Candidates) -> Keys:
    return np.asarray(np.einsum("ij,j->i", rows.view(np.uint64), _multipliers(rows.shape[1])))


@cache
def _multipliers(count: int) -> Keys:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)
