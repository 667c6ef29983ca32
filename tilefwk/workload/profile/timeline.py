"""One device's rows in time, and its wall clock as compute, exposed communication and idling."""

import math
import struct
from array import array
from collections.abc import Sequence
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tilefwk.workload.profile.launches import Launches, RowGroup
from tilefwk.workload.profile.numbers import is_missing
from tilefwk.workload.record import WallClock

_SPREADSHEET_STEP_NS = 10_000  # it keeps 15 digits, and microseconds since 1970 have 16
_EPOCH_NS = 10**18
_ROWS_TO_RULE_OUT_CHANCE = 3
_ROW = struct.Struct("=ddii")  # the start, the duration, the group and the context
_NO_GRAPH = ("", "-1", "4294967295")  # the Model ID of a kernel that was launched on its own
_LEAST_PAUSE_US, _SURE_PAUSE_US = 50_000, 1_000_000
_PAUSE_OVER_USUAL_GAP = 10
_MOST_RARE_GAPS = 2


class Timeline:
    """The rows wait in `file`, so that only one rank's are in memory at a time."""

    def __init__(self, file: IO[bytes], may_be_rounded: bool) -> None:
        self._file = file
        self._unspooled = bytearray()
        self._may_be_rounded = may_be_rounded
        self._origin_ns: int | None = None  # starts count from here, so that a double holds them
        self._contexts: dict[tuple[str, str, str], int] = {}
        self._rows = self._untimed_rows = self._round_rows = 0

    def add(
        self, start_ns: int | None, duration_us: float, group: int, context: tuple[str, str, str]
    ) -> None:
        """Append a row. `context` holds its cells of the step, the stream and the Model ID."""
        self._rows += 1
        if start_ns is None:
            self._untimed_rows += 1
            start_us = math.inf
        else:
            if self._origin_ns is None:
                self._origin_ns = start_ns
            self._round_rows += start_ns % _SPREADSHEET_STEP_NS == 0 and start_ns >= _EPOCH_NS
            start_us = (start_ns - self._origin_ns) / 1000
        context_index = self._contexts.setdefault(context, len(self._contexts))
        self._unspooled += _ROW.pack(start_us, duration_us, group, context_index)

    def spool(self) -> None:
        """Move the rows to the file, once all are added."""
        self._file.write(self._unspooled)
        self._unspooled.clear()

    @property
    def rounded(self) -> bool:
        """Whether a spreadsheet has cut the start times short."""
        timed_rows = self._rows - self._untimed_rows
        return self._may_be_rounded and self._round_rows == timed_rows >= _ROWS_TO_RULE_OUT_CHANCE

    @property
    def recorded_at(self) -> float | None:
        """The first row's start in seconds since 1970, unless the clock counts from a boot."""
        origin_ns = self._origin_ns or 0
        return origin_ns / 1e9 if _EPOCH_NS <= origin_ns < 10 * _EPOCH_NS else None

    @property
    def why_untimed(self) -> str:
        """Why the starts are of no use; empty if they are sound."""
        if self._origin_ns is None:
            return "the profile records no start times"
        if self._untimed_rows:
            return f"the start time is missing in {self._untimed_rows:,} of the rows"
        if self.rounded:
            return "a spreadsheet rounded the start times; use the profiler's original file"
        return ""

    def launches(self, groups: Sequence[RowGroup]) -> Launches:
        self._file.seek(0)
        rows = np.frombuffer(self._file.read(), "=f8,=f8,=i4,=i4")
        rows = rows[np.argsort(rows["f0"], kind="stable")] if not self._untimed_rows else rows
        starts_us = np.full(len(rows), math.inf) if self.why_untimed else rows["f0"]
        contexts = tuple(
            (_label(step), _label(stream), _label(model) not in _NO_GRAPH)
            for step, stream, model in self._contexts
        )
        return Launches(
            tuple(groups),
            array("i", rows["f2"].tobytes()),
            array("d", starts_us.tobytes()),
            array("d", rows["f1"].tobytes()),
            contexts,
            array("i", rows["f3"].tobytes()),
        )


def wall_clock_of(launches: Launches) -> WallClock:
    starts_us = np.asarray(launches.starts_us)
    ends_us = starts_us + np.asarray(launches.durations_us)
    computes = np.array([not each.communicates for each in launches.groups])
    computes = computes[np.asarray(launches.group_indices)]
    compute_us = covered_us(starts_us[computes], ends_us[computes])
    busy_us = covered_us(starts_us, ends_us)
    idle_us = float(ends_us.max() - starts_us[0]) - busy_us
    parts_us = (compute_us, busy_us - compute_us, idle_us)
    return WallClock(*(round(max(part, 0.0), 6) for part in parts_us))


def gaps_us(launches: Launches) -> NDArray[np.float64]:
    """Return the idle time before each launch."""
    starts_us = np.asarray(launches.starts_us)
    reached_us = np.maximum.accumulate(starts_us + np.asarray(launches.durations_us))
    return np.append(0.0, np.maximum(starts_us[1:] - reached_us[:-1], 0.0))


def pauses_in(launches: Launches, steps: int) -> tuple[float, ...]:
    """Return the gaps, longest first, that are too long and too rare to be part of a step."""
    gaps = np.sort(gaps_us(launches))[::-1]
    usual_us = gaps[min(max(_MOST_RARE_GAPS, steps // 4), len(gaps) - 1)]
    least_us = min(max(_LEAST_PAUSE_US, _PAUSE_OVER_USUAL_GAP * usual_us), _SURE_PAUSE_US)
    return tuple(gaps[gaps >= least_us].tolist())


def covered_us(starts: NDArray[np.float64], ends: NDArray[np.float64]) -> float:
    """Return the length of the union of intervals that are sorted by their starts."""
    reached = np.maximum.accumulate(ends)
    uncovered_from = np.maximum(starts, np.concatenate((starts[:1], reached[:-1])))
    return float((reached - uncovered_from).sum())


def _label(cell: str) -> str:
    return "" if is_missing(cell) else cell.strip()
