"""The one path on which entries are read from the store, checked, and held in memory."""

import logging
import math
import threading
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TypeAlias

from cachetools import FIFOCache

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import CacheValue, decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.function_cache import FunctionCache
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.neighbors import MOST_RELATIVES, Family
from tilefwk.serving.plans.kernel import KernelPlan, stored_plan
from tilefwk.serving.plans.keys import measured_key
from tilefwk.storage.changes import Changed
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_family, read_hashes

Row: TypeAlias = Entry | DamagedEntryError | None  # None where the store has none

MOST_FAMILIES = 2048
MOST_HELD_RELATIVES = 40_000  # of all families together
_LEAST_FAMILY_SIZE = math.ceil(MOST_HELD_RELATIVES / MOST_FAMILIES)  # one bound then keeps both
_FEW_RELATIVES = 200  # a lookup reads so many again itself; more are left to the background
_FILTER_BITS = 2**24  # 2 MB; among 100,000 entries, one miss in 80 costs a query
_PAGE_ROWS = 2000

log = logging.getLogger(__name__)


class EntryReader:
    """Reads each row once, and holds it until `forget` is told that it has changed.

    A command makes one for each pass over its ops. An open cache shares one among its threads.
    """

    def __init__(
        self,
        database: Database,
        *,
        measured: bool = True,
        lends: bool = True,
        most_rows: float = math.inf,
    ) -> None:
        """Make a reader of a store.

        Without `measured`, `exact` passes over measured entries. `lends` offers neighbours.
        """
        self.measured, self._lends = measured, lends
        self.is_offline = False  # then it answers from memory alone
        self.damaged: set[str] = set()  # the entries that were warned of
        self.wrong = DeviceFindings(database)  # its owner replaces them when they change
        self.functions = FunctionCache(self._blobs, keeps_loaded=False)
        self.lock = threading.Lock()  # for changing the maps below; reading them needs none
        self._database = database
        self._rows: FIFOCache[str, Row] = FIFOCache(most_rows)
        self._plans: FIFOCache[str, tuple[Entry, KernelPlan]] = FIFOCache(most_rows / 2)
        self._families: FIFOCache[str, Family] = FIFOCache(
            MOST_HELD_RELATIVES, lambda family: max(len(family), _LEAST_FAMILY_SIZE)
        )
        self._outdated_families: set[str] = set()
        self._asked_families: FIFOCache[str, None] = FIFOCache(MOST_FAMILIES)
        self._changes = 0  # a read that spans one may be outdated
        self._filter = bytearray()  # a bit for each stored hash, which spares a miss its query
        self._filtered_up_to: str | None = ""  # None once the filter has every stored hash

    def fetch(self, hashes: Iterable[str]) -> dict[str, Row]:
        """Return these rows, and read those that are not held in few queries."""
        rows: dict[str, Row] = {}
        new = []
        for each in dict.fromkeys(hashes):
            try:
                rows[each] = self._rows[each]
            except KeyError:
                new.append(each)
                rows[each] = None
        if new and not self.is_offline:
            changes = self._changes
            rows |= read_entries(self._database, new)
            with self.lock:
                if changes == self._changes:
                    self._rows.update({each: rows[each] for each in new})
        return rows

    def entry(self, op: Op, key: FunctionKey) -> Entry | None:
        rows = self.fetch(self._may_exist([key.hash], key.family_hash))
        return self._sound(op, key, rows.get(key.hash))

    def stored(self, op: Op, target: Target, key: FunctionKey) -> KernelPlan | None:
        """Return the plan under exactly this key. A damaged or wrong one counts as a miss."""
        return self._plan(op, target, self.entry(op, key))

    def exact(self, op: Op, target: Target, key: FunctionKey) -> KernelPlan | None:
        """Return the measured plan, else the simulated one."""
        keys = {key.hash: key}
        if self.measured:
            measured = measured_key(key, target)
            keys = {measured.hash: measured, **keys}
        if wanted := self._may_exist(keys, key.family_hash):
            for each, row in self.fetch(wanted).items():
                if plan := self._plan(op, target, self._sound(op, keys[each], row)):
                    return plan
        return None

    def family(self, op: Op, key: FunctionKey) -> Family:
        try:
            return self._families[key.family_hash]
        except KeyError:
            dimensions = len(op.sizes())
        if self.is_offline or not self._lends:
            return Family([], dimensions)
        return self._read_family(key.family_hash, dimensions)

    def note_damage(self, op: Op, function_hash: str, damage: DamagedEntryError) -> None:
        if function_hash not in self.damaged:
            self.damaged.add(function_hash)
            message = "entry %s of %s is damaged and counts as a miss: %s; tuning it again heals it"
            log.warning(message, function_hash, op.label, damage)

    # For an open cache, which keeps it up to date

    def forget(self, changed: Changed) -> None:
        self._add_to_filter(changed.hashes)
        with self.lock:
            self._changes += 1
            for each in changed.hashes:
                self._rows.pop(each, None)
            for family_hash in filter(self._families.__contains__, changed.family_hashes):
                if len(self._families[family_hash]) + len(changed.hashes) <= _FEW_RELATIVES:
                    del self._families[family_hash]
                else:
                    self._outdated_families.add(family_hash)

    def read_outdated_families(self) -> Changed:
        """Read the large families that have changed again, and return which they are."""
        outdated, self._outdated_families = frozenset(self._outdated_families), set()
        for family_hash in outdated:
            with suppress(KeyError):
                self._read_family(family_hash, self._families[family_hash].dimensions)
        return Changed(frozenset(), outdated)

    def extend_filter(self) -> bool:
        """Add one page of hashes to the filter, and return whether more are left."""
        if self._filtered_up_to is not None:
            self._filter = self._filter or bytearray(_FILTER_BITS // 8)
            page, last = read_hashes(self._database, self._filtered_up_to, _PAGE_ROWS)
            self._add_to_filter(page)
            self._filtered_up_to = last if len(page) >= _PAGE_ROWS else None
        return self._filtered_up_to is not None

    def _sound(self, op: Op, key: FunctionKey, row: Row) -> Entry | None:
        if isinstance(row, DamagedEntryError):
            self.note_damage(op, key.hash, row)
            return None
        return row if row and row.key.canonical == key.canonical else None

    def _plan(self, op: Op, target: Target, entry: Entry | None) -> KernelPlan | None:
        if entry is None:
            return None
        function_hash = entry.key.hash
        with self.lock:
            source, plan = self._plans.get(function_hash) or (None, None)
        plan = plan if source is entry else None
        try:
            if not (plan and plan.op is op and plan.template.config is target.config):
                # The same kernel of another layer differs only in its name.
                is_checked = bool(plan and plan.op.key_fields() == op.key_fields())
                function = decode_function(entry.value)
                plan = stored_plan(op, target, entry, function, is_checked=is_checked)
                with self.lock:
                    self._plans[function_hash] = entry, plan
            is_wrong = self.wrong and entry.recommends and self.wrong.of_plan(plan, target)
        except DamagedEntryError as damage:
            self.note_damage(op, function_hash, damage)
            return None
        return None if is_wrong else plan

    def _blobs(self, function_hash: str) -> CacheValue | None:
        row = self.fetch([function_hash])[function_hash]
        return row.value if isinstance(row, Entry) else None

    def _may_exist(self, hashes: Collection[str], family_hash: str) -> Collection[str]:
        """Filter the hashes, but not a family's first: the store may be ahead of the filter."""
        if self._filtered_up_to is None and family_hash in self._asked_families:
            bits = self._filter
            return [each for each in hashes if bits[(at := _bit(each)) >> 3] >> (at & 7) & 1]
        with self.lock:
            self._asked_families[family_hash] = None
        return hashes

    def _add_to_filter(self, hashes: Iterable[str]) -> None:
        if bits := self._filter:
            for at in map(_bit, hashes):
                bits[at >> 3] |= 1 << (at & 7)

    def _read_family(self, family_hash: str, dimensions: int) -> Family:
        changes = self._changes
        family = Family(read_family(self._database, family_hash, MOST_RELATIVES), dimensions)
        with self.lock:
            self._families[family_hash] = family
            if changes != self._changes:
                self._outdated_families.add(family_hash)
        return family


def _bit(function_hash: str) -> int:
    return hash(function_hash) & (_FILTER_BITS - 1)
