"""Runs `loops.make_plan` in Python until that has cost about as much as loading numba would."""

import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tilefwk.arithmetic import Integers
from tilefwk.split import loops

# Loading numba and its disk cache takes about 1 s. Compiling takes about 6 s, once an install.
PATIENCE_SECONDS = 1.5
SECONDS_PER_ROW = 3e-6

_lock = threading.Lock()
_compiled: Callable[..., Any] | None = None
_spent_seconds = 0.0


def compile_splitter() -> None:
    """Use the compiled form from now on. Results do not change."""
    global _compiled
    with _lock:
        if _compiled is None:
            _compiled = _compile()


def _compile() -> Callable[..., Any]:
    import numba
    from numba.extending import overload, register_jitable

    overload(loops.zeros)(loops.zeros_compiled)
    for helper in loops.HELPERS:
        register_jitable(error_model="numpy")(helper)
    words = numba.int64[::1]
    signature = words(words, words, *[numba.int64] * 7)
    compiled: Callable[..., Any]
    try:
        compiled = numba.njit(signature, cache=True)(loops.make_plan)
    except Exception:  # noqa: BLE001  # no folder to write to, a full disk or a damaged cache file
        compiled = numba.njit(signature)(loops.make_plan)
    return compiled


def run(problem: Integers, rows: Integers, row_count: int, *settings: int) -> tuple[int, ...]:
    """The words of `loops.make_plan(problem, rows, *settings)`."""
    global _spent_seconds
    if _compiled is None and _spent_seconds + row_count * SECONDS_PER_ROW > PATIENCE_SECONDS:
        compile_splitter()
    if _compiled is not None:
        return tuple(_compiled(problem, rows, *settings).tolist())
    started = time.thread_time()
    plan = loops.make_plan(problem.tolist(), rows.tolist(), *settings)
    _spent_seconds += time.thread_time() - started
    return tuple(plan)


NO_ROWS: Integers = np.zeros(0, np.int64)
