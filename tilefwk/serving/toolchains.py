"""Saying so when measured entries are passed over only because of their toolchain tag."""

import logging
from collections import deque

from tilefwk.cache.key import MEASURED, FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.plans.keys import measured_key
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_time_sources

_MOST_WAITING = 5000

log = logging.getLogger(__name__)


class ToolchainCheck:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[str] = deque(maxlen=_MOST_WAITING)
        self._own_tag = ""
        self._has_warned = False

    def add(self, op: Op, target: Target, key: FunctionKey) -> None:
        """An op that was served no measured entry."""
        if not self._has_warned:
            self._own_tag = target.toolchain
            self._waiting.append(measured_key(key, target).problem_hash)

    def check(self) -> None:
        sources = read_time_sources(self._database, list(self._waiting))
        self._waiting.clear()
        stored = {
            tag for timing, _, tag in (t.partition(":") for t in sources) if timing == MEASURED
        }
        if tags := sorted(stored - {self._own_tag}):
            self._has_warned = True
            log.warning(
                "entries measured %s are not served, since this runs %s; %s to use them, "
                "or measure again",
                " or ".join(map(_under, tags[:3])),
                _under(self._own_tag),
                "set TILEFWK_TOOLCHAIN (--toolchain) to that" if tags[-1] else "leave the tag out",
            )


def _under(tag: str) -> str:
    return f"under the toolchain tag {tag!r}" if tag else "with no toolchain tag"
