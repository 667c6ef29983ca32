"""The plans that an open cache holds in memory: bounded, and dropped when their entries change."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tilefwk.base.hardware import Chip
from tilefwk.kinds.record import Op
from tilefwk.serving.entry_reader import Rows
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.usage import Tally
from tilefwk.storage.changes import Changed

MOST_HITS = 8192
MOST_MISSES = 256  # enough for the layers of one step; most batches never come again


@dataclass(slots=True, eq=False)
class Served:
    op: Op  # held, so that no other op gets its id
    soc: str | Chip
    plan: Plan
    tally: Tally
    is_miss: bool
    hashes: set[str]  # the entries that were asked for, whether or not they exist
    family_hashes: set[str]  # the families that were asked for a neighbour
    planned_at: float
    rows: Rows | None  # of a hit: what an op that differs only in its bookkeeping would read


class HeldPlans:
    """Reading needs no lock. Past a bound, the oldest plan goes."""

    def __init__(self) -> None:
        self.by_id: dict[int, Served] = {}
        self.hits: OrderedDict[Hashable, Served] = OrderedDict()
        self.misses: OrderedDict[Hashable, Served] = OrderedDict()
        self.hits_by_problem: dict[str, Served] = {}  # the newest of each
        self.drops = 0
        self.lock = threading.Lock()

    def hold(self, fields: Hashable, served: Served, drops: int) -> None:
        """Unless plans were dropped since `drops` was read: it may then rest on older entries."""
        plans, most = (self.misses, MOST_MISSES) if served.is_miss else (self.hits, MOST_HITS)
        with self.lock:
            if drops == self.drops and plans.setdefault(fields, served) is served:
                self.by_id[id(served.op)] = served
                if served.rows:
                    self.hits_by_problem[served.plan.key.problem] = served
                if len(plans) > most:
                    self._release(plans.popitem(last=False)[1])

    def answer_by_id(self, fields: Hashable, served: Served, op: Op) -> None:
        """From now on this op finds the plan at once, in place of the equal op that did."""
        with self.lock:
            if (self.misses if served.is_miss else self.hits).get(fields) is served:
                self.by_id.pop(id(served.op), None)
                served.op, self.by_id[id(op)] = op, served

    def all_hits(self) -> list[Served]:
        with self.lock:
            return list(self.hits.values())

    def drop_changed(self, changed: Changed) -> None:
        hashes, families = changed.hashes, changed.family_hashes
        self.drop(
            lambda each: (
                not (hashes.isdisjoint(each.hashes) and families.isdisjoint(each.family_hashes))
            )
        )

    def drop(self, is_outdated: Callable[[Served], bool]) -> None:
        with self.lock:
            for plans in (self.hits, self.misses):
                for fields in [fields for fields, each in dict.items(plans) if is_outdated(each)]:
                    self._release(plans.pop(fields))
            self.drops += 1  # last, or a plan could be made from the rows of one that is to go

    def _release(self, served: Served) -> None:
        self.by_id.pop(id(served.op), None)
        if served.rows and self.hits_by_problem.get(problem := served.plan.key.problem) is served:
            del self.hits_by_problem[problem]

    def begin_in_child(self) -> None:
        """The plans still hold after a fork, but their counts are the parent's to write."""
        self.lock = threading.Lock()
        self.by_id.clear()
        for served in (*dict.values(self.hits), *dict.values(self.misses)):
            served.tally.count = 0
