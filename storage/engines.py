"""SQLAlchemy engines for SQLite and PostgreSQL, with the settings that concurrent use needs."""

import os
import sqlite3
import time
from pathlib import Path

from sqlalchemy import URL, Engine, QueuePool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

from tilefwk.errors import InputError, StoreError

_BUSY_TIMEOUT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 5
_URL_FIX = "set TILEFWK_DB to sqlite:///FILE or postgresql://USER@HOST/NAME"


def parse_url(text: str) -> URL:
    """Errors never repeat the text, which may hold a password."""
    try:
        url = make_url(text.replace("postgres://", "postgresql://", 1))
    except (ArgumentError, ValueError):
        raise InputError("the database URL cannot be read", _URL_FIX) from None
    backend = url.get_backend_name()
    if backend == "sqlite" and url.database not in (None, "", ":memory:"):
        path = Path(str(url.database).removeprefix("file:")).expanduser().absolute()
        return url.set(database=str(path))
    if backend == "postgresql":
        if "@" in (url.host or ""):  # the rest of a password, which would be shown as the host
            raise InputError("the database URL has two @", "write an @ in a password as %40")
        return url.set(drivername="postgresql+psycopg") if url.drivername == backend else url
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


def make_engine(url: URL, *, writes: bool) -> Engine:
    if path := sqlite_file(url):
        frozen = is_write_protected(url)
        return create_engine(
            "sqlite://",
            creator=lambda: _sqlite_writer(path) if writes else _sqlite_reader(path, frozen),
            poolclass=QueuePool,
            max_overflow=-1,
        )
    try:
        engine = create_engine(
            url, connect_args={"connect_timeout": _CONNECT_TIMEOUT_SECONDS}, pool_pre_ping=True
        )
    except ImportError:
        raise StoreError(
            "PostgreSQL needs its driver; install tilefwk's `postgres` extra"
        ) from None
    return engine if writes else engine.execution_options(postgresql_readonly=True)


def _sqlite_reader(path: Path, frozen: bool) -> sqlite3.Connection:
    # Reading in WAL mode creates side files, which a protected store must do without.
    immutable = frozen and not Path(f"{path}-wal").exists()
    uri = f"{path.as_uri()}?mode=ro&immutable={int(immutable)}"
    return sqlite3.connect(uri, _BUSY_TIMEOUT_SECONDS, uri=True, check_same_thread=False)


def _sqlite_writer(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(path, _BUSY_TIMEOUT_SECONDS, check_same_thread=False)
    deadline = time.monotonic() + _BUSY_TIMEOUT_SECONDS
    while True:  # on a new file, the switch to WAL fails at once instead of waiting for the lock
        try:
            connection.execute("PRAGMA journal_mode=wal")
            break
        except sqlite3.OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    connection.execute("PRAGMA synchronous=normal")
    return connection
