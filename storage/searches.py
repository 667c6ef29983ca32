"""The searches that have been made, with their settings and trials."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, select

from tilefwk.storage.database import Database, in_batches, upsert
from tilefwk.storage.tables import searches


@dataclass(frozen=True)
class SearchRecord:
    hash: str
    search_key: str  # a digest of `settings`
    settings: dict[str, Any]
    evaluations: int
    summary: dict[str, Any] = field(default_factory=dict)
    trials: list[dict[str, Any]] = field(default_factory=list)


def save_searches(connection: Connection, records: Sequence[SearchRecord]) -> None:
    if records:
        rows = [vars(record) | {"created_at": time.time()} for record in records]
        connection.execute(upsert(connection, searches).on_conflict_do_nothing(), rows)


def searches_made(database: Database, hashes: Sequence[str]) -> set[tuple[str, str]]:
    """(hash, search key) of every search made for these hashes."""
    query = select(searches.c.hash, searches.c.search_key)
    return {
        (row.hash, row.search_key)
        for some in in_batches(hashes)
        for row in database.rows(query.where(searches.c.hash.in_(some)))
    }


def read_searches(database: Database, function_hash: str) -> list[SearchRecord]:
    """Oldest first."""
    query = (
        select(*(column for column in searches.c if column.name != "created_at"))
        .where(searches.c.hash == function_hash)
        .order_by(searches.c.created_at)
    )
    return [SearchRecord(**row._asdict()) for row in database.rows(query)]
