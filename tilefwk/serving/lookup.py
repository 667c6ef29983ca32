"""Lookup: a measured entry, else the exact simulated one, else a neighbour's, else the default."""

import atexit
import logging
import os
import threading
import time
from typing import Self

from tilefwk.errors import StoreError
from tilefwk.hardware import Chip, find_chip
from tilefwk.ops.record import Op
from tilefwk.ops.target import Target
from tilefwk.serving.graph_plan import Plan
from tilefwk.serving.plan import MISSES
from tilefwk.serving.planner import serve, unserved
from tilefwk.serving.shelf import Shelf
from tilefwk.serving.targets import Setup
from tilefwk.serving.usage import Tally, UsageWriter
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_revision

_MAX_REMEMBERED = 20_000  # op objects; past it the cache starts afresh
_BACKGROUND_SECONDS = 1.0
_MISS_RECHECK_SECONDS = 0.05  # a miss looks this often whether the store has changed
_RETRY_SECONDS = 5.0

log = logging.getLogger(__name__)


class TilingCache:
    """Serves tilings and never tunes. Threads may share one; it sees new entries within a second.

    If the store fails after it was opened, lookups warn and serve defaults until it is back.
    """

    def __init__(self, database: Database, setup: Setup) -> None:
        self._database, self._setup = database, setup
        self._usage = UsageWriter(database)
        self._targets: dict[str | Chip, Target] = {}
        self._revision = read_revision(database)
        self._checked_at = time.monotonic()
        self._failed_at = -_RETRY_SECONDS
        self._closed = threading.Event()
        self._background_process = 0
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def lookup(self, op: Op, soc: str | Chip) -> Plan:
        # Keyed by identity, since hashing an op's fields would cost more than all the rest.
        hit = self._hits.get(id(op))
        tally = hit[2] if hit and (hit[1] is soc or hit[1] == soc) else self._find(op, soc)
        tally.count += 1
        if tally.count == 1:
            self._note(tally)
        return tally.plan

    def close(self) -> None:
        """Write the counters and misses that are waiting. It is also done at exit."""
        self._closed.set()
        atexit.unregister(self.close)
        self._usage.flush()
        self._database.close()

    def _find(self, op: Op, soc: str | Chip) -> Tally:
        if len(self._hits) + len(self._tallies) > _MAX_REMEMBERED:
            self._forget()
        if soc not in self._targets:
            self._targets[soc] = self._setup.target(find_chip(soc) if isinstance(soc, str) else soc)
        target = self._targets[soc]
        if time.monotonic() - self._failed_at < _RETRY_SECONDS:
            return Tally(op, target, unserved(op, target))
        try:
            if time.monotonic() - self._checked_at > _MISS_RECHECK_SECONDS:
                self._refresh()
            hits, tallies = self._hits, self._tallies  # another thread may start them afresh
            equal_ops = (id(op) if op.tiling else op, soc)  # a pin is a dict, and has no hash
            tally = tallies.get(equal_ops) or Tally(op, target, serve(op, target, self._shelf))
        except StoreError as error:
            log.warning("serving default tilings: %s", error)
            self._failed_at = time.monotonic()
            return Tally(op, target, unserved(op, target))
        tallies[equal_ops] = tally
        if tally.plan.source not in MISSES:
            hits[id(op)] = (op, soc, tally)  # holding the op keeps its id from being reused
        return tally

    def _forget(self) -> None:
        self._shelf = Shelf(self._database)
        self._tallies: dict[tuple[Op | int, str | Chip], Tally] = {}
        self._hits: dict[int, tuple[Op, str | Chip, Tally]] = {}

    def _refresh(self) -> None:
        self._checked_at = time.monotonic()
        if (revision := read_revision(self._database)) != self._revision:
            self._revision = revision
            self._forget()

    def _note(self, tally: Tally) -> None:
        self._usage.note(tally)
        if self._background_process != os.getpid():  # a forked child has no threads
            self._background_process = os.getpid()
            threading.Thread(target=self._in_background, name="tilefwk", daemon=True).start()
            atexit.register(self.close)

    def _in_background(self) -> None:
        while not self._closed.wait(_BACKGROUND_SECONDS):
            self._usage.flush()
            try:
                self._refresh()
            except StoreError as error:
                log.debug("cannot look for new entries: %s", error)
