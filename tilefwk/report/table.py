"""The one table of kernels: its columns and its legend, for the terminal and for every page."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilefwk.report.text import (
    gain_text,
    printable,
    range_text,
    ratio_text,
    stand_in_note,
    table_of,
    tiling_text,
    time_text,
)
from tilefwk.serving.plans.kernel import UNCHANGED
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.serving.plans.routes import ROUTES

if TYPE_CHECKING:
    from rich.table import Table

_LONGEST_NAME = 60
_MOST_ARTIFACT_ROWS = 200  # the store has them all


@dataclass(frozen=True)
class Column:
    heading: str
    text: Callable[[KernelResult], str]  # empty where the row has nothing to say
    is_figure: bool = True


def _time(time_us: float | None) -> str:
    return time_text(time_us) if time_us else ""


def _if_changed(text: Callable[[KernelResult], str]) -> Callable[[KernelResult], str]:
    return lambda row: text(row) if row.is_timed and row.source not in UNCHANGED else ""


def _default(row: KernelResult) -> str:
    return time_text(row.default_us) + "*" * (row.baseline == "stand-in") if row.is_timed else ""


def _busiest(row: KernelResult) -> str:
    pipe = row.busiest_pipe
    return f"{pipe.name} {pipe.share:.0%}" if pipe else row.bottleneck or ""


COLUMNS = {
    "index": Column("#", lambda row: row.index, False),
    "name": Column("kernel", lambda row: row.name[:_LONGEST_NAME], False),
    "count": Column("count", lambda row: f"{row.count:,}"),
    "measured_us": Column("profile", lambda row: _time(row.measured_us)),
    "default_us": Column("default", _default),
    "time_us": Column("chosen", _if_changed(lambda row: time_text(row.time_us))),
    "gain": Column("gain", _if_changed(gain_text)),
    "gain_range": Column("range", lambda row: range_text(row.gain_range)),
    "saved_us": Column("saved", lambda row: _time(row.saved_us)),
    "total_us": Column("total", lambda row: _time(row.total_us)),
    "kind": Column("kind", lambda row: row.kind, False),
    "roofline": Column(
        "roofline", lambda row: ratio_text(row.time_us, row.bound_us) if row.bound_us else ""
    ),
    "headroom_us": Column("headroom", lambda row: _time(row.headroom_us)),
    "busiest": Column("bound by", _busiest, False),
    "timing": Column("timing", lambda row: row.timing, False),
    "source": Column("source", lambda row: row.source, False),
    "apply": Column("apply", _if_changed(lambda row: row.route), False),
    "executed": Column("in NumPy", lambda row: row.executed or "", False),
}
"""By the key that also sorts a run's table on the dashboard."""

RESULT_COLUMNS = (
    *("index", "name", "count", "measured_us", "default_us", "time_us", "gain", "gain_range"),
    *("saved_us", "roofline", "timing", "source", "apply", "executed"),
)
FLAT_NAMES = (
    *("index", "hash", "name", "graph", "step", "kind", "shape", "count", "source", "timing"),
    *("baseline", "measured_us", "default_us", "time_us", "bound_us", "gain", "range"),
    *("saved_us", "apply", "tiling", "caveats"),
)
# A narrow terminal loses these, in this order.
_SPARE = ("gain_range", "roofline", "measured_us", "count", "busiest", "saved_us")


def by_headroom(rows: Sequence[KernelResult]) -> list[KernelResult]:
    """Sort by headroom. Profiled kernels come first, since theirs is measured."""
    return sorted(rows, key=lambda row: (row.measured_us is None, -(row.headroom_us or 0.0)))


def cells(row: KernelResult, keys: Sequence[str]) -> dict[str, str]:
    return {key: COLUMNS[key].text(row) for key in keys}


def cell_classes(keys: Sequence[str]) -> dict[str, str]:
    """Give the classes of each column's cells in a page."""
    return {key: f"{key} {'figure' * COLUMNS[key].is_figure}" for key in keys}


def filled_columns(rows: Sequence[KernelResult], keys: Sequence[str] = RESULT_COLUMNS) -> list[str]:
    """List those of the columns in which some row has something to say."""
    return [key for key in keys if any(COLUMNS[key].text(row) for row in rows)]


