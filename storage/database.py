"""The one way to the database: reads that never write, and write transactions."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Executable, Table, inspect, text
from sqlalchemy.exc import DBAPIError
from typing_extensions import Self

from tilefwk.base.errors import ServerDownError, StoreError
from tilefwk.base.files import replacing
from tilefwk.base.home import database_url
from tilefwk.storage import engines
from tilefwk.storage.forking import delaying_forks
from tilefwk.storage.tables import OLDER_VERSIONS, SCHEMA_VERSION, VERSION_TABLE, metadata, revision

WAIT_SECONDS = 60.0  # for another writer
SHORT_WAIT_SECONDS = 2.0  # for a write that can be done without
_SHRINK_WAIT_MS = 10_000
_MAX_PARAMETERS = 500  # in one IN list
_VERSION = f"SELECT version_num FROM {VERSION_TABLE}"
Value = TypeVar("Value")
# A phrase in the driver's message: what to do about it.
_FIXES = {
    "not a database": "point TILEFWK_DB at a tilefwk store, or move this file away",
    "malformed": "restore it from a copy, or move it away and tune again",
    "is full": "free some space and run the command again",
    "no space": "free some space and run the command again",
    "disk i/o": "check the disk and its free space, and run the command again",
    "is locked": "wait for the other writer, and run the command again",
    "lock timeout": "wait for the other writer, and run the command again",
    "read-only": "choose a writable TILEFWK_HOME or TILEFWK_DB",
    "connect": "check that the server is up, and the address and login in TILEFWK_DB",
}
# What libpq and PostgreSQL say of a server that is down, and not of a wrong name or login.
_OUTAGES = (
    *("connection refused", "timeout expired", "timed out", "connection reset", "server closed"),
    *("no route to host", "network is unreachable", "temporary failure in name resolution"),
    *("the database system is", "not currently accepting", "too many clients", "connection slots"),
    *("failed: no such file", "lock timeout"),
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Upgrade:
    store: str
    old_format: int
    new_format: int
    copy: str | None  # of a SQLite file, as it was

    def __str__(self) -> str:
        return (
            f"the store {self.store} is upgraded from format {self.old_format} to "
            f"{self.new_format}, which older releases of tilefwk cannot use"
            + (f"; a copy as it was is in {self.copy}" if self.copy else "")
        )


class Database:
    """Nothing is opened until it is needed. A store that does not exist yet reads as empty.

    A store of an older format is read through an upgraded copy in memory, and cannot be written.
    """

    def __init__(
        self, url: str | None = None, *, read_only: bool = False, upgrades: bool = False
    ) -> None:
        """Open a store.

        With `upgrades`, which is for jobs that store results, the first write upgrades it.
        """
        self._upgrades = upgrades
        self._url = engines.parse_url(url or database_url())
        self._file = engines.sqlite_file(self._url)
        self.name = engines.display_name(self._url)
        self.read_only = read_only or engines.is_write_protected(self._url)
        self._has_schema = False
        self._older_version: str | None = None
        self._copy: tuple[object, Engine] | None = None  # with the revision that it was made at
        self._opened_by, self._opened_inode = os.getpid(), self._inode()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._has_schema, self._copy = False, None
        # The writer goes last: only it can fold SQLite's log back into the file.
        for opened in ("_reader", "_writer"):
            if engine := self.__dict__.pop(opened, None):
                with delaying_forks():  # another process's connections are left to it
                    engine.dispose(close=self._opened_by == os.getpid())

    def rows(self, query: Executable, parameters: dict[str, Any] | None = None) -> list[Any]:
        with self._one_line_errors():
            if not (engine := self._reader if self._find_schema() else self._upgraded_copy()):
                return []
            with engine.connect() as connection:
                return list(connection.execute(query, parameters))

    def exists(self) -> bool:
        with self._one_line_errors():
            return self._find_schema() or bool(self._older_version)

    def is_older(self) -> bool:
        return self.exists() and bool(self._older_version)

    def check_format(self) -> None:
        """Raise StoreError if a newer release has upgraded the store since it was opened."""
        if any(row[0] != SCHEMA_VERSION for row in self.rows(text(_VERSION))):
            self._has_schema = False
            self.exists()

    def stamp(self) -> object:
        """Something that changes when a SQLite file is written to. None for a server."""
        return self._file and [_file_stamp(f"{self._file}{suffix}") for suffix in ("", "-wal")]

    def shrink(self) -> None:
        """Give a SQLite file's free pages back. A server does that by itself."""
        if self._file:
            with self._one_line_errors(), engines.sole_writer(self._writer, WAIT_SECONDS) as writer:
                writer.rollback()  # VACUUM is a transaction of its own
                writer.exec_driver_sql(f"PRAGMA busy_timeout = {_SHRINK_WAIT_MS}")
                try:
                    writer.exec_driver_sql("VACUUM")
                    writer.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()
                finally:
                    writer.invalidate()  # the pool's connections wait less

    def file_damage(self) -> str | None:
        """The first fault in SQLite's own pages and indexes. A server checks its own."""
        found = self.rows(text("PRAGMA integrity_check(1)")) if self._file else []
        return next((" ".join(row[0].split()) for row in found if row[0] != "ok"), None)

    @contextmanager
    def writing(self, wait_seconds: float = WAIT_SECONDS) -> Iterator[Connection]:
        """Open a transaction, the only one that writes meanwhile. The first creates the store."""
        self._require_permission()
        with self._one_line_errors():
            if not self._find_schema():
                if self._older_version and not self._upgrades:
                    raise self._other_format(self._older_version)
                if upgrade := self._migrate(wait_seconds, self._upgrades):
                    log.warning("%s", upgrade)
            self._upgrades = False  # an older store that is put back in its place stays so
            with engines.sole_writer(self._writer, wait_seconds) as connection:
                if (version := _version(connection)) != SCHEMA_VERSION:
                    raise self._other_format(version)
                yield connection
                connection.commit()

    def upgrade(self) -> Upgrade | None:
        """Migrate a store of an older format, and keep a copy of its file. None for any other."""
        if not self.is_older():
            return None
        self._require_permission()
        with self._one_line_errors():
            return self._migrate(WAIT_SECONDS, may_upgrade=True)

    def _require_permission(self) -> None:
        if self.read_only:
            raise StoreError(f"the store {self.name} is read-only; {_FIXES['read-only']}")

    def _migrate(self, wait_seconds: float, may_upgrade: bool) -> Upgrade | None:
        """Create or upgrade the schema, unless another process has done so meanwhile."""
        with engines.sole_writer(self._writer, wait_seconds) as connection:
            version = _version_if_any(connection)
            if version and not (may_upgrade and version in OLDER_VERSIONS):
                return None
            copy = self._keep_copy(self._file, version) if self._file and version else None
            if self._file and not version:
                _create_file(connection)
            else:
                from tilefwk.storage.schema import upgrade

                upgrade(connection)
            connection.commit()
        return Upgrade(self.name, int(version), int(SCHEMA_VERSION), copy) if version else None

    def _keep_copy(self, file: Path, version: str) -> str:
        """Copy the store to a free name, while the caller holds the write lock."""
        names = (f"{file}.format-{int(version)}{f'.{n}' * (n > 1)}.bak" for n in count(1))
        name = next(each for each in names if not os.path.lexists(each))
        with replacing(Path(name)) as draft, self._reader.connect() as connection:
            os.fchmod(draft.fileno(), file.stat().st_mode & 0o777)
            connection.exec_driver_sql("VACUUM INTO ?", (str(draft.name),))
        return name

    def _other_format(self, version: str | None) -> StoreError:
        self._has_schema = False
        if version in OLDER_VERSIONS:
            return StoreError(
                f"the store {self.name} has the older format {int(version)}, which this tilefwk "
                "only reads; run `tilefwk cache upgrade` once no older release needs it"
            )
        return StoreError(
            f"the store {self.name} has format {version}, from a newer tilefwk "
            f"(this one reads {SCHEMA_VERSION}); upgrade tilefwk, or choose another TILEFWK_DB"
        )

    @cached_property
    def _reader(self) -> Engine:
        return engines.make_engine(self._url, writes=False)

    @cached_property
    def _writer(self) -> Engine:
        return engines.make_engine(self._url, writes=True)

    def _inode(self) -> int | None:
        with suppress(OSError):
            return self._file.stat().st_ino if self._file else None
        return None

    def _find_schema(self) -> bool:
        """Say whether it has today's format. A fork or a replaced file gets new connections."""
        if (now := (os.getpid(), self._inode())) != (self._opened_by, self._opened_inode):
            copy = self._copy if now[1] == self._opened_inode else None  # a child shares it
            self.close()
            self._copy = copy
            self._opened_by, self._opened_inode = now
        if self._has_schema:
            return True
        version = self._stored_version()
        if version not in (None, SCHEMA_VERSION, *OLDER_VERSIONS):
            raise self._other_format(version)
        self._older_version = version if version in OLDER_VERSIONS else None
        self._has_schema = version == SCHEMA_VERSION
        self._copy = self._copy if self._older_version else None
        return version == SCHEMA_VERSION

    def _upgraded_copy(self) -> Engine | None:
        """Return what is read in the place of an older format. None without a store."""
        if not self._older_version:
            return None
        from tilefwk.storage.schema import upgraded_copy

        with self._reader.connect() as connection:
            now = connection.execute(revision.select()).all()
        if not (copy := self._copy) or copy[0] != now:
            copy = self._copy = now, upgraded_copy(self._reader)
        return copy[1]

    def _stored_version(self) -> str | None:
        try:
            if self._file:
                self._file.lstat()  # any other failure is no proof that there is no store
            with self._reader.connect() as connection:
                return _version_if_any(connection)
        except FileNotFoundError:
            return None
        except DBAPIError as error:
            # A writer was killed while it created the file; the next one rolls that back.
            if not (Path(f"{self._file}-journal").exists() and "readonly" in str(error.orig)):
                raise
            return None

    @contextmanager
    def _one_line_errors(self) -> Iterator[None]:
        try:
            with delaying_forks():
                yield
        except (DBAPIError, OSError) as error:
            raise self._failure(str(getattr(error, "orig", error))) from error
        except UnicodeDecodeError as error:  # of SQLite's own message, which quotes the damage
            raise self._failure(error.object.decode(errors="replace")) from error

    def _failure(self, message: str) -> StoreError:
        self._has_schema = False  # what comes back may be another database
        reason = " ".join(message.partition("\n")[0].split())
        fix = next(
            (fix for phrase, fix in _FIXES.items() if phrase in reason.lower()),
            "check TILEFWK_HOME or TILEFWK_DB, and your access to it",
        )
        is_down = not self._file and any(phrase in reason.lower() for phrase in _OUTAGES)
        error = ServerDownError if is_down else StoreError
        return error(f"cannot use the store {self.name} ({reason}); {fix}")


