"""Entries, results and misses, with what their rows need beside the stored columns."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import timing_of
from tilefwk.dashboard.commands import miss_command
from tilefwk.dashboard.graphs import measured_graph
from tilefwk.kinds.registry import parse_op
from tilefwk.serving.plans.gains import gain_of, is_tie, is_worth_measuring
from tilefwk.serving.plans.keys import problem_of
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.upkeep.states import EntryStates

DAMAGED, ABSENT = "damaged", "absent"


def entry_rows(database: Database, listing: Listing) -> Page:
    page = browsing.entry_page(database, listing)
    return replace(page, rows=_described(database, page.rows))


def entry_rows_of(database: Database, hashes: Sequence[str]) -> list[Fields]:
    return _described(database, browsing.entry_columns(database, hashes))


def _described(database: Database, rows: list[Fields]) -> list[Fields]:
    hashes, states = [row["hash"] for row in rows], EntryStates(database)
    entries, alike = read_entries(database, hashes), browsing.same_problem(database, hashes)
    reported = browsing.reported_names(database, sorted(set().union(*alike.values())))
    for row in rows:
        names = set().union(*(reported.get(each, ()) for each in alike.get(row["hash"], ())))
        row |= {"timing": timing_of(row["timer"]), "state": DAMAGED, "gain_range": None}
        row |= {"shape": "", "other_names": sorted(names - {row["name"]})}
        if not isinstance(entry := entries.get(row["hash"]), Entry):
            continue
        row |= {"state": states.of_entry(entry), "gain_range": entry.simulated_range}
        with suppress(DamagedEntryError, InputError):
            row["shape"] = problem_of(entry)[0].summary()
            if graph := measured_graph(database, entry, states):
                row |= {
                    name: vars(graph.result)[name]
                    for name in ("default_us", "time_us", "gain_range")
                }
    return rows


def result_rows(database: Database, run_ids: Sequence[int], listing: Listing) -> Page:
    """A graph's row holds its kernels as `children`."""
    page = browsing.result_page(database, run_ids, listing)
    rows = {(row["run_id"], row["position"]): result_row(row) for row in page.rows}
    for run_id in {run_id for run_id, _ in rows if not listing.search.strip()}:
        positions = [position for own, position in rows if own == run_id]
        for child in browsing.graph_kernels(database, run_id, positions):
            rows[run_id, child["graph_position"]]["children"].append(result_row(child))
    return replace(page, rows=list(rows.values()))


def result_row(row: Fields) -> Fields:
    """With the fields of `KernelResult`. Format 1 stored no verdict, but all that makes one."""
    verdict = row.pop("verdict") or {
        "gain": gain_of(row["default_us"], row["time_us"]),
        "is_tie": is_tie(row["default_us"], row["time_us"], row["gain_range"]),
        "is_worth_measuring": is_worth_measuring(row["gain_range"]),
        "is_refuted": False,
        "apply_note": "",
    }
    return row | verdict | {"other_names": row["other_names"].splitlines(), "children": []}


def miss_rows(database: Database, listing: Listing) -> Page:
    page = browsing.miss_page(database, listing)
    for row in page.rows:
        row |= {"shape": "", "command": None}
        with suppress(InputError, KeyError, TypeError, ValueError):  # damaged, or of another kind
            op = parse_op(row["request"]["op"])
            row["shape"] = op.summary()
            row["command"] = miss_command(op, row["request"]["target"], row["hash"])
    return page
