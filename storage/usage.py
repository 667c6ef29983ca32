"""What lookups found and missed: counters by minute, and the bounded queue of misses."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from sqlalchemy import Connection, Table, delete, select

from tilefwk.storage.database import Database, dialect_insert, in_batches
from tilefwk.storage.tables import counters, lookups, misses

MAX_QUEUED_BUCKETS = 10_000
_ROWS_PER_STATEMENT = 200


@dataclass(frozen=True)
class Miss:
    bucket: str
    hash: str
    name: str
    kind: str
    soc: str
    count: int
    cost_us: float
    request: dict[str, Any]  # `op` and `target`: enough to tune it


def add_lookups(connection: Connection, by_source: Mapping[str, tuple[int, float, float]]) -> None:
    """Add each source's lookups, and their simulated and measured savings, to this minute's."""
    minute = int(time.time() // 60)
    rows = [
        {"minute": minute, "source": source, "count": count}
        | {"saved_us": simulated_us + measured_us, "measured_saved_us": measured_us}
        for source, (count, simulated_us, measured_us) in by_source.items()
    ]
    _add(connection, lookups, rows, summed=("count", "saved_us", "measured_saved_us"))


def add_counters(connection: Connection, amounts: Mapping[str, float]) -> None:
    rows = [{"name": name, "total": amount} for name, amount in amounts.items()]
    _add(connection, counters, rows, summed=("total",))


def read_counters(database: Database) -> dict[str, float]:
    """The totals that serving processes keep by name. Whole ones are integers."""
    rows = database.rows(select(counters).order_by(counters.c.name))
    return {row.name: int(row.total) if row.total % 1 == 0 else row.total for row in rows}


def queue_misses(connection: Connection, new: Sequence[Miss]) -> None:
    """Add to each bucket. Past the bound, the cheapest buckets go."""
    if not new:
        return
    rows = [vars(miss) | {"updated_at": time.time()} for miss in new]
    _add(connection, misses, rows, summed=("count", "cost_us"))
    surplus = select(misses.c.bucket).order_by(misses.c.cost_us.desc()).offset(MAX_QUEUED_BUCKETS)
    connection.execute(delete(misses).where(misses.c.bucket.in_(surplus)))


def costliest_misses(database: Database, most: int) -> list[Miss]:
    query = (
        select(*(column for column in misses.c if column.name != "updated_at"))
        .order_by(misses.c.cost_us.desc(), misses.c.bucket)
        .limit(most)
    )
    return [Miss(**row._asdict()) for row in database.rows(query) if row.request]  # else damaged


def remove_misses(connection: Connection, buckets: Sequence[str]) -> None:
    for some in in_batches(buckets):
        connection.execute(delete(misses).where(misses.c.bucket.in_(some)))


def _add(
    connection: Connection, table: Table, rows: Sequence[dict[str, Any]], summed: tuple[str, ...]
) -> None:
    """Many rows a statement: `executemany` would wait for the interpreter after each one."""
    statement = _adding(connection.dialect.name, table, summed)
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        if len(some := rows[start : start + _ROWS_PER_STATEMENT]) == 1:
            connection.execute(statement, some)  # only this form is compiled just once
        else:
            connection.execute(statement.values(some))


@cache
def _adding(dialect: str, table: Table, summed: tuple[str, ...]) -> Any:
    insert = dialect_insert(dialect, table)
    latest = {each.name: insert.excluded[each.name] for each in table.c if not each.primary_key}
    sums = {name: table.c[name] + insert.excluded[name] for name in summed}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=latest | sums)
