"""An open cache's picture of the store, kept up to date by dropping only what has changed."""

import threading
import time

from tilefwk.base.errors import StoreError
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.held import MOST_HITS, HeldPlans
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.storage.changes import WRONG_TILINGS, read_changes, read_revision
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_hashes

_MOST_ROWS = 2 * MOST_HITS  # a hit asks for a measured entry and a simulated one
_LONGEST_FILTERING_SECONDS = 0.5  # in one turn, so that a huge store holds up no other work


class StoreView:
    """Its methods raise StoreError, and leave it as it was."""

    def __init__(self, database: Database, first_read: Database) -> None:
        self.plans, self.entries = HeldPlans(), EntryReader(first_read, most_rows=_MOST_ROWS)
        self._database = database
        self._stamp = database.stamp()
        self._revision = read_revision(database) if first_read is database else -1
        self._refreshing = threading.Lock()

    def is_behind(self) -> bool | None:
        """Say, with no query, whether the store has changed. None for a server, which needs one."""
        return None if self._stamp is None else self._stamp != self._database.stamp()

    def refresh(self, *, wait: bool, in_lookup: bool = False) -> None:
        """Drop what has changed. Without `wait`, leave that to a thread that is already at it."""
        if self._refreshing.acquire(blocking=wait):
            try:
                self._refresh(in_lookup)
            finally:
                self._refreshing.release()

    def catch_up(self) -> None:
        """Do the slow part, in the background, and try a store that had failed."""
        self._database.check_format()
        self.refresh(wait=False)
        if self.entries.is_offline:
            read_hashes(self._database, "", 1)
            self.entries.is_offline = False
            self.plans.drop(lambda served: served.is_miss)
        if (newer := self.entries.read_outdated_families()).family_hashes:
            self.plans.drop_changed(newer)
        deadline = time.monotonic() + _LONGEST_FILTERING_SECONDS
        while self.entries.extend_filter() and time.monotonic() < deadline:
            pass

    def begin_in_child(self) -> None:
        self._refreshing, self.entries.lock = threading.Lock(), threading.Lock()
        self.plans.begin_in_child()

    def _refresh(self, in_lookup: bool) -> None:
        database = self._database
        stamp, revision = database.stamp(), read_revision(database)
        if revision != self._revision:
            database.check_format()
            if self._revision > 0 and not database.exists():
                raise StoreError(f"the store {database.name} is gone; restore it, or tune again")
            if changed := read_changes(database, self._revision, revision):
                if WRONG_TILINGS in changed.hashes:
                    if in_lookup:  # every held plan must be checked, which is the background's job
                        return
                    self._drop_wrong_plans()
                self.entries.forget(changed)
                self.plans.drop_changed(changed)
            else:
                self.entries = EntryReader(database, most_rows=_MOST_ROWS)
                self.plans.drop(lambda served: True)
        self._stamp, self._revision = stamp, revision

    def _drop_wrong_plans(self) -> None:
        """Drop the plans that are now wrong; or all, since a cleared tiling may replace any."""
        before, wrong = self.entries.wrong, DeviceFindings(self._database)
        self.entries.wrong = wrong
        sound = {
            served
            for served in (self.plans.all_hits() if wrong.includes(before) else ())
            if isinstance(served.plan, KernelPlan)
            and not served.plan.lost_route
            and not wrong.of_plan(served.plan, served.tally.target)
            and wrong.judged(served.plan, served.tally.target) is served.plan
        }
        self.plans.drop(lambda served: served not in sound)
