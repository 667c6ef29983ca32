"""Lookup: a measured entry, else the exact simulated one, else a neighbour's, else the default."""

import atexit
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import TypeAlias
from weakref import WeakSet

from typing_extensions import Self

from tilefwk.base.errors import InputError, StoreError
from tilefwk.hardware import Chip, find_chip
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.plans.composite import Plan, unserved
from tilefwk.plans.kernel import MISSES
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.targets import Setup
from tilefwk.serving.usage import Tally, UsageWriter
from tilefwk.split import without_stalls
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_revision

_MOST_PLANNED = 20_000  # after so many ops the cache starts afresh, which bounds its memory
_MOST_MISSES = 256  # enough for the layers of one step; most batches never come again
_BACKGROUND_SECONDS = 1.0
_MISS_RECHECK_SECONDS = 0.05  # a miss looks this often whether the store has changed
_RETRY_SECONDS = 5.0

Served: TypeAlias = tuple[Plan, Tally]

log = logging.getLogger(__name__)


class TilingCache:
    """Serves tilings and never tunes. Threads may share one; it sees new entries within a second.

    If the store fails after it was opened, lookups warn and serve defaults until it is back.
    """

    def __init__(self, database: Database, setup: Setup) -> None:
        self._database, self._setup = database, setup
        self._targets: dict[str | Chip, Target] = {}
        self._revision = read_revision(database)
        self._checked_at = time.monotonic()
        self._failed_at = -_RETRY_SECONDS
        self._closed = threading.Event()
        self._begin_in_this_process()
        _caches.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def lookup(self, op: Op, soc: str | Chip) -> Plan:
        # Two keys, since an op's own hash and equality would cost more than all the rest.
        same = self._same_ops.get(id(op))
        if same and (same[0] is soc or same[0] == soc):
            plan, tally = same[1]
        elif not isinstance(op, Op) or not isinstance(soc, str | Chip):
            fix = "give an op from tilefwk.make_op or a workload's `ops`, and a name such as 910B2"
            raise InputError("lookup takes an op and a chip", fix)
        else:
            fields: Hashable = (soc, type(op), *op.__dict__.values())
            try:
                hit = self._hits.get(fields)
            except TypeError:  # a field is a dict: a pin, or a graph's inputs
                hit = self._hits.get(fields := (soc, repr(op)))
            plan, tally = hit or self._find(op, soc, fields)
        tally.count += 1
        if tally.count == 1:
            self._note(tally)
        return plan

    def close(self) -> None:
        """Write the counters and misses that are waiting. It is also done at exit."""
        self._closed.set()
        atexit.unregister(self.close)
        self._usage.flush()
        self._database.close()

    def _find(self, op: Op, soc: str | Chip, fields: Hashable) -> Served:
        if self._planned > _MOST_PLANNED:
            self._forget()
        if soc not in self._targets:
            self._targets[soc] = self._setup.target(find_chip(soc) if isinstance(soc, str) else soc)
        target = self._targets[soc]
        if time.monotonic() - self._failed_at < _RETRY_SECONDS:
            return _served(op, target, unserved(op, target))
        try:
            if time.monotonic() - self._checked_at > _MISS_RECHECK_SECONDS:
                self._refresh()
            # Another thread may start these afresh, and must then not be handed an older plan.
            same_ops, hits, misses = self._same_ops, self._hits, self._misses
            if known := misses.get(fields):
                return known
            self._planned += 1
            with without_stalls():
                plan = serve(op, target, self._entries)
        except StoreError as error:
            log.warning("serving default tilings: %s", error)
            self._failed_at = time.monotonic()
            return _served(op, target, unserved(op, target))
        served = _served(op, target, plan)
        if plan.source in MISSES:
            misses[fields] = served
            if len(misses) > _MOST_MISSES:
                misses.popitem(last=False)
        else:
            hits[fields] = served
            same_ops[id(op)] = soc, served  # the tally holds the op, so its id is not reused
        return served

    def _begin_in_this_process(self) -> None:
        """A forked child has no background thread, and must not write its parent's counts."""
        self._usage = UsageWriter(self._database)
        self._has_background = False
        self._forget()

    def _forget(self) -> None:
        self._entries, self._planned = EntryReader(self._database), 0
        self._misses: OrderedDict[Hashable, Served] = OrderedDict()
        self._hits: dict[Hashable, Served] = {}
        self._same_ops: dict[int, tuple[str | Chip, Served]] = {}

    def _refresh(self) -> None:
        self._checked_at = time.monotonic()
        if (revision := read_revision(self._database)) != self._revision:
            self._revision = revision
            self._forget()

    def _note(self, tally: Tally) -> None:
        self._usage.note(tally)
        if not self._has_background:
            self._has_background = True
            threading.Thread(target=self._in_background, name="tilefwk", daemon=True).start()
            atexit.register(self.close)

    def _in_background(self) -> None:
        while not self._closed.wait(_BACKGROUND_SECONDS):
            self._usage.flush()
            try:
                self._refresh()
            except StoreError as error:
                log.debug("cannot look for new entries: %s", error)


def _served(op: Op, target: Target, plan: Plan) -> Served:
    return plan, Tally(op, target, plan)


def _begin_in_child() -> None:
    for cache in _caches:
        cache._begin_in_this_process()


_caches: WeakSet[TilingCache] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_in_child)
