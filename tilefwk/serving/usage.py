"""Counting lookups and queueing misses, off the caller's path and at best effort."""

import logging
import math
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace

from tilefwk.cache.key import canonical_json, digest
from tilefwk.errors import StoreError
from tilefwk.ops.record import Op
from tilefwk.ops.target import Target
from tilefwk.serving.graph_plan import Plan
from tilefwk.serving.plan import MISSES
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.usage import Miss, add_lookups, queue_misses

MAX_WAITING = 10_000  # distinct lookups between two writes; further ones are counted, not queued
_BUCKETS_PER_DOUBLING = 2

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class Tally:
    """A served plan, and how often it was served since the last write."""

    op: Op
    target: Target
    plan: Plan
    count: int = 0


class UsageWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[Tally] = deque()
        self._overflow: Counter[str] = Counter()
        self._writing = threading.Lock()
        self._has_warned = False

    def note(self, tally: Tally) -> None:
        """Call when a tally's count leaves zero."""
        if self._database.read_only:
            return
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(tally)
        else:
            self._overflow[tally.plan.source] += 1
            tally.count = 0

    def flush(self) -> None:
        with self._writing:
            counts, self._overflow = self._overflow, Counter()
            saved_us: dict[str, float] = defaultdict(float)
            misses: dict[str, Miss] = {}
            for _ in range(len(self._waiting)):
                tally = self._waiting.popleft()
                count, tally.count = tally.count, 0
                counts[tally.plan.source] += count
                saved_us[tally.plan.source] += count * tally.op.count * tally.plan.saved_us
                if tally.plan.source in MISSES:
                    _add_miss(misses, tally, count)
            if counts:
                by_source = {source: (count, saved_us[source]) for source, count in counts.items()}
                self._write(by_source, list(misses.values()))

    def _write(self, by_source: dict[str, tuple[int, float]], misses: list[Miss]) -> None:
        try:
            with self._database.writing(SHORT_WAIT_SECONDS) as connection:
                add_lookups(connection, by_source)
                queue_misses(connection, misses)
        except StoreError as error:
            if not self._has_warned:
                log.warning("lookups and misses are not recorded: %s", error)
            self._has_warned = True


def _add_miss(misses: dict[str, Miss], tally: Tally, count: int) -> None:
    """The first op of a bucket stands for the others, so only its default tiling is timed."""
    op, plan = tally.op, tally.plan
    steps = [round(_BUCKETS_PER_DOUBLING * math.log2(1 + size)) for size in op.sizes()]
    bucket = digest(plan.key.family_hash + canonical_json(steps))
    if earlier := misses.get(bucket):
        total = earlier.count + count
        misses[bucket] = replace(
            earlier, count=total, cost_us=earlier.cost_us * total / max(earlier.count, 1)
        )
        return
    request = {"op": op.identity() | {"name": op.name}, "target": tally.target.to_json()}
    cost_us = count * op.count * (plan.default_us if plan.is_timed else op.measured_us or 0.0)
    misses[bucket] = Miss(
        bucket, plan.hash, op.label, op.kind, tally.target.chip.name, count, cost_us, request
    )
