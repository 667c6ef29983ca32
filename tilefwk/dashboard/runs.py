"""Runs as the pages show them: with their totals, what went wrong, and a schedule's tunes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database
from tilefwk.storage.runs import RunRecord
from tilefwk.storage.schedule_runs import command_of, tunes_before, tunes_within

_MOST_NAMES = 3


def run_rows(database: Database, listing: Listing) -> Page:
    found, total = browsing.run_page(database, listing)
    return Page(with_totals(database, found), total)


def run_fields(run: RunRecord) -> Fields:
    """The profile that a schedule keeps for its next comparison is no result."""
    summary = {name: value for name, value in run.summary.items() if name != "newest_profile"}
    return vars(run) | {"summary": summary, "problems": list(_problems(summary))}


def with_totals(database: Database, runs: Sequence[RunRecord]) -> list[Fields]:
    """`totals` takes the place of a run's own two, which add measured and simulated times up."""
    totals = browsing.run_totals(database, [run.id for run in runs])
    rows = []
    for run in runs:
        own = [each for each in totals if each["run_id"] == run.id]
        summary = run.summary  # format 1 kept the range of the whole only
        ranges = summary.get("gain_ranges") or {summary.get("timing"): summary.get("gain_range")}
        row = run_fields(run)
        del row["default_us"], row["time_us"]
        row["totals"] = [each | {"gain_range": ranges.get(each["timing"])} for each in own]
        rows.append(row)
    return rows


def schedule_name(run: RunRecord) -> str | None:
    prefix = command_of("")
    return run.command.removeprefix(prefix) if run.command.startswith(prefix) else None


def tunes_of(database: Database, run: RunRecord) -> list[RunRecord]:
    """Of a schedule's run: those that it started, then the last of each unchanged file."""
    if not schedule_name(run):
        return []
    rows = run.summary.get("rows", ())
    unchanged = [row["file"] for row in rows if row.get("change") == "unchanged"]
    paths = [str(PurePath(run.input, name)) for name in unchanged] + [run.input] * bool(unchanged)
    return [*reversed(tunes_within(database, run)), *tunes_before(database, run.id, paths)]


def result_run_ids(database: Database, run: RunRecord) -> list[int]:
    return [run.id, *(tune.id for tune in tunes_of(database, run))]


def _problems(summary: Mapping[str, Any]) -> Iterator[str]:
    """What failed, whether or not the run went on to its end. Each reason stands once."""
    subjects = defaultdict(list)
    for row in summary.get("rows", ()):
        if row.get("problem"):
            subjects[row["problem"]].append(row.get("file") or row.get("kernel") or row.get("name"))
    device = summary.get("device") or {}
    failed = {each["kernel"] for each in device.get("failures", ())}
    for kernel, reason in device.get("unmeasured", {}).items():
        if kernel in failed:  # the others lay beyond the budget
            subjects[f"not measured, as {reason}"].append(kernel)
    for name, reason in device.get("set_aside", {}).items():
        subjects[f"set aside ({reason})"].append(f"device {name}")
    for reason, names in subjects.items():
        more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        subject = ", ".join(map(str, names[:_MOST_NAMES])) + more
        _, is_named, rest = reason.partition(f"/{subject}")  # a reader's error starts with the path
        yield subject + (rest if is_named and reason.startswith("/") else f": {reason}")
