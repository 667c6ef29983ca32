"""The one owner of a search's budget and memory: only distinct legal points are ever timed."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilefwk.base.arithmetic import Floats, Integers, Mask
from tilefwk.base.errors import InputError
from tilefwk.space import Candidates, Space, Tiling, as_tiling

BatchCost: TypeAlias = Callable[[Candidates], Floats]
LATE_FAILURE = "late failure"
BATCH_ROWS = 8192  # a cost model's temporary arrays then stay in the CPU's cache


@dataclass(frozen=True)
class Step:
    """An evaluation worth keeping. `number` counts the evaluations up to and including it."""

    number: int
    point: Tiling
    cost: float
    origin: str


class Ledger:
    """Every point met so far. A cost that is not finite marks a point that failed."""

    def __init__(self, space: Space, cost: BatchCost, evaluations: int, seconds: float) -> None:
        self.space = space
        self.evaluations = 0
        self.best_cost = math.inf
        self.steps: list[Step] = []
        self.rejections: Counter[str] = Counter()
        self.points: Candidates = np.empty((0, len(space.parameters)), np.int64)
        self.costs: Floats = np.empty(0)
        self._cost, self._budget, self._deadline = cost, evaluations, time.monotonic() + seconds
        self._seen_keys: NDArray[np.uint64] = np.empty(0, np.uint64)  # sorted; timed or illegal
        self._misses: list[Candidates] = []  # batches with illegal rows, until a point is timed

    @property
    def remaining(self) -> int:
        """Evaluations left; none once the time is up, provided that there was one."""
        is_late = self.evaluations > 0 and time.monotonic() > self._deadline
        return 0 if is_late else self._budget - self.evaluations

    def unseen(self, candidates: Candidates) -> Candidates:
        """The distinct rows that were neither timed nor rejected, in their order."""
        if not len(candidates):
            return candidates
        candidates = np.asarray(candidates, np.int64)
        # Several times quicker than np.unique, whose stable sort is not vectorised.
        keys = _keys(candidates)
        order = keys.argsort()
        keys = keys[order]
        runs = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        keys, first_rows = keys[runs], np.minimum.reduceat(order, runs)
        if len(self._seen_keys):
            nearest = self._seen_keys.take(self._seen_keys.searchsorted(keys), mode="clip")
            first_rows = first_rows[nearest != keys]
        return candidates.take(np.sort(first_rows), axis=0)

    def fresh(self, candidates: Candidates) -> Candidates:
        """The unseen rows that are legal. The others are counted against their constraints."""
        rows = self.unseen(candidates)
        if not len(rows):
            return rows
        batches = (rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))
        illegal = np.concatenate([self._count_broken(batch) for batch in batches])
        if not illegal.any():
            return rows
        self._mark_seen(_keys(rows)[illegal])
        if not len(self.points):
            self._misses.append(rows)
        return rows.compress(~illegal, axis=0)

    def evaluate(self, candidates: Candidates, origin: str) -> None:
        """Time the fresh rows, as far as the budget goes, and keep each improving step."""
        self.spend(self.fresh(candidates), origin)

    def spend(self, fresh: Candidates, origin: str, *, keep_all: bool = False) -> int:
        """As `evaluate`, for rows known to be fresh. Returns how many were timed."""
        timed: list[Floats] = []
        before = self.evaluations
        for start in range(0, len(fresh), BATCH_ROWS):
            rows = fresh[start : start + min(BATCH_ROWS, self.remaining)]
            if not len(rows):
                break
            costs = np.asarray(self._cost(rows), np.float64)
            costs = np.where(np.isfinite(costs), costs, np.inf)
            best_before = np.minimum.accumulate(np.append(self.best_cost, costs[:-1]))
            self.steps += [
                Step(self.evaluations + row + 1, as_tiling(rows[row]), float(costs[row]), origin)
                for row in np.flatnonzero((costs < best_before) | keep_all).tolist()
            ]
            if failures := int(np.count_nonzero(np.isinf(costs))):
                self.rejections[LATE_FAILURE] += failures
            self.evaluations += len(rows)
            self.best_cost = float(costs.min(initial=self.best_cost))
            timed.append(costs)
        if timed:  # once, since it copies all that the ledger holds
            self.remember(fresh[: self.evaluations - before], np.concatenate(timed))
        return self.evaluations - before

    def remember(self, rows: Candidates, costs: Floats) -> None:
        """Take in results free of charge."""
        self._mark_seen(_keys(rows))
        self.points = np.concatenate([self.points, rows])
        self.costs = np.concatenate([self.costs, costs])
        self.best_cost = float(costs.min(initial=self.best_cost))

    def best_rows(self, count: int) -> Integers:
        """Where the best points stand in `points`, without failures."""
        return rank(self.points, self.costs, count)

    def empty_space_error(self) -> InputError:
        """For a search without a result: what ruled its points out, and which came closest."""
        counts = ", ".join(f"{name}: {count}" for name, count in self.rejections.most_common())
        found = "no legal point was found"
        if len(self.points):
            found = f"all {len(self.points)} points that were tried failed"
        problem = f"{found} (rejections by constraint: {counts or 'none'})"
        misses = self.points if len(self.points) else np.vstack([self.points, *self._misses])
        if not len(misses):
            return InputError(problem)
        closest = as_tiling(misses[excess(self.space, misses).argmin()])
        if not (reasons := self.space.violations(closest)):
            return InputError(problem)
        miss = f"{self.space.describe(closest)}: {', '.join(map(str, reasons))}"
        return InputError(problem, f"the closest miss is {miss}")

    def _count_broken(self, rows: Candidates) -> Mask:
        illegal = np.zeros(len(rows), np.bool_)
        for check in self.space.checks(rows):
            broken = np.asarray(check.used > check.limit)
            if count := int(np.count_nonzero(broken)):
                self.rejections[check.name] += count if broken.ndim else len(rows)
                illegal |= broken
        return illegal

    def _mark_seen(self, keys: NDArray[np.uint64]) -> None:
        both = np.concatenate([self._seen_keys, np.sort(keys)])
        self._seen_keys = np.sort(both, kind="stable")  # merges two sorted runs in linear time


def rank(points: Candidates, costs: Floats, count: int) -> Integers:
    """The rows of the `count` lowest finite costs; ties go to the smaller point."""
    rows = np.flatnonzero(np.isfinite(costs))
    if 0 < count < len(rows):
        rows = rows[costs[rows] <= np.partition(costs[rows], count - 1)[count - 1]]
    return rows[np.lexsort((*points[rows].T[::-1], costs[rows]))][:count]


def excess(space: Space, rows: Candidates) -> Floats:
    """How far each row is from legal: 0 if it is, and 1 to 2 for each rule that it breaks."""
    total = np.zeros(len(rows))
    for check in space.checks(rows):
        over = np.maximum(np.asarray(check.used, np.float64) - check.limit, 0)
        total += (check.used > check.limit) + over / (over + np.abs(check.limit) + 1)
    return total


def _keys(rows: Candidates) -> NDArray[np.uint64]:
    """A 64-bit hash of each row. A collision would skip a point; it cannot mix up results."""
    return np.asarray(np.einsum("ij,j->i", rows.view(np.uint64), _multipliers(rows.shape[1])))


@cache
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)
