"""A named lock among all processes that use one store. It is freed however its holder ends."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError

from tilefwk.storage import engines

_POLL_SECONDS = 0.05


@contextmanager
def taking_turns(url: str, name_hash: str, wait_seconds: float) -> Iterator[None]:
    """Hold the named lock, which only saves work.

    Past the wait, or where no lock can be had, the caller goes ahead.
    """
    parsed = engines.parse_url(url)
    with ExitStack() as held:
        with suppress(OSError, DBAPIError):  # a lock file's timeout is an OSError
            if file := engines.sqlite_file(parsed):
                # Names share 256 files, so that the folder stays small.
                lock = FileLock(Path(f"{file}-locks", name_hash[:2]))
                held.enter_context(lock.acquire(wait_seconds, _POLL_SECONDS))
            else:
                engine = engines.make_engine(parsed, writes=True)
                held.callback(engine.dispose)  # which ends the session, and so its lock
                connection = engine.connect().execution_options(isolation_level="AUTOCOMMIT")
                held.callback(connection.invalidate)
                attempt = select(func.pg_try_advisory_lock(int(name_hash, 16) >> 1))
                deadline = time.monotonic() + wait_seconds
                while not connection.scalar(attempt) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
        yield
