"""The plans that an open cache holds in memory: bounded, and dropped when their entries change."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from time import monotonic

from tilefwk.base.hardware import Chip
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.kernel import MISSES
from tilefwk.serving.plans.keys import function_key, measured_key
from tilefwk.serving.usage import Tally
from tilefwk.storage.changes import Changed

MOST_HITS = 8192
MOST_MISSES = 256  # enough for the layers of one step; most batches never come again


class Served:
    """A plan that is held for an op, with what it was made from."""

    __slots__ = ("_grounds", "_key", "is_miss", "op", "plan", "planned_at", "soc", "tally")

    def __init__(
        self, op: Op, soc: str | Chip, target: Target, key: FunctionKey, plan: Plan
    ) -> None:
        self.op = op  # held, so that no other op gets its id
        self.soc, self.plan, self._key, self.planned_at = soc, plan, key, monotonic()
        self.tally, self.is_miss = Tally(op, target, plan), plan.source in MISSES
        # Most misses are gone before anything changes, and must be quick.
        self._grounds = None if self.is_miss else self._find_grounds()

    def rests_on(self, changed: Changed) -> bool:
        hashes, families = self._grounds = self._grounds or self._find_grounds()
        return not (
            hashes.isdisjoint(changed.hashes) and families.isdisjoint(changed.family_hashes)
        )

    def _find_grounds(self) -> tuple[set[str], set[str]]:
        """Return the hashes of its entries, stored or not, and of the families it missed in."""
        plan, target = self.plan, self.tally.target
        parts = [(self._key, plan), *((function_key(c.op, target), c) for c in plan.children)]
        hashes = {each.hash for key, _ in parts for each in (key, measured_key(key, target))}
        return hashes, {key.family_hash for key, part in parts if part.source in MISSES}


class HeldPlans:
    """Reading needs no lock. Past a bound, the oldest plan goes."""

    def __init__(self) -> None:
        self.by_id: dict[int, Served] = {}
        self.hits: OrderedDict[Hashable, Served] = OrderedDict()
        self.misses: OrderedDict[Hashable, Served] = OrderedDict()
        self.drops = 0
        self.lock = threading.Lock()

    def hold(self, fields: Hashable, served: Served, drops: int) -> None:
        """Hold a plan, unless it may be outdated: plans were dropped since `drops` was read."""
        plans, most = (self.misses, MOST_MISSES) if served.is_miss else (self.hits, MOST_HITS)
        with self.lock:
            if drops == self.drops and plans.setdefault(fields, served) is served:
                self.by_id[id(served.op)] = served
                if len(plans) > most:
                    self.by_id.pop(id(plans.popitem(last=False)[1].op), None)

    def answer_by_id(self, fields: Hashable, served: Served, op: Op) -> None:
        """Let this op find the plan at once, in place of the equal op that did."""
        with self.lock:
            if (self.misses if served.is_miss else self.hits).get(fields) is served:
                self.by_id.pop(id(served.op), None)
                served.op, self.by_id[id(op)] = op, served

    def all_hits(self) -> list[Served]:
        with self.lock:
            return list(self.hits.values())

    def drop_changed(self, changed: Changed) -> None:
        self.drop(lambda served: served.rests_on(changed))

    def drop(self, is_outdated: Callable[[Served], bool]) -> None:
        with self.lock:
            for plans in (self.hits, self.misses):
                for fields in [fields for fields, each in dict.items(plans) if is_outdated(each)]:
                    self.by_id.pop(id(plans.pop(fields).op), None)
            self.drops += 1

    def begin_in_child(self) -> None:
        """Keep the plans after a fork, but leave their counts for the parent to write."""
        self.lock = threading.Lock()
        self.by_id.clear()
        for served in (*dict.values(self.hits), *dict.values(self.misses)):
            served.tally.count = 0
