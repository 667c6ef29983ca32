"""Tuned entries: checked on every read, and replaced only by better ones."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import callee_of, decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import FunctionKey, canonical_json
from tilefwk.storage.changes import raise_revision
from tilefwk.storage.changes import read_revision as read_revision
from tilefwk.storage.column_types import storable
from tilefwk.storage.database import Database, in_batches, upsert
from tilefwk.storage.one_text import as_one_text, text_rows
from tilefwk.storage.tables import calls, entries, misses, searches

_BY_HASH = select(entries.c.hash, entries.c.blob).where(
    entries.c.hash.in_(bindparam("hashes", expanding=True))
)
_FAMILY = as_one_text(
    select(*(entries.c[name] for name in ("hash", "sizes", "tiling", "time_us", "default_us")))
    .where(entries.c.family_hash == bindparam("family_hash"))
    .order_by(entries.c.updated_at.desc())
    .limit(bindparam("most"))
)


def read_entries(database: Database, hashes: Sequence[str]) -> dict[str, Entry | DamagedEntryError]:
    """What is stored under each hash that has a row."""
    rows = (row for some in in_batches(hashes) for row in database.rows(_BY_HASH, {"hashes": some}))
    return {row.hash: decode_row(row.hash, row.blob) for row in rows}


def decode_row(function_hash: str, blob: object) -> Entry | DamagedEntryError:
    try:
        entry = Entry.from_bytes(blob)
    except DamagedEntryError as damage:
        return damage
    if entry.key.hash != function_hash:
        return DamagedEntryError("the row holds another function's bytes")
    return entry


def read_same_problems(database: Database, problem_hashes: Sequence[str]) -> list[Entry]:
    """The sound entries for these problems, under any cost model, calibration or toolchain."""
    query = select(entries.c.hash, entries.c.blob).order_by(entries.c.hash)
    found = (
        decode_row(row.hash, row.blob)
        for some in in_batches(problem_hashes)
        for row in database.rows(query.where(entries.c.problem_hash.in_(some)))
    )
    return [entry for entry in found if isinstance(entry, Entry)]


def read_sources_of(database: Database, problem_hashes: Sequence[str]) -> set[str]:
    """Read the cost models and toolchain tags under which these problems have entries."""
    query = select(entries.c.timer).distinct()
    found = (query.where(entries.c.problem_hash.in_(some)) for some in in_batches(problem_hashes))
    return {row[0] for each in found for row in database.rows(each)}


def read_family(database: Database, family_hash: str, most: int) -> list[list[str]]:
    """The newest entries' hash, sizes, tiling, time_us and default_us, as unchecked text."""
    return text_rows(database, _FAMILY, {"family_hash": family_hash, "most": most})


def read_timed_alike(database: Database, key: FunctionKey, most: int) -> list[Entry]:
    """The newest sound entries of its family whose times have the same source."""
    query = (
        select(entries.c.hash, entries.c.blob)
        .where(
            entries.c.family_hash == key.family_hash, entries.c.timer == storable(key.time_source)
        )
        .order_by(entries.c.updated_at.desc())
        .limit(most)
    )
    found = (decode_row(row.hash, row.blob) for row in database.rows(query))
    return [entry for entry in found if isinstance(entry, Entry)]


def read_hashes(database: Database, after: str, most: int) -> tuple[list[str], str]:
    """A page of all hashes, and the one that it ends with."""
    query = select(entries.c.hash).where(entries.c.hash > after).order_by(entries.c.hash)
    page = query.limit(most).subquery().c.hash
    rows = database.rows(select(func.aggregate_strings(page, " "), func.max(page)))
    return next(((row[0].split(" "), row[-1]) for row in rows if row[0]), ([], after))


def read_parents(database: Database, child_hashes: Sequence[str]) -> list[str]:
    query = select(calls.c.parent_hash)
    found = (query.where(calls.c.child_hash.in_(some)) for some in in_batches(child_hashes))
    return sorted({row.parent_hash for each in found for row in database.rows(each)})


