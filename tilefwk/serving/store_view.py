"""An open cache's picture of the store, kept up to date by dropping only what has changed."""

import threading
import time

from tilefwk.base.errors import StoreError
from tilefwk.serving.held import HeldPlans
from tilefwk.serving.index import Index
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.wrong_tilings import WrongTilings
from tilefwk.storage.changes import WRONG_TILINGS, read_changes, read_revision
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_hashes

_LONGEST_FILTERING_SECONDS = 0.5  # in one turn, so that a huge store holds up no other work


class StoreView:
    """Its methods raise StoreError, and leave it as it was."""

    def __init__(self, database: Database, first_read: Database) -> None:
        self.plans, self.index = HeldPlans(), Index(first_read)
        self._database = database
        self._stamp = database.stamp()
        self._revision = read_revision(database) if first_read is database else -1
        self.index.extend_filter()
        self._refreshing = threading.Lock()

    def is_behind(self) -> bool | None:
        """Without a query. None for a server, which cannot tell so."""
        return None if self._stamp is None else self._stamp != self._database.stamp()

    def refresh(self, *, wait: bool, in_lookup: bool = False) -> None:
        """Without `wait`, it leaves the work to a thread that is already at it."""
        if self._refreshing.acquire(blocking=wait):
            try:
                self._refresh(in_lookup)
            finally:
                self._refreshing.release()

    def catch_up(self) -> None:
        """The slow part, for the background. It also tries a store that had failed."""
        self._database.check_format()
        self.refresh(wait=False)
        if self.index.is_offline:
            read_hashes(self._database, "", 1)
            self.index.is_offline = False
            self.plans.drop(lambda served: served.is_miss)
        if (newer := self.index.read_outdated()).family_hashes:
            self.plans.drop_changed(newer)
        deadline = time.monotonic() + _LONGEST_FILTERING_SECONDS
        while self.index.extend_filter() and time.monotonic() < deadline:
            pass

    def begin_in_child(self) -> None:
        self._refreshing, self.index.lock = threading.Lock(), threading.Lock()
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
                self.index.note(changed)
                self.plans.drop_changed(changed)
            else:
                self.index = Index(database)
                self.plans.drop(lambda served: True)
        self._stamp, self._revision = stamp, revision

    def _drop_wrong_plans(self) -> None:
        """A tiling that is cleared may take the place of any plan."""
        before, wrong = self.index.wrong, WrongTilings(self._database)
        self.index.wrong = wrong
        sound = {
            served
            for served in (self.plans.all_hits() if wrong.includes(before) else ())
            if isinstance(served.plan, KernelPlan)
            and not served.plan.lost_route
            and not wrong.of_plan(served.plan, served.tally.target)
            and wrong.judged(served.plan, served.tally.target) is served.plan
        }
        self.plans.drop(lambda served: served not in sound)
