"""The searches that have been made, with their settings and trials."""

import json
import logging
import time
from collections.abc import Iterator, Sequence

from sqlalchemy import Connection, Executable, select

from tilefwk.cache.key import digest
from tilefwk.storage.database import Database, in_batches, upsert
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.tables import searches

_WITHOUT_TRIALS = select(
    *(each for each in searches.c if each.name not in ("created_at", "trials"))
)

log = logging.getLogger(__name__)


def save_searches(connection: Connection, records: Sequence[SearchRecord]) -> None:
    """A search that is made again replaces its record, which may be the damaged one."""
    if not records:
        return
    insert = upsert(connection, searches)
    statement = insert.on_conflict_do_update(
        index_elements=["hash", "search_key"],
        set_={each.name: insert.excluded[each.name] for each in searches.c if not each.primary_key},
    )
    rows = [vars(record) | {"checksum": _checksum(record)} for record in records]
    connection.execute(statement, [row | {"created_at": time.time()} for row in rows])


def searches_made(database: Database, hashes: Sequence[str]) -> set[tuple[str, str]]:
    """(hash, search key) of every search made for these hashes."""
    return {
        (record.hash, record.search_key)
        for some in in_batches(hashes)
        for record in _sound(database, _WITHOUT_TRIALS.where(searches.c.hash.in_(some)))
    }


def read_searches(database: Database, function_hash: str) -> list[SearchRecord]:
    """Oldest first."""
    query = _WITHOUT_TRIALS.add_columns(searches.c.trials).where(searches.c.hash == function_hash)
    return list(_sound(database, query.order_by(searches.c.created_at)))


def _sound(database: Database, query: Executable) -> Iterator[SearchRecord]:
    """A damaged record counts as a search that was never made."""
    for row in database.rows(query):
        fields = row._asdict()
        checksum = fields.pop("checksum")
        if _checksum(record := SearchRecord(**fields)) == checksum:
            yield record
        else:
            log.warning("a search of %s has a damaged record; the next tune repeats it", row.hash)


def _checksum(record: SearchRecord) -> str:
    checked = [value for name, value in vars(record).items() if name != "trials"]
    return digest(json.dumps(checked, default=str))
