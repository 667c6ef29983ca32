"""The entries as a whole: listing, counting and walking them, for the `cache` commands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import func, select

from tilefwk.storage.database import Database, in_batches
from tilefwk.storage.tables import calls, entries, lookups, misses

_PAGE_ROWS = 500
_LISTED = [column for column in entries.c if column.name not in ("blob", "sizes")]


@dataclass(frozen=True)
class Selection:
    """Which entries are meant. An empty field selects all."""

    kind: str | None = None
    soc: str | None = None
    name_part: str | None = None
    hash_prefix: str | None = None
    family_hash: str | None = None
    updated_before: float | None = None

    def conditions(self) -> list[Any]:
        equal = {"kind": self.kind, "soc": self.soc, "family_hash": self.family_hash}
        found = [entries.c[name] == value for name, value in equal.items() if value]
        if self.name_part:
            found.append(entries.c.name.icontains(self.name_part, autoescape=True))
        if self.hash_prefix:
            found.append(entries.c.hash.startswith(self.hash_prefix.lower(), autoescape=True))
        if self.updated_before is not None:
            found.append(entries.c.updated_at < self.updated_before)
        return found


def list_entries(
    database: Database, selection: Selection, most: int | None
) -> list[dict[str, Any]]:
    """The newest first, as their columns give them."""
    query = select(*_LISTED).where(*selection.conditions()).limit(most)
    in_order = query.order_by(entries.c.updated_at.desc(), entries.c.hash)
    return [row._asdict() for row in database.rows(in_order)]


def walk_entries(database: Database, selection: Selection) -> Iterator[dict[str, Any]]:
    """Whole rows, a page at a time, so that no read holds a large store or a long transaction."""
    query = select(entries).where(*selection.conditions()).order_by(entries.c.hash)
    last = ""
    while True:
        page = database.rows(query.where(entries.c.hash > last).limit(_PAGE_ROWS))
        yield from (row._asdict() for row in page)
        if len(page) < _PAGE_ROWS:
            return
        last = page[-1].hash


def hashes_with_tilings(database: Database, tilings_json: Sequence[str]) -> list[str]:
    query = select(entries.c.hash)
    found = (query.where(entries.c.tiling.in_(some)) for some in in_batches(tilings_json))
    return [row.hash for each in found for row in database.rows(each)]


def count_entries(database: Database) -> list[dict[str, Any]]:
    groups = (entries.c.soc, entries.c.kind, entries.c.timer)
    totals = (func.count().label("entries"), func.sum(func.length(entries.c.blob)).label("bytes"))
    query = select(*groups, *totals).group_by(*groups).order_by(*groups)
    return [row._asdict() for row in database.rows(query)]


def count_lookups(database: Database) -> dict[str, int]:
    query = select(lookups.c.source, func.sum(lookups.c.count).label("total"))
    return {row.source: int(row.total) for row in database.rows(query.group_by(lookups.c.source))}


def count_queued_misses(database: Database) -> int:
    query = select(func.count().label("total")).select_from(misses)
    return sum(row.total for row in database.rows(query))


def read_calls(database: Database) -> list[tuple[str, str]]:
    """(parent, child) for every stored graph."""
    return [(row.parent_hash, row.child_hash) for row in database.rows(select(calls))]
