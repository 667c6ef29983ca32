"""What lets a miss do without a query: which hashes are stored, and each family's tilings."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

from tilefwk.kinds.record import Op
from tilefwk.serving.neighbors import MOST_RELATIVES, Family
from tilefwk.serving.wrong_tilings import WrongTilings
from tilefwk.storage.changes import Changed
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_family, read_hashes

MOST_FAMILIES = 2048
MOST_HELD_RELATIVES = 40_000  # of all families together
_FEW_RELATIVES = 200  # a lookup reads so many again itself; more are left to the background
_FILTER_BITS = 2**24  # 2 MB; among 100,000 entries, one miss in 80 costs a query
_PAGE_ROWS = 2000


class Index:
    """Threads may share one. Its owner tells it of changes, and gives it time to catch up."""

    def __init__(self, database: Database) -> None:
        self.is_offline = False  # then it answers from memory alone
        self.damaged: set[str] = set()  # the entries that were warned of
        self.wrong = WrongTilings(database)  # its owner replaces them when they change
        self._database = database
        self._families: OrderedDict[str, Family] = OrderedDict()
        self._outdated: set[str] = set()
        self._asked_families: set[str] = set()
        self._changes = 0
        self._filter = bytearray()
        self._filtered_up_to: str | None = ""  # None once the filter has every stored hash
        self.lock = threading.Lock()

    def may_exist(self, hashes: Iterable[str], family_hash: str) -> list[str]:
        """The first question about a family always goes to the store, which may be newer."""
        if self.is_offline:
            return []
        if self._filtered_up_to is None and family_hash in self._asked_families:
            bits = self._filter
            return [each for each in hashes if bits[(at := _bit(each)) >> 3] >> (at & 7) & 1]
        if len(self._asked_families) >= MOST_FAMILIES:
            self._asked_families.clear()
        self._asked_families.add(family_hash)
        return list(hashes)

    def family(self, family_hash: str, op: Op) -> Family:
        if (family := self._families.get(family_hash)) is not None:
            return family
        dimensions = len(op.sizes())
        return Family([], dimensions) if self.is_offline else self._read(family_hash, dimensions)

    def note(self, changed: Changed) -> None:
        self._add_to_filter(changed.hashes)
        with self.lock:
            self._changes += 1
            for family_hash in changed.family_hashes & self._families.keys():
                if len(self._families[family_hash]) + len(changed.hashes) <= _FEW_RELATIVES:
                    del self._families[family_hash]
                else:
                    self._outdated.add(family_hash)

    def read_outdated(self) -> Changed:
        """Gives the families that are now newer."""
        outdated, self._outdated = frozenset(self._outdated), set()
        for family_hash in outdated:
            if (family := self._families.get(family_hash)) is not None:
                self._read(family_hash, family.dimensions)
        return Changed(frozenset(), outdated)

    def extend_filter(self) -> bool:
        """By one page of hashes. False once it is whole."""
        if self._filtered_up_to is not None:
            self._filter = self._filter or bytearray(_FILTER_BITS // 8)
            page, last = read_hashes(self._database, self._filtered_up_to, _PAGE_ROWS)
            self._add_to_filter(page)
            self._filtered_up_to = last if len(page) >= _PAGE_ROWS else None
        return self._filtered_up_to is not None

    def _add_to_filter(self, hashes: Iterable[str]) -> None:
        if bits := self._filter:
            for at in map(_bit, hashes):
                bits[at >> 3] |= 1 << (at & 7)

    def _read(self, family_hash: str, dimensions: int) -> Family:
        changes = self._changes
        family = Family(read_family(self._database, family_hash, MOST_RELATIVES), dimensions)
        with self.lock:
            held = self._families
            held[family_hash] = family
            if changes != self._changes:
                self._outdated.add(family_hash)
            while len(held) > MOST_FAMILIES or sum(map(len, held.values())) > MOST_HELD_RELATIVES:
                held.popitem(last=False)
        return family


def _bit(function_hash: str) -> int:
    return hash(function_hash) & (_FILTER_BITS - 1)