def _create_file(connection: Connection) -> None:
    """Make what the migrations would, without the tenth of a second that Alembic takes to load."""
    metadata.create_all(connection, checkfirst=False)
    connection.execute(revision.insert(), {"number": 1})
    columns = "version_num VARCHAR(32) NOT NULL PRIMARY KEY"
    connection.exec_driver_sql(f"CREATE TABLE {VERSION_TABLE} ({columns})")
    connection.exec_driver_sql(f"INSERT INTO {VERSION_TABLE} VALUES (?)", (SCHEMA_VERSION,))


def _version(connection: Connection) -> str | None:
    return connection.exec_driver_sql(_VERSION).scalar()


def _version_if_any(connection: Connection) -> str | None:
    return _version(connection) if inspect(connection).has_table(VERSION_TABLE) else None


def _file_stamp(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116 (a miss asks, and Path takes five times as long)
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def upsert(connection: Connection, table: Table) -> Any:
    return dialect_insert(connection.dialect.name, table)


def dialect_insert(dialect: str, table: Table) -> Any:
    """The dialect's INSERT, which has `on_conflict_do_update` and `on_conflict_do_nothing`."""
    return import_module(f"sqlalchemy.dialects.{dialect}").insert(table)


def in_batches(values: Sequence[Value]) -> Iterator[Sequence[Value]]:
    for start in range(0, len(values), _MAX_PARAMETERS):
        yield values[start : start + _MAX_PARAMETERS]