def terminal_columns(rows: Sequence[KernelResult], keys: Sequence[str]) -> list[str]:
    """Leave out also what the heading or the legend says once for all rows."""
    sources = {row.source for row in rows}
    is_plain = {
        "timing": len({row.timing for row in rows}) == 1,
        "source": sources <= {"tuned", "cache"} or sources == {"default"},
    }
    return [key for key in filled_columns(rows, keys) if not is_plain.get(key)]


def kernel_table(
    rows: Sequence[KernelResult], keys: Sequence[str], more: Sequence[Mapping[str, str]] = ()
) -> "Table":
    """Draw the table for a terminal. `more` has further cells for each row."""
    headers = {key: ">" * each.is_figure + each.heading for key, each in COLUMNS.items()}
    texts = [
        {headers[key]: text for key, text in cells(row, keys).items()} | dict(own)
        for row, own in zip(rows, more or [{}] * len(rows), strict=True)
    ]
    return table_of(texts, spare=[headers[key] for key in _SPARE])


def marks(rows: Sequence[KernelResult]) -> Iterator[str]:
    """Say what a reader needs in order not to misread these rows."""
    timings = {row.timing for row in rows}
    yield f"Times are us a launch{f', {timings.pop()}' if len(timings) == 1 else ''}."
    stand_ins = (row for row in rows if row.baseline == "stand-in" and row.is_timed)
    yield from sorted({f"*: {stand_in_note(row.kind)}" for row in stand_ins})
    if any(row.is_worth_measuring for row in rows):
        yield "?: worth measuring, since the range reaches both 1 and a large gain."
    if any(row.source == "fixed" for row in rows):
        yield "fixed: nothing to tune."


def legend(rows: Sequence[KernelResult], keys: Sequence[str]) -> Iterator[str]:
    """Explain the marks, the columns and the words of these rows."""
    yield from marks(rows)
    meanings = {
        "measured_us": "one launch of the stock kernel, measured; it is the base of no gain",
        "gain_range": "the gain under other plausible constants of the cost model",
        "saved_us": "over all launches, if the route is taken",
        "total_us": "all launches at the default tiling",
        "roofline": "the chosen tiling's time over the chip's limit",
        "headroom_us": "count x (time - roofline), the most that any change could save; "
        "by the profile where there is one",
        "busiest": "the profiler's busiest pipe and its share, else the simulation's largest cost",
    }
    yield from (f"{COLUMNS[key].heading}: {meanings[key]}." for key in keys if key in meanings)
    if any(row.children for row in rows):
        yield "A graph's row sums up those of its kernels, whose # starts with its own."
    if any(row.source == "pinned" for row in rows):
        yield "pinned: at the tiling that the workload pins, which is never searched."
    if any(row.source == "neighbor" for row in rows):
        yield "neighbor: not tuned; it borrows from a similar shape."
    if any(row.is_tie and row.source not in UNCHANGED for row in rows):
        yield "tie: within the noise (under 3%, or the range reaches 1); nothing worth applying."
    routes = {row.route for row in rows}
    yield from (f"{name}: {route.how}." for name, route in ROUTES.items() if name in routes)


def flat_row(row: KernelResult) -> dict[str, Any]:
    """Give a row as plain values, for a CSV file or Prefect's table."""
    fields = row.to_json() | {
        "gain": gain_text(row),
        "range": range_text(row.gain_range),
        "apply": row.route,
        "tiling": tiling_text(row.tiling),
        "caveats": " ".join([*row.caveats, *[row.apply_note] * row.is_refuted, *row.assumed]),
    }
    return {name: fields[name] for name in FLAT_NAMES}


def artifact_rows(report: Report) -> list[dict[str, Any]]:
    return [
        {"kernel": printable(row.name)}
        | {
            name: round(value, 2) if isinstance(value, float) else printable(str(value))
            for name, value in flat_row(row).items()
            if name != "name" and value is not None
        }
        for row in report.rows[:_MOST_ARTIFACT_ROWS]
    ]
