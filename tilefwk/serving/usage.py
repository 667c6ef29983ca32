"""Counting lookups and queueing misses, off the caller's path and at best effort."""

import logging
import math
import threading
from collections import Counter, defaultdict, deque
from typing import TypeAlias

from tilefwk.base.errors import StoreError
from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.plans.composite import Plan, unserved
from tilefwk.plans.kernel import MISSES
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.usage import Miss, add_lookups, queue_misses

MAX_WAITING = 10_000  # distinct lookups between two writes; further ones are counted, not queued
_BUCKETS_PER_DOUBLING = 2

Bucket: TypeAlias = tuple[str, tuple[int, ...]]  # a family, and a step for each of its sizes

log = logging.getLogger(__name__)


class Tally:
    """How often a plan was served since the last write.

    It does not hold the plan: thousands of waiting ones would keep the garbage collector busy.
    """

    __slots__ = ("count", "key", "op", "saved_us", "source", "target")

    def __init__(self, op: Op, target: Target, plan: Plan, count: int = 0) -> None:
        self.op, self.target, self.count = op, target, count
        self.key, self.source, self.saved_us = plan.key, plan.source, plan.saved_us


class UsageWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[Tally] = deque()
        self._overflow: Counter[str] = Counter()
        self._writing = threading.Lock()
        self._has_warned = False
        self._bucket_us: dict[str, float] = {}

    def note(self, tally: Tally) -> None:
        """Call when a tally's count leaves zero."""
        if self._database.read_only:
            return
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(tally)
        else:
            self._overflow[tally.source] += 1
            tally.count = 0

    def flush(self) -> None:
        with self._writing:
            counts, self._overflow = self._overflow, Counter()
            saved_us: dict[str, float] = defaultdict(float)
            buckets: dict[Bucket, list[tuple[Tally, int]]] = defaultdict(list)
            for _ in range(len(self._waiting)):
                tally = self._waiting.popleft()
                count, tally.count = tally.count, 0
                counts[tally.source] += count
                saved_us[tally.source] += count * tally.op.count * tally.saved_us
                if tally.source in MISSES:
                    buckets[_bucket_of(tally)].append((tally, count))
            if counts:
                by_source = {source: (count, saved_us[source]) for source, count in counts.items()}
                self._write(by_source, [self._miss(*each) for each in buckets.items()])

    def _miss(self, bucket: Bucket, members: list[tuple[Tally, int]]) -> Miss:
        """The first op stands for the others. Timing it holds up callers, so that is done once."""
        first, count = members[0][0], sum(count for _, count in members)
        op, name = first.op, digest(bucket[0] + canonical_json(bucket[1]))
        if name not in self._bucket_us:
            if len(self._bucket_us) >= MAX_WAITING:
                self._bucket_us.clear()
            plan = unserved(op, first.target)
            self._bucket_us[name] = plan.default_us if plan.is_timed else op.measured_us or 0.0
        cost_us = self._bucket_us[name] * sum(count * tally.op.count for tally, count in members)
        request = {"op": op.identity() | {"name": op.name}, "target": first.target.to_json()}
        soc = first.target.chip.name
        return Miss(name, first.key.hash, op.label, op.kind, soc, count, cost_us, request)

    def _write(self, by_source: dict[str, tuple[int, float]], misses: list[Miss]) -> None:
        try:
            with self._database.writing(SHORT_WAIT_SECONDS) as connection:
                add_lookups(connection, by_source)
                queue_misses(connection, misses)
        except StoreError as error:
            if not self._has_warned:
                log.warning("lookups and misses are not recorded: %s", error)
            self._has_warned = True


def _bucket_of(tally: Tally) -> Bucket:
    steps = [round(_BUCKETS_PER_DOUBLING * math.log2(1 + size)) for size in tally.op.sizes()]
    return tally.key.family_hash, tuple(steps)
