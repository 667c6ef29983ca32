"""Saying so when measured entries are passed over only because of their toolchain tag."""

import logging
from collections import deque

from tilefwk.cache.key import MEASURED, FunctionKey, timing_of
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import measured_key
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_sources_of
from tilefwk.storage.time_sources import read_time_sources

_MOST_WAITING = 5000

log = logging.getLogger(__name__)


class ToolchainCheck:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[tuple[FunctionKey, Target]] = deque(maxlen=_MOST_WAITING)
        self._has_warned = False

    def add(self, key: FunctionKey, target: Target) -> None:
        """Note the key of an op that was served no measured entry."""
        if not self._has_warned:
            self._waiting.append((key, target))

    def check(self) -> None:
        if not self._waiting:
            return
        own_tag = self._waiting[0][1].toolchain
        if others := _tags(read_time_sources(self._database)) - {own_tag}:
            problems = [measured_key(*each).problem_hash for each in self._waiting]
            others &= _tags(read_sources_of(self._database, problems))
        self._waiting.clear()
        if tags := sorted(others):
            self._has_warned = True
            log.warning(
                "entries measured %s are not served, since this runs %s; %s to use them, "
                "or measure again",
                " or ".join(map(_under, tags[:3])),
                _under(own_tag),
                "set TILEFWK_TOOLCHAIN (--toolchain) to that" if tags[-1] else "leave the tag out",
            )


def _under(tag: str) -> str:
    return f"under the toolchain tag {tag!r}" if tag else "with no toolchain tag"


def _tags(time_sources: set[str]) -> set[str]:
    return {each.partition(":")[2] for each in time_sources if timing_of(each) == MEASURED}
