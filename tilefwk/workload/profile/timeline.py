"""A profile's rows in time, and its wall clock as compute, exposed communication and idling."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilefwk.workload.profile.launches import Launches, RowGroup
from tilefwk.workload.profile.numbers import is_missing
from tilefwk.workload.record import WallClock

_SPREADSHEET_STEP_NS = 10_000  # it keeps 15 digits, and microseconds since 1970 have 16
_EPOCH_NS = 10**18
_ROWS_TO_RULE_OUT_CHANCE = 3


class Timeline:
    def __init__(self, may_be_rounded: bool) -> None:
        self._may_be_rounded = may_be_rounded
        self._origin_ns: int | None = None
        self._starts_us = array("d")  # since the origin, so a double holds them
        self._durations_us = array("d")
        self._groups = array("i")
        self._context_indices = array("i")
        self._contexts: dict[tuple[str, str], int] = {}
        self._untimed_rows = 0
        self._round_rows = 0

    def add(
        self, start_ns: int | None, duration_us: float, group: int, context: tuple[str, str]
    ) -> None:
        """`context` is the step and the stream."""
        self._durations_us.append(duration_us)
        self._groups.append(group)
        self._context_indices.append(self._contexts.setdefault(context, len(self._contexts)))
        if start_ns is None:
            self._untimed_rows += 1
            self._starts_us.append(math.inf)
            return
        if self._origin_ns is None:
            self._origin_ns = start_ns
        self._round_rows += start_ns % _SPREADSHEET_STEP_NS == 0 and start_ns >= _EPOCH_NS
        self._starts_us.append((start_ns - self._origin_ns) / 1000)

    @property
    def rounded(self) -> bool:
        """Whether a spreadsheet has cut the start times short."""
        timed_rows = len(self._starts_us) - self._untimed_rows
        return self._may_be_rounded and self._round_rows == timed_rows >= _ROWS_TO_RULE_OUT_CHANCE

    def launches(self, groups: Sequence[RowGroup]) -> Launches:
        starts_us = self._starts_us
        if self.rounded or self._untimed_rows:
            starts_us = array("d", [math.inf]) * len(starts_us)
        contexts = tuple((_label(step), _label(stream)) for step, stream in self._contexts)
        return Launches(
            tuple(groups),
            self._groups,
            starts_us,
            self._durations_us,
            contexts,
            self._context_indices,
        )

    def split(self, groups: Sequence[RowGroup]) -> tuple[WallClock | None, str]:
        """The split, or the reason why there is none."""
        if self._origin_ns is None:
            return None, "the profile records no start times"
        if self._untimed_rows:
            return None, f"the start time is missing in {self._untimed_rows:,} of the rows"
        if self.rounded:
            return None, "a spreadsheet rounded the start times; use the profiler's original file"
        order = np.argsort(self._starts_us)
        starts = np.asarray(self._starts_us)[order]
        ends = starts + np.asarray(self._durations_us)[order]
        computes = np.array([not each.communicates for each in groups])[self._groups][order]
        compute_us = _covered_us(starts[computes], ends[computes])
        busy_us = _covered_us(starts, ends)
        idle_us = float(ends.max() - starts[0]) - busy_us
        parts_us = (compute_us, busy_us - compute_us, idle_us)
        return WallClock(*(round(max(part, 0.0), 6) for part in parts_us)), ""


def _label(cell: str) -> str:
    return "" if is_missing(cell) else cell.strip()


def _covered_us(starts: NDArray[np.float64], ends: NDArray[np.float64]) -> float:
    """The length of the union of intervals that are sorted by their starts."""
    reached = np.maximum.accumulate(ends)
    uncovered_from = np.maximum(starts, np.concatenate((starts[:1], reached[:-1])))
    return float((reached - uncovered_from).sum())
