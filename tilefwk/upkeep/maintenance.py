"""Looking after the store: pruning it, and moving entries between stores in bundles."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tilefwk.base.errors import DamagedEntryError, InputError, StoreError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.bundle import read_bundle, write_bundle
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED
from tilefwk.storage.database import Database
from tilefwk.storage.entries import decode_row, keep_better, read_entries, remove_entries
from tilefwk.storage.inventory import Selection, list_entries, read_calls, walk_entries
from tilefwk.tuning.composites import rebuild_parents
from tilefwk.upkeep.verification import check_entry, is_stale, live_timers, verify_store

_ENTRIES_PER_TRANSACTION = 500

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    removed: list[str]
    kept_for_graphs: int
    kept_as_measured: int


def prune(
    database: Database,
    selection: Selection,
    *,
    stale: bool = False,
    damaged: bool = False,
    measured: bool = False,
    dry_run: bool = False,
) -> Pruned:
    """Remove the selected entries; with `stale` or `damaged`, only those that are so.

    Sound entries stay if a remaining graph calls them, or if they cost device time.
    """
    timers = {row["hash"]: row["timer"] for row in list_entries(database, selection, None)}
    broken = {each.hash for each in verify_store(database).problems} if damaged else set()
    chosen = set(timers)
    if stale or damaged:
        live = live_timers()
        chosen = {
            each for each in chosen if each in broken or (stale and is_stale(timers[each], live))
        }
    precious = {
        each for each in chosen - broken if timers[each].startswith(MEASURED) and not measured
    }
    called = {child for parent, child in read_calls(database) if parent not in chosen}
    needed = (chosen - broken) & called
    removed = sorted(chosen - precious - needed)
    if removed and not dry_run:
        with database.writing() as connection:
            remove_entries(connection, removed)
        try:
            database.shrink()
        except StoreError as error:
            log.warning("the entries are removed, but the file keeps its size: %s", error)
    return Pruned(removed, len(needed), len(precious))


def export_bundle(database: Database, selection: Selection, path: Path) -> int:
    """The selected entries, with the kernels that the graphs among them call."""

    def sound_entries() -> Iterator[Entry]:
        seen: set[str] = set()
        callees: set[str] = set()
        for row in walk_entries(database, selection):
            entry = decode_row(row["hash"], row["blob"])
            if isinstance(entry, Entry):
                seen.add(row["hash"])
                callees.update(decode_function(entry.value).callees())
                yield entry
            else:
                log.warning("entry %s is damaged, and is left out: %s", row["hash"], entry)
        more = read_entries(database, sorted(callees - seen)).values()
        yield from (entry for entry in more if isinstance(entry, Entry))

    return write_bundle(path, sound_entries())


def import_bundle(database: Database, path: Path) -> Counter[str]:
    """Merge, keeping the better of two entries. Nothing is stored unless all of it is sound.

    Counts the entries that were `added`, `improved` and `kept`.
    """
    timers = live_timers()
    for number, entry in enumerate(read_bundle(path), 1):
        try:
            check_entry(entry, timers)
        except DamagedEntryError as damage:
            fix = "run `tilefwk cache verify` where it was made; nothing was imported"
            raise InputError(str(damage), fix, f"entry {number}", str(path)) from None
    counts = Counter({"added": 0, "improved": 0, "kept": 0})
    changed: list[str] = []
    entries = read_bundle(path)
    while some := {each.key.hash: each for each in islice(entries, _ENTRIES_PER_TRANSACTION)}:
        stored = read_entries(database, list(some))
        sound = {name: each for name, each in stored.items() if isinstance(each, Entry)}
        with database.writing() as connection:
            remove_entries(connection, sorted(stored.keys() - sound.keys()))
            keep_better(connection, list(some.values()))
        for name, entry in some.items():
            is_better = name in sound and entry.time_us < sound[name].time_us
            counts["improved" if is_better else "kept" if name in sound else "added"] += 1
        changed += some
    for calibration in {each.name if each else "": each for each in timers.values()}.values():
        rebuild_parents(database, changed, calibration)
    return counts
