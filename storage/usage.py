"""What lookups found and missed: counters by minute, and the bounded queue of misses."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, select

from tilefwk.storage.database import Database, in_batches, upsert
from tilefwk.storage.tables import lookups, misses

MAX_QUEUED_BUCKETS = 10_000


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


def add_lookups(connection: Connection, by_source: Mapping[str, tuple[int, float]]) -> None:
    """Add (lookups, microseconds saved) for each source to this minute's counters."""
    insert = upsert(connection, lookups)
    statement = insert.on_conflict_do_update(
        index_elements=["minute", "source"],
        set_={name: lookups.c[name] + insert.excluded[name] for name in ("count", "saved_us")},
    )
    minute = int(time.time() // 60)
    for source, (count, saved_us) in sorted(by_source.items()):
        row = {"minute": minute, "source": source, "count": count, "saved_us": saved_us}
        connection.execute(statement, row)


def queue_misses(connection: Connection, new: Sequence[Miss]) -> None:
    """Add to each bucket. Past the bound, the cheapest buckets go."""
    if not new:
        return
    insert = upsert(connection, misses)
    latest = {name: insert.excluded[name] for name in ("hash", "name", "updated_at", "request")}
    summed = {name: misses.c[name] + insert.excluded[name] for name in ("count", "cost_us")}
    statement = insert.on_conflict_do_update(index_elements=["bucket"], set_=latest | summed)
    in_lock_order = sorted(new, key=lambda miss: miss.bucket)
    connection.execute(statement, [vars(m) | {"updated_at": time.time()} for m in in_lock_order])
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
