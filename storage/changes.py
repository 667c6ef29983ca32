"""The store's revision, and the log that tells an open cache which entries have changed."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, delete, insert, select

from tilefwk.storage.database import Database
from tilefwk.storage.one_text import as_one_text, text_rows
from tilefwk.storage.tables import changes, revision

WRONG_TILINGS = "wrong"  # logged in place of a hash when a tiling is found wrong, or cleared
_KEPT_US = 600_000_000  # an open cache reads the log every second
_REVISION = select(revision.c.number)
_SINCE = as_one_text(select(changes).where(changes.c.number > bindparam("number")))


@dataclass(frozen=True)
class Changed:
    """The entries that were stored or removed."""

    hashes: frozenset[str]
    family_hashes: frozenset[str]


def read_revision(database: Database) -> int:
    """A number that changes whenever an entry does."""
    return max((int(row.number) for row in database.rows(_REVISION)), default=0)


def raise_revision(connection: Connection, changed: Iterable[tuple[str, str]]) -> None:
    """Log the (hash, family hash) of each entry that is changing.

    The number rises to the clock, so that a store put in another's place never has the same one.
    """
    previous = max(connection.execute(_REVISION).scalars(), default=0)
    number = max(previous + 1, time.time_ns() // 1000)
    connection.execute(delete(revision))
    connection.execute(insert(revision), {"number": number})
    is_useless = (changes.c.number < number - _KEPT_US) | (changes.c.number > previous)
    connection.execute(delete(changes).where(is_useless))
    words = " ".join(word for pair in changed for word in pair)
    connection.execute(insert(changes), {"number": number, "previous": previous, "hashes": words})


def read_changes(database: Database, since: int, until: int) -> Changed | None:
    """None where the log does not lead from one revision to the other: anything may differ."""
    rows = text_rows(database, _SINCE, {"number": since})
    steps = {row[1]: (row[0], row[2]) for row in rows if len(row) == len(changes.c)}
    reached, words = str(since), []
    while reached != str(until):
        if reached not in steps:
            return None
        reached, hashes = steps.pop(reached)
        words += hashes.split(" ") if hashes else []
    return Changed(frozenset(words[::2]), frozenset(words[1::2]))