def read_miscopied(database: Database, hashes: Sequence[str]) -> list[Entry]:
    """The sound entries whose other columns are damaged. Storing them again mends those."""
    queries = (select(entries).where(entries.c.hash.in_(some)) for some in in_batches(hashes))
    rows = (row._asdict() for query in queries for row in database.rows(query))
    found = ((row, decode_row(row["hash"], row["blob"])) for row in rows)
    return [each for row, each in found if isinstance(each, Entry) and wrong_columns(row, each)]


def keep_better(connection: Connection, new: Sequence[Entry], *, replace: bool = False) -> None:
    """Store each entry unless a faster one is there. Ties go to the default, then by bytes.

    `replace` is for a graph, whose time follows its children's, and for a measured winner.
    """
    for some in in_batches([entry.key.hash for entry in new]):
        connection.execute(delete(misses).where(misses.c.hash.in_(some)))
    new = new if replace else _winners(connection, new)
    if not new:
        return
    raise_revision(connection, [(each.key.hash, each.key.family_hash) for each in new])
    offer = upsert(connection, entries)
    statement = offer.on_conflict_do_update(
        index_elements=["hash"],
        set_={each.name: offer.excluded[each.name] for each in entries.c if each.name != "hash"},
    )
    connection.execute(statement, [columns_of(each) | {"updated_at": time.time()} for each in new])
    edges = [
        {"parent_hash": entry.key.hash, "child_hash": callee}
        for entry in new
        for program in decode_function(entry.value).programs
        if (callee := callee_of(program))
    ]
    if edges:
        connection.execute(upsert(connection, calls).on_conflict_do_nothing(), edges)


def remove_entries(connection: Connection, hashes: Sequence[str]) -> None:
    """Remove entries with the record of their searches, so that the next tune searches again."""
    query, removed = select(entries.c.hash, entries.c.family_hash), []
    for some in in_batches(hashes):
        found = connection.execute(query.where(entries.c.hash.in_(some)))
        removed += [(str(row.hash), str(row.family_hash)) for row in found]
        for column in (entries.c.hash, searches.c.hash, calls.c.parent_hash):
            connection.execute(delete(column.table).where(column.in_(some)))
    raise_revision(connection, removed)


def columns_of(entry: Entry) -> dict[str, Any]:
    key, fields = entry.key, entry.key.fields()
    return {
        "hash": key.hash,
        "problem_hash": key.problem_hash,
        "family_hash": key.family_hash,
        "timer": storable(key.time_source),
        "kind": fields["op"]["kind"],
        "soc": storable(fields["chip"]["name"]),
        "name": storable(entry.name),
        "time_us": entry.time_us,
        "default_us": entry.default_us,
        "bound_us": entry.bound_us,
        "sizes": canonical_json(entry.sizes),
        "tiling": canonical_json(entry.tiling),
        "blob": entry.to_bytes(),
    }


def wrong_columns(row: Mapping[str, Any], entry: Entry) -> list[str]:
    """The blob is among them, since reading it forgives a surplus field or one of a wrong type."""
    return [name for name, value in columns_of(entry).items() if row[name] != value]


def _winners(connection: Connection, new: Sequence[Entry]) -> list[Entry]:
    """Judged by the stored bytes, not by columns, so that no damage can keep an entry out.

    Reading and then writing is safe, since the transaction holds the store's write lock.
    """
    best: dict[FunctionKey, Entry] = {}
    for some in in_batches([entry.key.hash for entry in new]):
        for row in connection.execute(_BY_HASH, {"hashes": some}):
            if isinstance(stored := decode_row(row.hash, row.blob), Entry):
                best[stored.key] = stored
    winners = {}
    for entry in new:
        rival = best.get(entry.key, entry)
        if entry == rival or _merit(entry) < _merit(rival):
            best[entry.key] = winners[entry.key] = entry
    return list(winners.values())


def _merit(entry: Entry) -> tuple[float, bool, bytes]:
    return entry.time_us, not entry.is_default, entry.value.bins
