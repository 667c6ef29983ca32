"""Runs as the pages show them: with their totals, what went wrong, and a schedule's tunes."""

from pathlib import PurePath

from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database
from tilefwk.storage.runs import RunRecord, problems_of
from tilefwk.storage.schedule_runs import command_of, tunes_before, tunes_within


def run_rows(database: Database, listing: Listing) -> Page[Fields]:
    found, total = browsing.run_page(database, listing)
    return Page(list(map(run_fields, found)), total)


def run_fields(run: RunRecord) -> Fields:
    """Give a run with `totals` in place of its own two, which add up what must stay apart."""
    # The profile that a schedule keeps for its next comparison is no result.
    summary = {name: value for name, value in run.summary.items() if name != "history"}
    headlines = summary.get("headlines", [])
    own = {name: v for name, v in vars(run).items() if name not in ("default_us", "time_us")}
    return own | {
        "summary": summary,
        "problems": problems_of(summary),
        "totals": [each for each in headlines if not each["name"]] or headlines,
    }


def schedule_name(run: RunRecord) -> str | None:
    prefix = command_of("")
    return run.command.removeprefix(prefix) if run.command.startswith(prefix) else None


def tunes_of(database: Database, run: RunRecord) -> list[RunRecord]:
    """List the tunes that a schedule's run started, then the last of each unchanged file."""
    if not schedule_name(run):
        return []
    rows = run.summary.get("rows", ())
    unchanged = [row["file"] for row in rows if row.get("change") == "unchanged"]
    paths = [str(PurePath(run.input, name)) for name in unchanged] + [run.input] * bool(unchanged)
    return [*reversed(tunes_within(database, run)), *tunes_before(database, run.id, paths)]
