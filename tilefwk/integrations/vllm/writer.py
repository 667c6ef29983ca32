"""The plugin's chore for the cache's background thread. No step waits for it, or fails with it."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import StoreError
from tilefwk.base.home import database_url
from tilefwk.integrations.vllm.recorder import Recorder
from tilefwk.integrations.vllm.trial import AutoOrder
from tilefwk.integrations.vllm.wishes import log
from tilefwk.kinds.attention.order.stream import OrderStream
from tilefwk.serving.lookup import TilingCache
from tilefwk.serving.targets import Setup
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.recordings import read_verdicts, save_server
from tilefwk.storage.usage import add_counters

# A write takes the interpreter for some milliseconds. But vLLM kills its engine when it stops, and
# what waits is then lost, so that is kept to a share of the run, and to some seconds.
_UNWRITTEN_SHARE, _WRITE_SECONDS = 0.25, 10.0
_MOST_SAVINGS = 1000  # that wait to be modelled


class Writer:
    def __init__(
        self,
        recorder: Recorder | None,
        auto: AutoOrder | None,
        stream: OrderStream | None,
        layers: int,
        is_busy: Callable[[], bool],
    ) -> None:
        self._recorder, self._auto, self._stream, self._layers = recorder, auto, stream, layers
        self.ordered_steps = 0  # which the engine's thread raises
        self._counted = {"order_steps": 0, "order_swaps": 0}
        self._unwritten: dict[str, float] = defaultdict(float)
        self._savings: deque[tuple[list[int], list[int], int]] = deque(maxlen=_MOST_SAVINGS)
        self._is_busy, self._is_failing = is_busy, False
        self._began_at = self._due_at = monotonic()
        self.cache: TilingCache | None = None
        self.opening = threading.Thread(target=self._open, name="tilefwk-open", daemon=True)
        self.opening.start()

    def note_saving(self, stock_keys: list[int], served_keys: list[int], steps: int) -> None:
        """Takes a decode step in both orders, which stands for so many steps."""
        self._savings.append((stock_keys, served_keys, steps))

    def _open(self) -> None:
        try:
            self.cache = TilingCache(database_url(), False, Setup(AutoFuseConfig()))
            self.cache.add_chore(self._take_turn)
        except Exception as error:  # noqa: BLE001
            log.warning("tilefwk stores nothing of this server: %s", error)
            if self._auto:
                self._auto.learn([])

    def _take_turn(self, database: Database, is_last: bool) -> None:
        """Writes when the server is idle, and else less and less often."""
        recorder, now = self._recorder, monotonic()
        if recorder:
            recorder.gather()
        if not is_last and now < self._due_at and (self._is_busy() or self._is_failing):
            return
        self._due_at = now + min((now - self._began_at) * _UNWRITTEN_SHARE, _WRITE_SECONDS)
        self._count()
        try:
            if self._unwritten or (recorder and recorder.has_backlog):
                self._write(database)
        except StoreError as error:
            if not self._is_failing:
                log.warning("tilefwk keeps this server's recording in memory for now: %s", error)
            self._is_failing = True
            if self._auto:
                self._auto.learn([])

    def _write(self, database: Database) -> None:
        recorder, verdicts = self._recorder, []
        if recorder and self._auto:  # a restart, or another engine, may have a verdict
            self._auto.learn(read_verdicts(database, recorder.server.key))
            verdicts = [each.to_json() for each in self._auto.reached]
        with database.writing(SHORT_WAIT_SECONDS) as connection:
            add_counters(connection, self._unwritten)
            if recorder:
                save_server(connection, replace(recorder.server, verdicts=verdicts))
                recorder.write(connection)
        self._unwritten.clear()
        self._is_failing = False
        if recorder:
            recorder.forget_written()

    def _count(self) -> None:
        if not (stream := self._stream):
            return
        for name, total in (("order_steps", self.ordered_steps), ("order_swaps", stream.swaps)):
            if total > self._counted[name]:
                self._unwritten[name] += total - self._counted[name]
                self._counted[name] = total
        for stock, served, steps in (self._savings.popleft() for _ in range(len(self._savings))):
            saved_us = stream.time_us(stock) - stream.time_us(served)
            self._unwritten["order_saved_us"] += saved_us * steps * self._layers
