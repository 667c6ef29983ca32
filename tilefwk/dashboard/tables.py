"""Entries and runs, with what their rows need beside the stored columns."""

from dataclasses import replace

from tilefwk.serving.verification import is_stale, live_timers
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database


def entry_rows(database: Database, listing: Listing) -> Page:
    page, timers = browsing.entry_page(database, listing), live_timers()
    rows = [
        row | {"timing": row["timer"].partition(":")[0], "stale": is_stale(row["timer"], timers)}
        for row in page.rows
    ]
    return replace(page, rows=rows)


def run_rows(database: Database, listing: Listing) -> Page:
    page = browsing.run_page(database, listing)
    return replace(page, rows=with_totals(database, page.rows))


def with_totals(database: Database, runs: list[Fields]) -> list[Fields]:
    """`totals` takes the place of a run's own two, which add measured and simulated times up."""
    totals = browsing.run_totals(database, [run["id"] for run in runs])
    return [
        {name: value for name, value in run.items() if name not in ("default_us", "time_us")}
        | {"totals": [each for each in totals if each["run_id"] == run["id"]]}
        for run in runs
    ]
