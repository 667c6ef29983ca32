"""For migrations: giving entries new bytes and keys, in every table that holds their hashes."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import sqlalchemy as sa

from tilefwk.cache.format_1 import Upgraded
from tilefwk.cache.key import digest

Upgrader: TypeAlias = Callable[[Any], Upgraded | None]

_PAGE_ROWS = 500


def rewrite_entries(connection: sa.Connection, upgrade: Upgrader, timing: str = "") -> set[str]:
    """Rewrite the entries that `upgrade` takes, and return their time sources.

    With `timing`, only entries of it are read. A damaged row stays, for `cache verify` to find.
    """
    new_hashes, time_sources = {}, set()
    for entry in _old_entries(connection, upgrade, timing):
        time_sources.add(entry.key["time_source"])
        if (new_hash := entry.hashes["hash"]) != entry.old_hash:
            new_hashes[entry.old_hash] = new_hash
    change = sa.text(
        "UPDATE tilefwk_entries SET hash = :hash, problem_hash = :problem_hash,"
        " family_hash = :family_hash, blob = :blob WHERE hash = :old"
    )
    for entry in _old_entries(connection, upgrade, timing):
        blob = entry.to_bytes(new_hashes)
        connection.execute(change, entry.hashes | {"blob": blob, "old": entry.old_hash})
    if pairs := [{"old": old, "new": new} for old, new in new_hashes.items()]:
        _change_searches(connection, new_hashes)
        for table, column in (
            *(("calls", "parent_hash"), ("calls", "child_hash")),
            *(("results", "hash"), ("misses", "hash")),
        ):
            statement = f"UPDATE tilefwk_{table} SET {column} = :new WHERE {column} = :old"
            connection.execute(sa.text(statement), pairs)
    return time_sources


def _old_entries(connection: sa.Connection, upgrade: Upgrader, timing: str) -> Iterator[Upgraded]:
    query = sa.text(
        "SELECT hash, blob FROM tilefwk_entries WHERE hash > :last AND timer LIKE :timer"
        " ORDER BY 1 LIMIT :n"
    ).bindparams(timer=f"{timing}%", n=_PAGE_ROWS)
    last = ""
    while page := connection.execute(query, {"last": last}).all():
        for row in page:
            if (entry := upgrade(row.blob)) and entry.old_hash == row.hash:
                yield entry
        if len(page) < _PAGE_ROWS or not isinstance(last := page[-1].hash, str):
            return


def _change_searches(connection: sa.Connection, new_hashes: dict[str, str]) -> None:
    """Move the records of searches, with a new checksum, since that covers the hash."""
    query = sa.text(
        "SELECT hash, search_key, settings, evaluations, summary, checksum FROM tilefwk_searches"
    ).columns(settings=sa.JSON, summary=sa.JSON)
    change = sa.text(
        "UPDATE tilefwk_searches SET hash = :new, checksum = :checksum"
        " WHERE hash = :old AND search_key = :key"
    )
    for old, *fields, checksum in connection.execute(query).all():
        if old in new_hashes and checksum == digest(json.dumps([old, *fields], default=str)):
            new = new_hashes[old]
            checksum = digest(json.dumps([new, *fields]))
            connection.execute(
                change, {"new": new, "checksum": checksum, "old": old, "key": fields[0]}
            )
