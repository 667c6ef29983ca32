"""The one owner of a search's budget and results: only distinct legal points are ever timed."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.base.errors import InputError
from tilefwk.search.legality import BATCH_ROWS, Legality, PointSet
from tilefwk.space import Candidates, Space, Tiling, as_tiling

BatchCost: TypeAlias = Callable[[Candidates], Floats]
LATE_FAILURE = "late failure"


class Step(NamedTuple):
    """An evaluation worth keeping. `number` counts the evaluations up to and including it."""

    number: int
    point: Tiling
    cost: float | None  # None: it failed
    origin: str


class Evaluator:
    """`points` and `costs` hold every result so far. An infinite cost marks a failure."""

    def __init__(self, space: Space, cost: BatchCost, evaluations: int, seconds: float) -> None:
        self.space, self.legality = space, Legality(space)
        self.evaluations = 0
        self.best_cost = math.inf
        self.steps: list[Step] = []
        self.points: Candidates = np.empty((0, len(space.parameters)), np.int64)
        self.costs: Floats = np.empty(0)
        self.timed = PointSet()
        self._waiting: list[tuple[Candidates, str, bool]] = []
        self._cost, self._budget, self._deadline = cost, evaluations, time.monotonic() + seconds

    @property
    def remaining(self) -> int:
        """Evaluations left; none once the time is up, provided that there was one."""
        is_late = self.evaluations > 0 and time.monotonic() > self._deadline
        waiting = sum(len(rows) for rows, _, _ in self._waiting)
        return 0 if is_late else max(self._budget - self.evaluations - waiting, 0)

    @property
    def rejections(self) -> dict[str, int]:
        return dict(self.legality.rejections.most_common())

    def untimed(self, candidates: Candidates) -> Candidates:
        """The distinct legal rows that have no result yet."""
        return self.legality.select(candidates, self.timed)

    def queue(self, untimed: Candidates, origin: str, *, keep_all: bool = False) -> None:
        """Leave rows to the next `evaluate`: a batch costs as much as hundreds of its rows."""
        self._waiting.append((untimed, origin, keep_all))
        self.timed.add(untimed)

    def evaluate(self, untimed: Candidates, origin: str, *, keep_all: bool = False) -> None:
        """Time rows that `untimed` gave, as far as the budget goes. Improving steps are kept."""
        parts, origins, keeps = zip(*self._waiting, (untimed, origin, keep_all), strict=True)
        untimed, self._waiting = np.concatenate(parts), []
        part_of = np.arange(len(parts)).repeat([len(rows) for rows in parts])
        is_kept = np.array(keeps)[part_of]
        timed: list[Floats] = []
        before = self.evaluations
        for start in range(0, len(untimed), BATCH_ROWS):
            rows = untimed[start : start + min(BATCH_ROWS, self.remaining)]
            if not len(rows):
                break
            costs = np.asarray(self._cost(rows), np.float64)
            costs = np.where(np.isfinite(costs), costs, np.inf)
            best_before = np.minimum.accumulate(np.concatenate([[self.best_cost], costs[:-1]]))
            is_step = (costs < best_before) | is_kept[start : start + len(rows)]
            for row in np.flatnonzero(is_step).tolist():
                cost = float(costs[row]) if costs[row] < math.inf else None
                number, own = self.evaluations + row + 1, origins[part_of[start + row]]
                self.steps.append(Step(number, as_tiling(rows[row]), cost, own))
            if failures := int(np.count_nonzero(np.isinf(costs))):
                self.legality.rejections[LATE_FAILURE] += failures
            self.evaluations += len(rows)
            self.best_cost = float(costs.min(initial=self.best_cost))
            timed.append(costs)
        if timed:  # once, since it copies all results
            self.add_results(untimed[: self.evaluations - before], np.concatenate(timed))

    def add_results(self, rows: Candidates, costs: Floats) -> None:
        """They are not charged to the budget."""
        self.timed.add(rows)
        self.points = np.concatenate([self.points, rows])
        self.costs = np.concatenate([self.costs, costs])
        self.best_cost = float(costs.min(initial=self.best_cost))

    def require_result(self) -> None:
        """Raises InputError if there is none: what ruled points out, and which came closest."""
        if self.best_cost < math.inf:
            return
        counts = ", ".join(f"{name}: {count}" for name, count in self.rejections.items())
        found = "no legal point was found"
        if len(self.points):
            found = f"all {len(self.points)} points that were tried failed"
        problem = f"{found} (rejections by constraint: {counts or 'none'})"
        misses = np.vstack([self.points, *self.legality.misses])
        if not len(misses):
            raise InputError(problem)
        closest = as_tiling(misses[self.legality.excess(misses).argmin()])
        if not (reasons := self.space.violations(closest)):
            raise InputError(problem)
        miss = f"{self.space.describe(closest)}: {', '.join(map(str, reasons))}"
        raise InputError(problem, f"the closest miss is {miss}")


def rank(points: Candidates, costs: Floats, count: int) -> Integers:
    """The rows of the `count` lowest finite costs; ties go to the smaller point."""
    limit = np.partition(costs, count - 1)[count - 1] if 0 < count < len(costs) else math.inf
    (rows,) = (costs <= limit if math.isfinite(limit) else np.isfinite(costs)).nonzero()
    if len(rows) == 1:
        return rows[:count]
    return np.asarray(rows[np.lexsort((*points[rows].T[::-1], costs[rows]))][:count])
