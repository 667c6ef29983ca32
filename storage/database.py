"""The one way to the database: reads that never write, and write transactions."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

from sqlalchemy import Connection, Engine, Executable, Row, Table
from sqlalchemy.exc import DBAPIError

from tilefwk.errors import StoreError
from tilefwk.home import database_url
from tilefwk.storage import engines, schema
from tilefwk.storage.tables import SCHEMA_VERSION

_MAX_PARAMETERS = 500  # in one IN list
# A phrase in the driver's message: what to do about it.
_FIXES = {
    "not a database": "point TILEFWK_DB at a tilefwk store, or move this file away",
    "malformed": "restore it from a copy, or move it away and tune again",
    "full": "free some space and run the command again",
    "space": "free some space and run the command again",
    "disk i/o": "check the disk and its free space, and run the command again",
    "locked": "wait for the other writer, and run the command again",
    "read-only": "choose a writable TILEFWK_HOME or TILEFWK_DB",
    "connect": "check that the server is up, and the address and login in TILEFWK_DB",
}


class Database:
    """Nothing is opened until it is needed. A store that does not exist yet reads as empty."""

    def __init__(self, url: str | None = None, *, read_only: bool = False) -> None:
        self._url = engines.parse_url(url or database_url())
        self.name = engines.display_name(self._url)
        self.read_only = read_only or engines.is_write_protected(self._url)
        self._has_schema = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # The writer goes last: only it can fold SQLite's log back into the file.
        for opened in ("_reader", "_writer"):
            if engine := self.__dict__.pop(opened, None):
                engine.dispose()

    def rows(self, query: Executable, parameters: dict[str, Any] | None = None) -> list[Row[Any]]:
        with self._one_line_errors():
            if not self._has_schema and not self._find_schema():
                return []
            with self._reader.connect() as connection:
                return list(connection.execute(query, parameters))

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """One transaction. The first creates or migrates the schema."""
        if self.read_only:
            raise StoreError(f"the store {self.name} is read-only; {_FIXES['read-only']}")
        with self._one_line_errors():
            if not self._has_schema and not self._find_schema():
                self._migrate()
            with self._transaction() as connection:
                yield connection

    @cached_property
    def _reader(self) -> Engine:
        return engines.make_engine(self._url, writes=False)

    @cached_property
    def _writer(self) -> Engine:
        return engines.make_engine(self._url, writes=True)

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with self._writer.begin() as connection:
            if connection.dialect.name == "sqlite":  # wait for the lock now, not halfway through
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def _find_schema(self) -> bool:
        path = engines.sqlite_file(self._url)
        if path is not None and not os.path.lexists(path):
            return False
        try:
            with self._reader.connect() as connection:
                version = schema.stored_version(connection)
        except DBAPIError as error:
            # A writer was killed while it created the file; the next one rolls that back.
            if getattr(error.orig, "sqlite_errorcode", 0) != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
            return False
        if version not in (None, SCHEMA_VERSION):
            raise StoreError(
                f"the store {self.name} has format {version}, from a newer tilefwk "
                f"(this one reads {SCHEMA_VERSION}); upgrade tilefwk, or choose another TILEFWK_DB"
            )
        self._has_schema = version is not None
        return self._has_schema

    def _migrate(self) -> None:
        with self._transaction() as connection:
            schema.upgrade(connection)
        self._has_schema = True

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, OSError) as error:
            cause = getattr(error, "orig", error)
            reason = " ".join(str(cause).partition("\n")[0].split())
            fix = next(
                (fix for phrase, fix in _FIXES.items() if phrase in reason.lower()),
                "check TILEFWK_HOME or TILEFWK_DB, and your access to it",
            )
            raise StoreError(f"cannot use the store {self.name} ({reason}); {fix}") from error


def upsert(connection: Connection, table: Table) -> Any:
    """The dialect's INSERT, which has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def in_batches(values: Sequence[str]) -> Iterator[Sequence[str]]:
    for start in range(0, len(values), _MAX_PARAMETERS):
        yield values[start : start + _MAX_PARAMETERS]
