"""SQLAlchemy engines for SQLite and PostgreSQL, with the settings that concurrent use needs."""

import os
import re
import sqlite3
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Connection,
    Engine,
    NullPool,
    Pool,
    QueuePool,
    create_engine,
    make_url,
)
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.util import LRUCache

from tilefwk.base.errors import InputError, StoreError
from tilefwk.storage.column_types import decode_json, encode_json
from tilefwk.storage.forking import empty_before_forks

_READER_WAIT_SECONDS = 10  # in WAL mode, only a recovery or a last checkpoint holds a reader up
_LOCK_ATTEMPT_SECONDS = 0.2  # SQLite hears no Ctrl-C while it waits
_RETRY_SECONDS = 0.02
_COMPILED_STATEMENTS = 500  # SQLAlchemy's own bound
_POSTGRES_LOCK = int.from_bytes(b"tilefwk", "big")
# Unless the URL says otherwise. A server that vanishes is given up after 15 s, not TCP's 15 min.
_POSTGRES_OPTIONS = {
    "client_encoding": "utf8",
    "connect_timeout": "5",
    "keepalives_idle": "5",
    "keepalives_interval": "5",
    "tcp_user_timeout": "15000",
}
_JSON: dict[str, Any] = {"json_serializer": encode_json, "json_deserializer": decode_json}
_URL_FIX = "set TILEFWK_DB to sqlite:///FILE or postgresql://USER@HOST/NAME"


def parse_url(text: str) -> URL:
    """Errors never repeat the text, which may hold a password."""
    # The rest of such a password would be shown as the host.
    if re.match(r"postgres[^:]*://[^:/]*:[^@]*@.*@", text):
        raise InputError("the database URL has two @", "write an @ in a password as %40")
    try:
        url = make_url(re.sub("^postgres://", "postgresql://", text))
    except (ArgumentError, ValueError):
        raise InputError("the database URL cannot be read", _URL_FIX) from None
    backend = url.get_backend_name()
    if backend == "sqlite" and url.database not in (None, "", ":memory:"):
        path = Path(str(url.database).removeprefix("file:")).expanduser().absolute()
        return url.set(database=str(path))
    if backend == "postgresql":
        return url.set(drivername="postgresql+psycopg", query={**_POSTGRES_OPTIONS, **url.query})
    raise InputError("the database is neither a SQLite file nor PostgreSQL", _URL_FIX)


def sqlite_file(url: URL) -> Path | None:
    return Path(str(url.database)) if url.get_backend_name() == "sqlite" else None


def display_name(url: URL) -> str:
    """The database's name for messages and pages: no password, and no query, which may hold one."""
    plain = URL.create("postgresql", url.username, None, url.host, url.port, url.database)
    return str(sqlite_file(url) or plain)


def is_write_protected(url: URL) -> bool:
    """Mode bits count even for root, who could write but was plainly asked not to."""
    path = sqlite_file(url)
    if path is None:
        return False
    return url.query.get("mode") == "ro" or any(
        os.path.exists(each) and not (os.access(each, os.W_OK) and each.stat().st_mode & 0o222)  # noqa: PTH110
        for each in (path, path.parent)
    )


def make_engine(url: URL, *, writes: bool, wait_seconds: float | None = None) -> Engine:
    """`wait_seconds` is how long a reader of SQLite waits for a lock."""
    engine = _new_engine(url, writes, wait_seconds or _READER_WAIT_SECONDS)
    empty_before_forks(engine.pool, writes=writes)
    return engine


def _new_engine(url: URL, writes: bool, wait_seconds: float) -> Engine:
    if path := sqlite_file(url):
        if is_write_protected(url):
            # Its owner may change it unseen, so no connection outlives one read.
            frozen: Any = partial(_sqlite_reader, path, wait_seconds, frozen=True)
            return _sqlite_engine(NullPool(frozen))
        connect: Any = (
            partial(_sqlite_writer, path) if writes else partial(_sqlite_reader, path, wait_seconds)
        )
        return _sqlite_engine(QueuePool(connect, max_overflow=-1))
    try:
        engine = create_engine(url, pool_pre_ping=True, max_overflow=-1, **_JSON)
    except ImportError:
        raise StoreError(
            "PostgreSQL needs its driver; install tilefwk's `postgres` extra"
        ) from None
    except ArgumentError:
        raise InputError("the database URL cannot be read", _URL_FIX) from None
    return engine if writes else engine.execution_options(postgresql_readonly=True)


def _sqlite_engine(pool: Pool) -> Engine:
    """Make an engine that shares its compiled SQL, since a dashboard opens one for each request."""
    first = _first_sqlite_engine()
    return Engine(pool, first.dialect, first.url, execution_options=first.get_execution_options())


@cache
def _first_sqlite_engine() -> Engine:
    options: dict[str, Any] = {"compiled_cache": LRUCache(_COMPILED_STATEMENTS)}
    engine = create_engine("sqlite://", poolclass=NullPool, execution_options=options, **_JSON)
    engine.connect().close()  # a dialect learns of its database at the first connection
    return engine


def sole_writer(engine: Engine, wait_seconds: float) -> Connection:
    """A connection in a transaction that holds the store's one write lock."""
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            return _lock(engine, wait_seconds)
        except DBAPIError as error:
            # On a new file, SQLite's switch to WAL fails at once instead of waiting for the lock.
            if "is locked" not in str(error.orig) or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)


def _lock(engine: Engine, wait_seconds: float) -> Connection:
    connection = engine.connect()
    try:
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql(
                "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"  # to see the last writer's rows
                f"SET LOCAL lock_timeout = {round(1000 * wait_seconds)};"
                # Else a machine that dies in mid-write would hold the lock for hours.
                "SET LOCAL idle_in_transaction_session_timeout = '5min';"
                f"SELECT pg_advisory_xact_lock({_POSTGRES_LOCK})"
            )
    except BaseException:
        connection.close()
        raise
    return connection


def _sqlite_reader(path: Path, wait_seconds: float, frozen: bool = False) -> sqlite3.Connection:
    # Reading in WAL mode creates side files, which a protected store must do without.
    immutable = frozen and not Path(f"{path}-wal").exists()
    return _connect(path, f"mode=ro&immutable={int(immutable)}", wait_seconds)


def _sqlite_writer(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = _connect(path, "mode=rwc", _LOCK_ATTEMPT_SECONDS)
    connection.execute("PRAGMA journal_mode=wal")
    connection.execute("PRAGMA synchronous=normal")
    return connection


def _connect(path: Path, options: str, wait_seconds: float) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?{options}"
    connection = sqlite3.connect(uri, wait_seconds, uri=True, check_same_thread=False)
    # Else one damaged cell would fail a whole query.
    connection.text_factory = lambda data: data.decode(errors="replace")
    add_functions: Any = _first_sqlite_engine().dialect.on_connect()
    add_functions(connection)  # such as REGEXP, as `create_engine` would
    return connection
