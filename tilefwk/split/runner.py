"""Runs loops in Python until that has cost about as much as loading numba would."""

import os
import threading
import time
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar

import numpy as np

from tilefwk.split import loops

# Loading numba and its disk cache takes about 0.5 s. Compiling takes 10 s, once an install.
PATIENCE_SECONDS = 0.6
BACKGROUND_PATIENCE_SECONDS = 0.1  # shorter, since nobody waits for that compilation
SECONDS_PER_ROW = 3e-6
_OPTIONS = {"error_model": "numpy", "forceinline": True}  # a helper compiles anew for any others

Result = TypeVar("Result")

_lock = threading.Lock()
_registered: set[Callable[..., Any]] = set()
_run_in_python: dict["Loop", Sequence[Any]] = {}  # with arguments, for their types
_spent_seconds = 0.0
_may_stall = ContextVar("may_stall", default=True)
_patience: ContextVar[float] = ContextVar("patience_seconds")
if hasattr(os, "register_at_fork"):  # else a child would inherit a half-loaded numba
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compile_splitter() -> None:
    """Compile the loops that have run so far, and the others at their first call.

    Results do not change.
    """
    global _spent_seconds
    _spent_seconds = float("inf")
    for loop, arguments in list(_run_in_python.items()):
        loop.compile(arguments)


@contextmanager
def followed_by(repeats: int) -> Iterator[None]:
    """Mark work of which more is to come, so that numba is loaded as soon as that will pay."""
    token = _patience.set(min(_spent_seconds + PATIENCE_SECONDS / (repeats + 1), PATIENCE_SECONDS))
    try:
        yield
    finally:
        _patience.reset(token)


def without_stalls(work: Callable[..., Result], *arguments: Any) -> Result:
    """Run a server's call. Loops go on in Python while another thread compiles them."""
    token = _may_stall.set(False)
    try:
        return work(*arguments)
    finally:
        _may_stall.reset(token)


def _bisect_compiled(values, value, low, high):  # type: ignore[no-untyped-def]  # as for `zeros`
    return lambda values, value, low, high: (
        low + np.searchsorted(np.frombuffer(values, np.int64)[low:high], value)
    )


class Loop:
    """A function in the style of `loops.py`, and the helpers that it calls beside those there."""

    def __init__(
        self, entry: Callable[..., Any], helpers: Sequence[Callable[..., Any]] = ()
    ) -> None:
        self.entry, self.helpers = entry, (*loops.HELPERS, *helpers)
        self.compiled: Any = None
        self._compiler: threading.Thread | None = None

    def __call__(self, row_count: int, *arguments: Any) -> Any:
        """Words go in as arrays, and come out as lists or arrays."""
        global _spent_seconds
        may_stall = _may_stall.get()
        if self.compiled and not may_stall:
            return self.compiled(*arguments)
        own_seconds = row_count * SECONDS_PER_ROW
        if may_stall or own_seconds > PATIENCE_SECONDS:  # then Python would be the longer wait
            if _spent_seconds + own_seconds > _patience.get(PATIENCE_SECONDS):
                return (self.compiled or self.compile(arguments))(*arguments)
        elif _spent_seconds > BACKGROUND_PATIENCE_SECONDS:
            self._compile_in_background(arguments)
        _run_in_python[self] = arguments
        started = time.thread_time()
        result = self.entry(*(a.tolist() if isinstance(a, np.ndarray) else a for a in arguments))
        _spent_seconds += time.thread_time() - started
        return result

    def _compile_in_background(self, arguments: Sequence[Any]) -> None:
        if not (self._compiler and self._compiler.is_alive()):
            self._compiler = threading.Thread(target=self.compile, args=[arguments], daemon=False)
            self._compiler.start()

    def compile(self, arguments: Sequence[Any]) -> Any:
        global _spent_seconds
        _spent_seconds += PATIENCE_SECONDS  # with numba loaded, the other loops come cheap
        with _lock:
            _run_in_python.pop(self, None)
            if self.compiled:
                return self.compiled
            import numba
            from numba.extending import overload, register_jitable

            if not _registered:
                overload(loops.zeros)(loops.zeros_compiled)
                overload(bisect_left)(_bisect_compiled)
            for helper in set(self.helpers) - _registered:
                register_jitable(**_OPTIONS)(helper)
                _registered.add(helper)
            compiler = partial(numba.njit, tuple(map(numba.typeof, arguments)), **_OPTIONS)
            try:
                self.compiled = compiler(cache=True)(self._named_after_sources())
            except Exception:  # noqa: BLE001  # no folder to write to, a full disk or a damaged cache
                self.compiled = compiler()(self.entry)
        return self.compiled

    def _named_after_sources(self) -> Callable[..., Any]:
        """numba's disk cache goes by name, and notices no edit to a helper's file."""
        files = sorted({helper.__code__.co_filename for helper in self.helpers})
        digest = zlib.crc32(b"".join(Path(file).read_bytes() for file in files))
        named = FunctionType(self.entry.__code__, self.entry.__globals__)
        named.__qualname__ = f"{self.entry.__qualname__}_{digest:08x}"
        return named
