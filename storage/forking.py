"""No connection crosses a fork.

A child inherits SQLite's record of the locks that its parent holds, but not the locks. It would
then write to a log that the parent has deleted, and corrupt the file.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from sqlalchemy import Pool

_LONGEST_WAIT_SECONDS = 60.0  # a server that has stopped answering must not hold a fork for ever


class _Gate:
    """Open to any number of threads, or to one fork."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.depths: Counter[int] = Counter()  # of the threads inside
        self.waiting_forks = 0

    def before_fork(self) -> None:
        self.changed.acquire()
        self.waiting_forks += 1
        own = {threading.get_ident()}
        self.changed.wait_for(lambda: self.depths.keys() <= own, _LONGEST_WAIT_SECONDS)
        # Writers go last: only they can fold SQLite's log back into the file.
        for pool, _ in sorted(_pools.items(), key=lambda item: item[1]):
            pool.dispose()

    def after_fork_in_parent(self) -> None:
        self.waiting_forks -= 1
        self.changed.notify_all()
        self.changed.release()

    def after_fork_in_child(self) -> None:
        own = threading.get_ident()
        self.changed, self.waiting_forks = threading.Condition(), 0
        self.depths = +Counter({own: self.depths[own]})


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Another thread's fork waits for the end of this block."""
    own = threading.get_ident()
    with _gate.changed:
        _gate.changed.wait_for(lambda: own in _gate.depths or not _gate.waiting_forks)
        _gate.depths[own] += 1
    try:
        yield
    finally:
        with _gate.changed:
            _gate.depths[own] -= 1
            if not _gate.depths[own]:
                del _gate.depths[own]
                _gate.changed.notify_all()


def empty_before_forks(pool: Pool, *, writes: bool) -> None:
    """Each process then opens connections of its own, when it next needs one."""
    _pools[pool] = writes


_gate = _Gate()
_pools: WeakKeyDictionary[Pool, bool] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_gate.before_fork,
        after_in_parent=_gate.after_fork_in_parent,
        after_in_child=_gate.after_fork_in_child,
    )
