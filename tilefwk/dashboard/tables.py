"""Entries and runs, with what their rows need beside the stored columns."""

from collections.abc import Sequence
from dataclasses import replace

from tilefwk.cache.entry import Entry
from tilefwk.cache.key import timing_of
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.upkeep.states import EntryStates

DAMAGED, ABSENT = "damaged", "absent"


def entry_rows(database: Database, listing: Listing) -> Page:
    page = browsing.entry_page(database, listing)
    return replace(page, rows=_with_state(database, page.rows))


def entry_rows_of(database: Database, hashes: Sequence[str]) -> list[Fields]:
    return _with_state(database, browsing.entry_columns(database, hashes))


def _with_state(database: Database, rows: list[Fields]) -> list[Fields]:
    entries, states = read_entries(database, [row["hash"] for row in rows]), EntryStates(database)
    for row in rows:
        entry = entries.get(row["hash"])
        row |= {"timing": timing_of(row["timer"]), "state": DAMAGED, "gain_range": None}
        if isinstance(entry, Entry):
            row["state"] = states.of_entry(entry)
            row["gain_range"] = entry.simulated_range
    return rows


def run_rows(database: Database, listing: Listing) -> Page:
    page = browsing.run_page(database, listing)
    return replace(page, rows=with_totals(database, page.rows))


def with_totals(database: Database, runs: list[Fields]) -> list[Fields]:
    """`totals` takes the place of a run's own two, which add measured and simulated times up."""
    totals = browsing.run_totals(database, [run["id"] for run in runs])
    rows = []
    for run in runs:
        own = [each for each in totals if each["run_id"] == run["id"]]
        gain_range = run["summary"].get("gain_range") if len(own) == 1 else None
        kept = {name: value for name, value in run.items() if name not in ("default_us", "time_us")}
        rows.append(kept | {"totals": [each | {"gain_range": gain_range} for each in own]})
    return rows
