"""Kernels' results as the store holds them, for the dashboard and `cache list`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, timing_of
from tilefwk.kinds.registry import kind_named, template_for
from tilefwk.report.run_record import stored_result
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.plans.kernel import stored_plan
from tilefwk.serving.plans.keys import problem_of
from tilefwk.serving.plans.results import UNCHECKED, KernelResult
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.runs import RunRecord
from tilefwk.upkeep.states import CURRENT, EntryStates

DAMAGED, ABSENT = "damaged", "absent"


@dataclass(frozen=True)
class ResultRow:
    result: KernelResult
    origin: Fields = field(default_factory=dict)  # its run and file, or its entry's own columns

    def to_json(self) -> Fields:
        return self.result.to_json() | self.origin


def result_rows(database: Database, runs: Sequence[RunRecord], listing: Listing) -> Page[ResultRow]:
    """Read a page of the kernels of some runs."""
    inputs = {run.id: run.input for run in runs}
    page = browsing.result_page(database, list(inputs), listing)
    rows = [
        ResultRow(result, {"run_id": row["run_id"], "input": inputs[row["run_id"]]})
        for row, result in zip(page.rows, _results(database, page.rows), strict=True)
    ]
    return Page(rows, page.total)


def _results(database: Database, rows: Sequence[Fields]) -> list[KernelResult]:
    """Read stored rows back, each graph with its kernels."""
    children = browsing.graph_kernels(database, [row for row in rows if not row["route"]])
    return [stored_result(row, children.get((row["run_id"], row["position"]), ())) for row in rows]


def reported_rows(
    database: Database, hashes: Sequence[str], run_id: int | None = None
) -> dict[str, ResultRow]:
    """Read what one run reported for each kernel, or else the newest run that has it."""
    rows = browsing.newest_results(database, hashes, run_id)
    places: dict[tuple[str, int], list[KernelResult]] = {}
    for row, result in zip(rows, _results(database, rows), strict=True):
        places.setdefault((row["hash"], row["run_id"]), []).append(result)
    return {key: ResultRow(_summed(own), {"run_id": run}) for (key, run), own in places.items()}


def _summed(results: Sequence[KernelResult]) -> KernelResult:
    """Join the places of one kernel, so that its count and its saving are their sums."""
    largest = max(results, key=lambda each: each.saved_us)
    whole = replace(largest, count=sum(each.count for each in results))
    if whole.children or not whole.saved_us:
        return whole
    share = sum(each.saved_us for each in results) / whole.saved_us
    return replace(whole, passed_on=whole.passed_on * share)


def entry_rows(database: Database, listing: Listing) -> Page[ResultRow]:
    page = browsing.entry_page(database, listing)
    return Page(_described(database, page.rows), page.total)


def entry_rows_of(database: Database, hashes: Sequence[str]) -> list[ResultRow]:
    return _described(database, browsing.entry_columns(database, hashes))


def _described(database: Database, rows: list[Fields]) -> list[ResultRow]:
    """Give each entry the result of its newest run: only a run knows counts and profiles."""
    hashes, states = [row["hash"] for row in rows], EntryStates(database)
    entries, alike = read_entries(database, hashes), browsing.same_problem(database, hashes)
    names = browsing.reported_names(database, sorted(set().union(*alike.values())))
    reported, described = reported_rows(database, hashes), []
    for row in rows:
        entry, run = entries.get(row["hash"]), reported.get(row["hash"])
        origin = {name: row[name] for name in ("soc", "timer", "updated_at")}
        origin["state"] = states.of_entry(entry) if isinstance(entry, Entry) else DAMAGED
        is_measured = timing_of(row["timer"]) == MEASURED
        origin["toolchain"] = row["timer"].partition(":")[2] if is_measured else ""
        if run and origin["state"] == CURRENT and _is_of(run.result, row):
            result, origin = run.result, origin | run.origin
        else:
            result = _entry_result(
                row, entry if isinstance(entry, Entry) else None, origin["state"]
            )
        others = set().union(*(names.get(each, ()) for each in alike.get(row["hash"], ())))
        named = replace(result, name=row["name"], other_names=tuple(sorted(others - {row["name"]})))
        described.append(ResultRow(replace(named, index=""), origin))
    held = held_to_devices(database, [row.result for row in described])
    return [ResultRow(result, row.origin) for result, row in zip(held, described, strict=True)]


def held_to_devices(database: Database, results: Sequence[KernelResult]) -> list[KernelResult]:
    """Refute what a device has spoken against since the runs that reported these results."""
    if not (findings := DeviceFindings(database)):
        return list(results)
    hashes = [leaf.hash for each in results for leaf in each.children or [each]]
    states = EntryStates(database)
    # A stale entry's tiling may be of a template that its op no longer has.
    entries = {
        function_hash: entry
        for function_hash, entry in read_entries(database, hashes).items()
        if isinstance(entry, Entry) and states.of_entry(entry) == CURRENT
    }

    def held(result: KernelResult) -> KernelResult:
        if result.children:
            return replace(result, children=tuple(map(held, result.children)))
        entry = entries.get(result.hash)
        note = entry and not result.is_refuted and _refutation(entry, findings)
        return result.refuted(note) if note else result

    return list(map(held, results))


def _refutation(entry: Entry, findings: DeviceFindings) -> str:
    """Say what a device has found against an entry; nothing if it has found nothing."""
    with suppress(DamagedEntryError, InputError):
        op, target = problem_of(entry)
        if op.has_model and not kind_named(op.kind).compose:
            plan = stored_plan(op, target, entry, decode_function(entry.value))
            return findings.judged(plan, target).lost_route
    return ""


def _is_of(result: KernelResult, entry_row: Fields) -> bool:
    """Tell whether a run reported this entry, and not an earlier one or a stand-in for it."""
    times = ("default_us", "time_us")
    is_same = all(math.isclose(getattr(result, name), entry_row[name]) for name in times)
    return result.source in ("tuned", "cache") and (is_same or bool(result.children))


def _entry_result(row: Fields, entry: Entry | None, state: str) -> KernelResult:
    """Describe an entry by its stored times. Only one that lookups serve has a route."""
    own = {
        name: row[name] for name in ("name", "kind", "hash", "default_us", "time_us", "bound_us")
    }
    result = KernelResult(
        **own,
        count=1,
        source="cache",
        timing=timing_of(row["timer"]),
        measured_us=None,
        tiling={},
        baseline="",
        apply="none",
    )
    if entry is None:
        return result
    least, most = entry.gain_range or (None, None)
    gain_range = (least, most) if least and most else None
    caveats = (UNCHECKED,) * entry.is_unchecked
    result = replace(result, tiling=entry.tiling, gain_range=gain_range, caveats=caveats)
    with suppress(DamagedEntryError, InputError):
        op, target = problem_of(entry)
        result = replace(result, shape=op.summary())
        if state == CURRENT and not kind_named(op.kind).compose:
            template = template_for(op, target)
            apply = "none" if entry.is_default else template.apply
            result = replace(result, apply=apply, baseline=template.baseline)
    return result
