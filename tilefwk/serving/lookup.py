"""Lookup: a measured entry, else the exact simulated one, else a neighbour's, else the default."""

import logging
import math
import os
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from multiprocessing.util import Finalize
from time import monotonic
from typing import Any
from weakref import WeakValueDictionary

from typing_extensions import Self

from tilefwk.base.errors import InputError, ServerDownError, StoreError
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.kinds.record import Op
from tilefwk.serving.held import Served
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.keys import KeyWriter, measurements_hash
from tilefwk.serving.store_view import StoreView
from tilefwk.serving.targets import Setup
from tilefwk.serving.usage import UsageWriter
from tilefwk.split import without_stalls
from tilefwk.storage.database import Database
from tilefwk.storage.forking import delaying_forks
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.storage.timeouts import DatabaseWithTimeouts, EmptyDatabase

_BACKGROUND_SECONDS = 1.0
_MISS_RECHECK_SECONDS = 0.05  # a miss looks this often whether the store has changed
_RETRY_SECONDS = 2.0  # after a read has failed
_LAST_WAIT_SECONDS = 10.0  # for another writer, when closing

log = logging.getLogger(__name__)


class TilingCache:
    """Serves tilings and never tunes. It sees new entries within a second.

    Threads may share one, and child processes may inherit it or be sent it. While the store is
    down it warns once, and serves what it holds, else defaults. It never upgrades a store.
    """

    _background: "tuple[threading.Thread, threading.Event, Finalize[Any]] | None"
    _starting: "threading.RLock"

    def __init__(self, url: str, read_only: bool, setup: Setup, token: bytes = b"") -> None:
        self._opened_with = url, read_only, setup, token or os.urandom(16)
        self._database = DatabaseWithTimeouts(url, read_only=read_only)
        self._database.background_thread = threading.current_thread()
        try:
            self._view, outage = StoreView(self._database, self._database), None
        except ServerDownError as error:
            self._view, outage = StoreView(self._database, EmptyDatabase(url)), error
        self._database.background_thread = None
        self._plans = self._view.plans
        self._keys_for = lru_cache(maxsize=64)(
            lambda soc: KeyWriter(setup.target(find_chip(soc) if isinstance(soc, str) else soc))
        )
        self._recheck_at = self._retry_at = -math.inf
        self._begin_in_this_process()
        _caches[self._opened_with[-1]] = self
        if outage:
            self._go_offline(outage)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _cache_in_this_process, self._opened_with

    def lookup(self, op: Op, soc: str | Chip) -> Plan:
        # By id first, since an op's own hash and equality would cost more than all the rest.
        served = self._plans.by_id.get(id(op))
        if (
            served is None
            or (served.soc is not soc and served.soc != soc)
            or (served.is_miss and monotonic() > self._recheck_at)
        ):
            served = self._find(op, soc, served)
        tally = served.tally
        tally.count += 1
        if tally.count == 1:
            self._usage.note(tally)
        return served.plan

    def stored(self, op: Op, soc: str | Chip) -> KernelPlan | None:
        """Return this op's own entry as of now. It counts no lookup, and queues no miss."""
        self._start()
        self.refresh()
        keys = self._keys_for(soc)
        try:
            return self._view.entries.exact(op, keys.target, keys.key(op))
        except StoreError as error:
            self._go_offline(error)
            return None

    def wrong_runs(self, op: Op, soc: str | Chip) -> list[Measurement]:
        """Return the runs of this op that gave a wrong result under this toolchain."""
        stored_under = measurements_hash(op, self._keys_for(soc).target)
        try:
            if not self._view.entries.is_offline:
                return [
                    run for run in read_measurements(self._database, stored_under) if run.is_wrong
                ]
        except StoreError as error:
            self._go_offline(error)
        return []

    def count(self, name: str, amount: float = 1) -> None:
        """Add to one of the store's named counters. The background writes it."""
        self._usage.count(name, amount)
        if self._background is None:
            self._start()

    def add_chore(self, chore: Callable[[Database, bool], None]) -> None:
        """Have the background call this every second, with the store and whether it is closing."""
        self._chores.append(chore)
        self._start()

    def refresh(self) -> None:
        """See what was stored up to now, without waiting for the background."""
        self._refresh(wait=True)

    def close(self) -> None:
        """Write the counters and misses that are waiting. It is also done at exit."""
        with self._starting:
            background, self._background = self._background, None
            self._plans.by_id.clear()  # so that a later lookup starts the background again
            if background:
                thread, stop, at_exit = background
                stop.set()
                at_exit.cancel()
                thread.join(2 * _LAST_WAIT_SECONDS)
            self._database.close()

    def _find(self, op: Op, soc: str | Chip, same: Served | None) -> Served:
        if not isinstance(op, Op) or not isinstance(soc, (str, Chip)):
            fix = "give an op from tilefwk.make_op or a workload's `ops`, and a name such as 910B2"
            raise InputError("lookup takes an op and a chip", fix)
        if self._background is None:
            self._start()
        plans, is_plain = self._plans, True
        fields: Hashable = (soc, type(op), *op.__dict__.values())
        try:
            served = plans.hits.get(fields)
        except TypeError:  # a field is a dict: a pin, a graph's inputs or a custom op's space
            served, is_plain = plans.hits.get(fields := (soc, type(op), repr(op.__dict__))), False
        if served is None:
            if monotonic() > self._recheck_at:
                self._look_for_new_entries(plans.misses.get(fields))
            if (served := plans.misses.get(fields)) is None:
                return self._plan(op, soc, fields)
        if same is None and (served.op is op or not is_plain):
            plans.answer_by_id(fields, served, op)
        return served

    def _look_for_new_entries(self, known: Served | None) -> None:
        """A server is asked only for a miss that has lasted, so that new shapes cost no query."""
        self._recheck_at = monotonic() + _MISS_RECHECK_SECONDS
        is_behind = self._view.is_behind()
        if is_behind is None and known:
            is_behind = monotonic() - known.planned_at > _MISS_RECHECK_SECONDS
        if is_behind:
            self._refresh(wait=False)

    def _plan(self, op: Op, soc: str | Chip, fields: Hashable) -> Served:
        keys = self._keys_for(soc)
        target, key, drops = keys.target, keys.key(op), self._plans.drops
        try:
            plan = without_stalls(serve, op, target, self._view.entries, key)
        except StoreError as error:
            self._go_offline(error)
            return self._plan(op, soc, fields)  # from memory alone
        served = Served(op, soc, target, key, plan)
        self._plans.hold(fields, served, drops)
        return served

    def _refresh(self, *, wait: bool) -> None:
        try:
            if not self._view.entries.is_offline:
                self._view.refresh(wait=wait, in_lookup=not wait)
        except StoreError as error:
            self._go_offline(error)

    def _go_offline(self, error: StoreError) -> None:
        self._view.entries.is_offline = True
        self._retry_at = monotonic() + _RETRY_SECONDS
        self._usage.warn_once("serving default tilings", error)

    def _begin_in_this_process(self) -> None:
        """A forked child has no background thread, and must not write its parent's counts."""
        self._usage = UsageWriter(self._database)
        self._chores: list[Callable[[Database, bool], None]] = []
        self._background = None
        self._starting = threading.RLock()
        self._view.begin_in_child()

    def _start(self) -> None:
        with self._starting:
            if self._background is None:
                self._refresh(wait=True)
                stop = threading.Event()
                thread = threading.Thread(None, self._run, "tilefwk", [stop], daemon=True)
                self._database.background_thread = thread
                thread.start()
                # Unlike atexit's, these also run when a process of multiprocessing ends.
                self._background = thread, stop, Finalize(None, self.close, exitpriority=0)

    def _run(self, stop: threading.Event) -> None:
        is_last = False
        while not is_last:
            is_last = stop.wait(_BACKGROUND_SECONDS)
            # A fork in mid-turn could also leave the child a half-imported module.
            with delaying_forks():
                try:
                    without_stalls(self._take_turn, is_last)
                except Exception:
                    log.exception("the cache's background work failed, and is tried again")

    def _take_turn(self, is_last: bool) -> None:
        for chore in self._chores:
            chore(self._database, is_last)
        try:
            if is_last:
                self._view.refresh(wait=False)
            elif monotonic() > self._retry_at:
                self._view.catch_up()
        except StoreError as error:
            self._go_offline(error)
        else:
            if is_last:
                self._usage.flush(_LAST_WAIT_SECONDS)
            elif not self._view.entries.is_offline:
                self._usage.flush_if_due()
        self._usage.gather()


def _cache_in_this_process(url: str, read_only: bool, setup: Setup, token: bytes) -> TilingCache:
    """However often a cache is sent to a process, it is opened there once."""
    return _caches.get(token) or TilingCache(url, read_only, setup, token)


def _begin_in_child() -> None:
    for cache in _caches.values():
        cache._begin_in_this_process()


_caches: WeakValueDictionary[bytes, TilingCache] = WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_in_child)
