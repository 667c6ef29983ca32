"""Counting lookups and queueing misses, off the caller's path. What cannot be written is kept."""

import heapq
import logging
import math
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from cachetools import FIFOCache

from tilefwk.base.errors import InputError, StoreError
from tilefwk.cache.key import MEASURED, SIMULATED, canonical_json, digest
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.composite import Plan, unserved
from tilefwk.serving.plans.gains import is_tie
from tilefwk.serving.plans.kernel import MISSES, KernelPlan
from tilefwk.serving.toolchains import ToolchainCheck
from tilefwk.storage.changes import read_revision
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.inventory import count_lookups
from tilefwk.storage.usage import MAX_QUEUED_BUCKETS, Miss, add_counters, add_lookups, queue_misses

MAX_WAITING = 20_000  # distinct lookups between two turns; further ones are counted, not queued
MAX_COUNTERS = 1000
_LONGEST_NAME = 100
_TIMINGS = (SIMULATED, MEASURED)
_BUCKETS_PER_DOUBLING = 2
_WORK_SECONDS = 0.001  # between pauses; the interpreter by itself would let a lookup wait 5 ms
_BACKLOG = 4000  # tallies at which there are no more pauses
_TURN_WAIT_SECONDS = 0.5  # for another writer; what is not written waits for the next turn
_REST_PER_WRITE, _LONGEST_REST_SECONDS = 20, 30.0
_SILENT_SECONDS = 5.0  # without any write, before a warning; a busy machine stalls one for seconds
_ONE_OUTAGE_SECONDS = 300.0  # failures less far apart than this get one warning

Bucket: TypeAlias = tuple[str, tuple[int, ...]]  # a family, and a step for each of its sizes

log = logging.getLogger(__name__)


class Tally:
    """How often a plan was served since it was last gathered.

    It does not hold the plan: thousands of waiting ones would keep the garbage collector busy.
    """

    __slots__ = ("count", "key", "op", "saved_us", "source", "target", "unmeasured")

    def __init__(self, op: Op, target: Target, plan: Plan, count: int = 0) -> None:
        self.op, self.target, self.count = op, target, count
        self.key, self.source, self.saved_us = plan.key, plan.source, _savings_us(plan)
        self.unmeasured = self.source in MISSES or (
            self.source == "cache" and plan.timing != MEASURED
        )


def _savings_us(plan: Plan) -> tuple[float, float]:
    """Give what a launch saves, simulated and measured. A tie or a lost route saves nothing."""
    if not isinstance(plan, KernelPlan):
        parts_us = list(map(_savings_us, plan.children))
        return sum(each[0] for each in parts_us), sum(each[1] for each in parts_us)
    if not plan.saved_us or plan.apply == "none":
        return 0.0, 0.0
    if (entry := plan.entry) and is_tie(entry.default_us, entry.time_us, entry.gain_range):
        return 0.0, 0.0
    return (0.0, plan.saved_us) if entry and plan.timing == MEASURED else (plan.saved_us, 0.0)


@dataclass(slots=True)
class _Missed:
    """A bucket of misses. The first op stands for the others."""

    miss: Miss
    default_us: float
    count: int = 0
    cost_us: float = 0.0


