"""The database as a serving process reads it: no read waits long for a lock or for a server."""

import threading
from concurrent.futures import Future, TimeoutError
from functools import cached_property
from typing import Any

from sqlalchemy import Engine, Executable, Row, event

from tilefwk.storage import engines
from tilefwk.storage.database import Database

READ_TIMEOUT_SECONDS = 2.0
_SERVER_LOCK_MS = 50  # no writer of ours blocks a reader; a migration or a VACUUM FULL does


class DatabaseWithTimeouts(Database):
    background_thread: threading.Thread | None = None  # nobody waits for this one's reads

    def rows(self, query: Executable, parameters: dict[str, Any] | None = None) -> list[Row[Any]]:
        read = super().rows
        if self._file or threading.current_thread() is self.background_thread:
            return read(query, parameters)
        # A server may keep its connections open and answer nothing, which no driver setting ends.
        answer: Future[list[Row[Any]]] = Future()

        def ask() -> None:
            try:
                answer.set_result(read(query, parameters))
            except Exception as error:  # noqa: BLE001  # raised below, in the caller's thread
                answer.set_exception(error)

        threading.Thread(target=ask, name="tilefwk-read", daemon=True).start()
        try:
            return answer.result(READ_TIMEOUT_SECONDS)
        except TimeoutError:
            raise self._failure("the connection has stopped answering") from None

    def _upgraded_copy(self) -> Engine | None:
        """Leave it to the background to copy an older store again, which takes a while."""
        copy = self._copy
        is_background = threading.current_thread() is self.background_thread
        return copy[1] if copy and not is_background else super()._upgraded_copy()

    @cached_property
    def _reader(self) -> Engine:
        engine = engines.make_engine(self._url, writes=False, wait_seconds=READ_TIMEOUT_SECONDS)
        if not self._file:
            setting = f"SET LOCAL lock_timeout = {_SERVER_LOCK_MS}"
            event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(setting))
        return engine


class EmptyDatabase(Database):
    """Stands in for a store that has never answered."""

    def rows(self, query: Executable, parameters: dict[str, Any] | None = None) -> list[Row[Any]]:
        return []
