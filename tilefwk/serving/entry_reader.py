"""What has been read from the store at one revision: entries, their blobs, and families."""

import logging
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import TypeAlias

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.entry import Entry
from tilefwk.cache.function_cache import FunctionCache
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.index import Index
from tilefwk.serving.neighbors import Family
from tilefwk.serving.plans.kernel import KernelPlan, stored_plan
from tilefwk.serving.plans.keys import measured_key
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries

Rows: TypeAlias = dict[str, Entry | DamagedEntryError | None]  # by hash; None where there is none

log = logging.getLogger(__name__)


class EntryReader:
    """Reads each row at most once. Make a new one to see later changes."""

    def __init__(
        self, database: Database, *, measured: bool = True, index: Index | None = None
    ) -> None:
        """Without `measured`, `exact` passes over measured entries. An open cache has an index."""
        self.measured = measured
        self._index = index or Index(database)
        self.wrong = self._index.wrong
        self.asked: set[str] = set()
        self.asked_families: set[str] = set()
        self._database = database
        self._entries: Rows = {}
        self._plans: dict[str, KernelPlan] = {}

    @property
    def damaged(self) -> set[str]:
        return self._index.damaged

    @cached_property
    def functions(self) -> FunctionCache:
        return FunctionCache(load=self._load_blobs)

    def asked_rows(self) -> Rows:
        return {each: self._entries[each] for each in self.asked & self._entries.keys()}

    def reuse(self, rows: Rows) -> None:
        """Another reader's `asked_rows`, if none has changed since."""
        self._entries |= rows

    def fetch(self, hashes: Iterable[str]) -> None:
        """Read many rows in few queries."""
        new = [each for each in dict.fromkeys(hashes) if each not in self._entries]
        if new:
            self._entries |= dict.fromkeys(new) | read_entries(self._database, new)

    def entry(self, op: Op, key: FunctionKey) -> Entry | None:
        function_hash = key.hash
        if not self._may_exist([function_hash], key.family_hash):
            return None
        self.fetch([function_hash])
        found = self._entries[function_hash]
        if isinstance(found, DamagedEntryError):
            self.note_damage(op, function_hash, found)
            return None
        return found if found and found.key.canonical == key.canonical else None

    def stored(self, op: Op, target: Target, key: FunctionKey) -> KernelPlan | None:
        """The plan under exactly this key. A damaged or wrong one is a miss, for it alone."""
        if (entry := self.entry(op, key)) is None:
            return None
        plan = self._plans.get(key.hash)
        if plan and plan.op is op and plan.template.config is target.config:
            return plan
        try:
            if function := self.functions.get_function(key.hash):
                plan = stored_plan(op, target, entry, function)
                if self.wrong and entry.recommends and self.wrong.of_plan(plan, target):
                    return None
                self._plans[key.hash] = plan
                return plan
        except DamagedEntryError as damage:
            self.note_damage(op, key.hash, damage)
        return None

    def exact(self, op: Op, target: Target, key: FunctionKey) -> KernelPlan | None:
        """The measured plan, else the simulated one."""
        hashes = {key.hash: key}
        if self.measured:
            measured = measured_key(key, target)
            hashes = {measured.hash: measured, **hashes}
        if not (wanted := self._may_exist(hashes, key.family_hash)):
            return None
        self.fetch(wanted)
        return next(filter(None, (self.stored(op, target, hashes[each]) for each in wanted)), None)

    def family(self, op: Op, key: FunctionKey) -> Family:
        self.asked_families.add(key.family_hash)
        return self._index.family(key.family_hash, op)

    def note_damage(self, op: Op, function_hash: str, damage: DamagedEntryError) -> None:
        if function_hash not in self.damaged:
            self.damaged.add(function_hash)
            message = "entry %s of %s is damaged and counts as a miss: %s; tuning it again heals it"
            log.warning(message, function_hash, op.label, damage)

    def _may_exist(self, hashes: Collection[str], family_hash: str) -> list[str]:
        self.asked.update(hashes)
        if self._index.is_offline:
            return [each for each in hashes if each in self._entries]
        return self._index.may_exist(hashes, family_hash)

    def _load_blobs(self, function_hash: str) -> CacheValue | None:
        self.fetch([function_hash])
        found = self._entries[function_hash]
        return found.value if isinstance(found, Entry) else None
