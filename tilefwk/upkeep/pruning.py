"""Removing entries. Their device runs stay, and with them what is known to be wrong."""

import logging
from dataclasses import dataclass

from tilefwk.base.errors import StoreError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, timing_of
from tilefwk.storage.database import Database, in_batches
from tilefwk.storage.entries import read_entries, remove_entries
from tilefwk.storage.inventory import Selection, list_entries, read_calls
from tilefwk.upkeep.states import STALE, UNKNOWN, EntryStates
from tilefwk.upkeep.verification import verify_store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pruned:
    removed: list[str]
    kept_for_graphs: int
    kept_as_measured: int
    kept_as_unknown: int = 0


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

    Sound entries stay if a remaining graph calls them, if they cost device time, or if their kind
    or one of their fields is unknown and the selection names no kind.
    """
    rows = {row["hash"]: row for row in list_entries(database, selection, None)}
    states = EntryStates(database)
    broken = {each.hash for each in verify_store(database).problems} if damaged else set()
    sound = {name: states.of_row(row) for name, row in rows.items() if name not in broken}
    unknown = {name for name, state in sound.items() if state == UNKNOWN}
    if stale or damaged:
        wanted = {name for name, state in sound.items() if stale and state == STALE}
    else:
        wanted = set(sound) if selection.kind else sound.keys() - unknown
    if stale or not selection.kind:
        unknown |= _with_unknown_fields(database, sorted(wanted), states)
        wanted -= unknown
    chosen = wanted | (broken & rows.keys())
    precious = {n for n in wanted if timing_of(rows[n]["timer"]) == MEASURED and not measured}
    needed = wanted & {child for parent, child in read_calls(database) if parent not in chosen}
    removed = sorted(chosen - precious - needed)
    if removed and not dry_run:
        with database.writing() as connection:
            remove_entries(connection, removed)
        try:
            database.shrink()
        except StoreError as error:
            log.warning("the entries are removed, but the file keeps its size: %s", error)
    return Pruned(removed, len(needed), len(precious), len(unknown - wanted))


def _with_unknown_fields(database: Database, hashes: list[str], states: EntryStates) -> set[str]:
    """A newer release's, which no column tells from stale ones."""
    return {
        name
        for some in in_batches(hashes)
        for name, entry in read_entries(database, some).items()
        if isinstance(entry, Entry) and states.of_entry(entry) == UNKNOWN
    }
