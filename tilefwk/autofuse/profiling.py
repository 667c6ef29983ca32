"""`att_profiling`: how long the tiler's own stages took in this process. It times no kernel."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import Lock
from time import perf_counter
from typing import NamedTuple

from tilefwk.autofuse.strategy import AutoFuseConfig


class StageTimes(NamedTuple):
    stage: str
    runs: int
    total_us: float
    max_us: float
    min_us: float

    @property
    def average_us(self) -> float:
        return self.total_us / self.runs

    def __str__(self) -> str:
        return (
            f"{self.stage}: count {self.runs}, total {self.total_us:.1f} us, "
            f"max {self.max_us:.1f} us, min {self.min_us:.1f} us, average {self.average_us:.1f} us"
        )


_stages: dict[str, StageTimes] = {}
_lock = Lock()


def take_profile() -> list[StageTimes]:
    """The stages timed since the last call, in the order in which they first ended."""
    with _lock:
        stages = list(_stages.values())
        _stages.clear()
    return stages


def timed(stage: str, config: AutoFuseConfig) -> AbstractContextManager[None]:
    return _timer(stage) if config.att_profiling else nullcontext()


@contextmanager
def _timer(stage: str) -> Iterator[None]:
    start = perf_counter()
    yield
    time_us = (perf_counter() - start) * 1e6
    with _lock:
        old = _stages.get(stage, StageTimes(stage, 0, 0.0, time_us, time_us))
        longest, shortest = max(old.max_us, time_us), min(old.min_us, time_us)
        _stages[stage] = StageTimes(stage, old.runs + 1, old.total_us + time_us, longest, shortest)
