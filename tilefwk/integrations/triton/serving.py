"""Which config a key is launched with, under each mode of TILEFWK_AUTOTUNE."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError, MissError, StoreError, suggest
from tilefwk.base.home import database_url
from tilefwk.integrations.triton.failures import is_compile_failure, reason_of
from tilefwk.integrations.triton.launch import Launch, config_keywords
from tilefwk.integrations.triton.problem import KeyedLaunch
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.index import Index
from tilefwk.serving.lookup import TilingCache
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.keys import function_key, measurements_hash
from tilefwk.serving.targets import Setup
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import read_measurements

TUNE, LOOKUP, STRICT = MODES = "tune", "lookup", "strict"
_RETRY_SECONDS = 10.0

T = TypeVar("T")

log = logging.getLogger(__name__)


def read_mode() -> str:
    mode = os.environ.get("TILEFWK_AUTOTUNE", "").strip().lower() or TUNE
    if mode not in MODES:
        raise InputError(f"unknown mode {mode[:60]!r}", suggest(mode, MODES), "TILEFWK_AUTOTUNE")
    return mode


class _Store:
    """One for all kernels of a process. One that cannot be read is left alone for a while."""

    def __init__(self, url: str, toolchain: str) -> None:
        self._database = Database(url)
        self._open = partial(TilingCache, url, False, Setup(AutoFuseConfig(), None, toolchain))
        self._failed_at: float | None = None
        self.cache: TilingCache | None = None

    @cached_property
    def index(self) -> Index:
        """It reads every wrong result of the store, which is too much to do for each key."""
        return Index(self._database)

    def open_cache(self) -> TilingCache | None:
        self.cache = self.cache or self.read(lambda _: self._open())
        return self.cache

    def read(self, reader: Callable[[Database], T]) -> T | None:
        if self._failed_at is not None and time.monotonic() - self._failed_at < _RETRY_SECONDS:
            return None
        try:
            return reader(self._database)
        except StoreError as error:
            if self._failed_at is None:
                log.warning("no stored config can be served: %s", error)
            self._failed_at = time.monotonic()
            return None


_store_at = cache(_Store)


class Choice:
    """The config of one key, and what a launch gets from it."""

    def __init__(self, problem: KeyedLaunch) -> None:
        self._problem, self._op, self._chip = problem, problem.op, problem.target.chip
        self._store = _store_at(database_url(), problem.target.toolchain)
        self._plan: Plan | None = None
        self._winner: int | None = None
        self._has_stand_in = False
        self._uncompiled: dict[int, str] = {}  # a failure takes the compiler a second each time
        self._idle_sizes: set[str] = set()
        self.is_settled = False  # then `update` is not needed any more
        self._take(0)

    def update(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before a launch. In a server, this counts it, queues a miss, and finds a new winner."""
        mode = LOOKUP if self._winner is not None else read_mode()
        if mode == TUNE or len(self._problem.configs) == 1:
            self._settle(Launch(self._problem.tuner.fn, args, kwargs), mode)
            return
        cache = self._store.cache or self._store.open_cache()
        plan = cache.lookup(self._op, self._chip) if cache else None
        if plan is not self._plan:
            self._follow(plan)
        if self._winner is None:
            self._miss(Launch(self._problem.tuner.fn, args, kwargs), mode)

    def launch_another(self, error: Exception, launch: Launch) -> Any:
        """After a failed launch: the first other config that compiles, which then stays."""
        if not is_compile_failure(error) or len(self._problem.configs) == 1:
            raise error
        failed, problem = self._position, self._problem
        reasons, tried = self._stored_failures() | {failed: reason_of(error)}, [failed]
        while (position := self._first_not_out(reasons, launch)) is not None:
            try:
                result = launch.serve(problem.configs[position])
            except Exception as another:
                if not is_compile_failure(another):
                    raise
                reasons[position] = reason_of(another)
                tried.append(position)
                continue
            names = problem.name_of(failed), reasons[failed], problem.name_of(position)
            log.warning("%s: %s is out (%s), so %s is served", self._op.label, *names)
            self._uncompiled |= {at: reasons[at] for at in tried}
            self._take(position)
            problem.tuner.best_config = self.config
            return result
        raise problem.all_out_error(reasons) from error

    def _take(self, position: int) -> None:
        self._position, self.config = position, self._problem.configs[position]
        self.keywords = config_keywords(self._problem.tuner.fn, self.config)
        # Libraries read the choices from Triton's own table.
        self._problem.tuner.cache[(*self._op.key.values(), *self._op.dtypes.values())] = self.config

    def _settle(self, launch: Launch, mode: str) -> None:
        # These need torch, which a process that only checks its kernels may lack.
        from tilefwk.integrations.triton.judging import NoOutputError, check_failure
        from tilefwk.integrations.triton.recorded import sizes_digest

        problem, position = self._problem, 0
        is_alone = len(problem.configs) == 1  # there is nothing to choose, and so nothing to store
        with problem.tuner.lock:
            if self.is_settled or (self._idle_sizes and sizes_digest(launch) in self._idle_sizes):
                return
            stored = None if is_alone else self._store.read(self._stored_plan)
            failure = None
            if stored:
                position = problem.position_of(stored.tiling)
            if (stored or is_alone) and problem.tuner.check and mode == TUNE:
                failure = check_failure(problem, launch, position)
            if is_alone and failure:
                raise problem.all_out_error({0: failure})
            try:
                self._take(position if is_alone or (stored and not failure) else self._tune(launch))
                self.is_settled = True
            except NoOutputError as idle:  # a launch of other sizes tunes it
                log.warning("%s", idle)
                self._idle_sizes.add(sizes_digest(launch))
                self._take(idle.position)

    def _stored_plan(self, database: Database) -> KernelPlan | None:
        target, entries = self._problem.target, EntryReader(database, index=self._store.index)
        return entries.stored(self._op, target, function_key(self._op, target))

    def _tune(self, launch: Launch) -> int:
        from tilefwk.integrations.triton.tuning import tuned_winner, unstored_winner

        started = time.monotonic()
        try:
            position = tuned_winner(self._problem, launch)
        except StoreError as error:
            log.warning("%s is tuned for this process alone: %s", self._op.label, error)
            position = unstored_winner(self._problem, launch)
        config = self._problem.configs[position]
        self._problem.tuner.after_tuning(config, launch, time.monotonic() - started)
        return position

    def _follow(self, plan: Plan | None) -> None:
        self._plan, self._has_stand_in, winner = plan, False, None
        if isinstance(plan, KernelPlan) and plan.entry:
            winner = self._problem.position_of(plan.tiling)
            if winner != self._winner:
                self._take(winner)
        self._winner = winner

    def _miss(self, launch: Launch, mode: str) -> None:
        if not self._op.arguments:  # the queue reads them later, from its own thread
            from tilefwk.integrations.triton.recorded import record_of

            self._op.arguments.update(record_of(launch, self._problem.configs))
        if mode == STRICT:
            raise MissError(
                f"{self._op.label} was never tuned for {self._chip.name}; run it once with "
                "TILEFWK_AUTOTUNE=tune, or let a `misses` schedule tune it"
            )
        if not self._has_stand_in:
            reasons = self._stored_failures() | self._uncompiled
            if (position := self._first_not_out(reasons, launch)) is None:
                raise self._problem.all_out_error(reasons)
            self._take(position)
            self._has_stand_in = True

    def _stored_failures(self) -> dict[int, str]:
        """The wrong results that a tune has found. Whether a config compiles, its launch shows."""
        stored_under = measurements_hash(self._op, self._problem.target)
        failures = {}
        for each in self._store.read(lambda store: read_measurements(store, stored_under)) or ():
            if each.is_wrong:
                with suppress(ValueError):  # a config of another list
                    failures[self._problem.position_of(each.tiling)] = str(each.failure)
        return failures

    def _first_not_out(self, reasons: dict[int, str], launch: Launch) -> int | None:
        for position in range(len(self._problem.configs)):
            if position not in reasons:
                if not (overflow := self._problem.overflow_of(position, launch)):
                    return position
                reasons[position] = overflow
        return None