class UsageWriter:
    """Any thread may `note` and `count`; one at a time gathers and writes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[Tally] = deque()
        self._counters: dict[str, float] = {}
        self._counts: Counter[str] = Counter()
        self._saved_us: dict[tuple[str, str], float] = defaultdict(float)  # by source and timing
        self._missed: dict[Bucket, _Missed] = {}
        self._default_us: FIFOCache[Bucket, float] = FIFOCache(MAX_QUEUED_BUCKETS)
        self._toolchains = ToolchainCheck(database)
        self._due_at = self._failed_at = -math.inf
        self._stuck: tuple[object, float] | None = None  # what others had written, and when

    def note(self, tally: Tally) -> None:
        """Call when a tally's count leaves zero."""
        if len(self._waiting) < MAX_WAITING:
            self._waiting.append(tally)
        else:
            self._add_up(tally)

    def count(self, name: str, amount: float) -> None:
        if not math.isfinite(amount := float(amount)):
            raise InputError(f"{amount} cannot be counted", "give a finite number", name)
        if name not in self._counters:
            is_plain = isinstance(name, str) and name.isascii() and name.isidentifier()
            if not is_plain or len(name) > _LONGEST_NAME or len(self._counters) >= MAX_COUNTERS:
                fix = f"use at most {MAX_COUNTERS:,} short names of letters, digits and _"
                raise InputError(f"{str(name)[:60]!r} cannot name a counter", fix)
            self._counters.setdefault(name, 0.0)
        self._counters[name] += amount

    def gather(self) -> None:
        """Sum up the waiting tallies, in memory."""
        pause_at = time.monotonic() + _WORK_SECONDS
        for _ in range(len(self._waiting)):
            if time.monotonic() > pause_at and len(self._waiting) < _BACKLOG:
                time.sleep(_WORK_SECONDS / 10)
                pause_at = time.monotonic() + _WORK_SECONDS
            tally = self._waiting.popleft()
            count = self._add_up(tally)
            if tally.unmeasured:
                tally.unmeasured = False
                self._toolchains.add(tally.key, tally.target)
            if tally.source in MISSES and not self._database.read_only:
                missed = self._missed_like(tally)
                missed.count += count
                missed.cost_us += count * tally.op.count * missed.default_us
        if len(self._missed) > MAX_QUEUED_BUCKETS:
            pairs = self._missed.items()
            self._missed = dict(heapq.nlargest(MAX_QUEUED_BUCKETS, pairs, lambda p: p[1].cost_us))

    def flush(self, wait_seconds: float = SHORT_WAIT_SECONDS) -> None:
        """The last write."""
        try:
            self._write(wait_seconds)
        except StoreError as error:
            self.warn_once("lookups and misses are not recorded", error)

    def flush_if_due(self) -> None:
        """Waiting behind other writers is worth no warning for as long as they get through."""
        if (now := time.monotonic()) < self._due_at:
            return
        try:
            self._write(_TURN_WAIT_SECONDS)
            self._stuck = None
        except StoreError as error:
            progress = None
            with suppress(StoreError):
                progress = read_revision(self._database), count_lookups(self._database)
            if self._stuck is None or self._stuck[0] != progress:
                self._stuck = progress, time.monotonic()
            elif now - self._stuck[1] > _SILENT_SECONDS:
                self.warn_once("lookups and misses are not recorded yet", error)

    def warn_once(self, consequence: str, error: StoreError) -> None:
        last_failure, self._failed_at = self._failed_at, time.monotonic()
        if self._failed_at - last_failure > _ONE_OUTAGE_SECONDS:
            log.warning("%s: %s", consequence, error)

    def _add_up(self, tally: Tally) -> int:
        count, tally.count = tally.count, 0
        self._counts[tally.source] += count
        for timing, saved_us in zip(_TIMINGS, tally.saved_us, strict=True):
            self._saved_us[tally.source, timing] += count * tally.op.count * saved_us
        return count

    def _missed_like(self, tally: Tally) -> _Missed:
        op, key = tally.op, tally.key
        steps = [round(_BUCKETS_PER_DOUBLING * math.log2(1 + size)) for size in op.sizes()]
        if (bucket := (key.family_hash, tuple(steps))) not in self._missed:
            name, soc = digest(key.family_hash + canonical_json(steps)), tally.target.chip.name
            request = {"op": op.queued_fields(), "target": tally.target.to_json()}
            miss = Miss(name, key.hash, op.label, op.kind, soc, 0, 0.0, request)
            self._missed[bucket] = _Missed(miss, self._time_us(bucket, tally))
        return self._missed[bucket]

    def _time_us(self, bucket: Bucket, tally: Tally) -> float:
        """A simulation takes the interpreter from the lookups, so a bucket gets only one."""
        if bucket not in self._default_us:
            plan = unserved(tally.op, tally.target)
            time_us = plan.default_us if plan.is_timed else tally.op.measured_us
            self._default_us[bucket] = time_us or 0.0
        return self._default_us[bucket]

    def _write(self, wait_seconds: float) -> None:
        """Takes off only what it wrote, since other threads go on adding."""
        self.gather()
        self._toolchains.check()
        counts, saved_us = self._counts.copy(), dict(self._saved_us)
        by_source = {
            each: (
                counts[each],
                saved_us.get((each, SIMULATED), 0.0),
                saved_us.get((each, MEASURED), 0.0),
            )
            for each in +counts
        }
        counters = {name: amount for name, amount in self._counters.copy().items() if amount}
        if self._database.read_only or not (by_source or counters):
            return
        misses = [replace(m.miss, count=m.count, cost_us=m.cost_us) for m in self._missed.values()]
        with self._database.writing(wait_seconds) as connection:
            locked_at = time.monotonic()
            add_lookups(connection, by_source)
            add_counters(connection, counters)
            queue_misses(connection, misses)
        # In a busy process a write is slow, and must then be rare, to leave the lock to others.
        rest_seconds = min(_REST_PER_WRITE * (time.monotonic() - locked_at), _LONGEST_REST_SECONDS)
        self._due_at = locked_at + rest_seconds
        self._missed.clear()
        for source, (count, *parts_us) in by_source.items():
            self._counts[source] -= count
            for timing, part_us in zip(_TIMINGS, parts_us, strict=True):
                self._saved_us[source, timing] -= part_us
        for name, amount in counters.items():
            self._counters[name] -= amount
