"""The pages, and the CSV files of their tables."""

from functools import partial

from fastapi import APIRouter, Request, Response

from tilefwk.cache.key import SIMULATED
from tilefwk.dashboard import charts, downloads, inputs, tables
from tilefwk.dashboard.commands import commands_of_run, schedule_command
from tilefwk.dashboard.inputs import EntryListing, Run, RunListing, SavingsListing, Store, Window
from tilefwk.dashboard.overview import WINDOWS, command_for_misses, read_overview
from tilefwk.dashboard.rendering import render
from tilefwk.dashboard.runs import result_run_ids, run_rows, schedule_name, tunes_of, with_totals
from tilefwk.dashboard.schedules import read_schedule_rows
from tilefwk.storage.browsing import Fields, Listing, result_page, routes_of_run

router = APIRouter(include_in_schema=False)
_MOST_CHARTED = 10
_LATEST_RUNS = 5


@router.get("/")
def overview(request: Request, database: Store, window: Window) -> Response:
    state = read_overview(database, window)
    return render(
        request,
        "overview.html",
        overview=state,
        windows=WINDOWS,
        runs=run_rows(database, Listing(most=_LATEST_RUNS)).rows,
        chart=charts.hit_rate(state["lookups"]["series"]),
    )


@router.get("/runs")
def runs(request: Request, database: Store, listing: RunListing) -> Response:
    return render(request, "runs.html", page=run_rows(database, listing), listing=listing)


@router.get("/runs/{run_id}")
def run(request: Request, database: Store, run: Run, listing: SavingsListing) -> Response:
    tunes, schedule = tunes_of(database, run), schedule_name(run)
    run_ids = [run.id, *(tune.id for tune in tunes)]
    rows = run.summary.get("rows", ())
    tuned = [row["hash"] for row in rows if row.get("outcome") == "tuned" and row.get("hash")]
    return render(
        request,
        "run.html",
        run=with_totals(database, [run])[0],
        tunes=with_totals(database, tunes),
        entries=tables.entry_rows_of(database, tuned),
        page=tables.result_rows(database, run_ids, listing),
        listing=listing,
        chart=_heaviest_chart(result_page(database, run_ids, Listing(most=_MOST_CHARTED)).rows),
        routes=routes_of_run(database, run.id),
        commands=commands_of_run(run),
        again=schedule and schedule_command(schedule),
    )


@router.get("/runs/{run_id}/kernels.csv")
def kernels_as_csv(database: Store, run: Run, listing: SavingsListing) -> Response:
    read = partial(tables.result_rows, database, result_run_ids(database, run))
    return downloads.csv_download(f"run-{run.id}", downloads.RESULT_COLUMNS, read, listing)


@router.get("/entries")
def entries(request: Request, database: Store, listing: EntryListing) -> Response:
    page = tables.entry_rows(database, listing)
    return render(request, "entries.html", page=page, listing=listing)


@router.get("/entries.csv")
def entries_as_csv(database: Store, listing: EntryListing) -> Response:
    read = partial(tables.entry_rows, database)
    return downloads.csv_download("entries", downloads.ENTRY_COLUMNS, read, listing)


@router.get("/misses")
def misses(request: Request, database: Store, listing: inputs.MissListing) -> Response:
    page = tables.miss_rows(database, listing)
    command = command_for_misses(read_schedule_rows(database)[0])
    return render(request, "misses.html", page=page, listing=listing, command=command)


@router.get("/kernels/{function_hash}")
def kernel(request: Request, kernel: inputs.StoredKernel) -> Response:
    figures = {}
    if kernel.explanation and kernel.timelines:
        figures["cores"] = charts.core_load(kernel.explanation)
        figures["timeline"] = charts.pipe_timeline(kernel.timelines)
    if kernel.explanation and kernel.explanation.chosen.keys_per_core:
        figures["keys"] = charts.keys_per_core(kernel.explanation)
    if kernel.landscape:
        figures["landscape"] = charts.thresholds(kernel.landscape)
    if kernel.searches:
        timing = kernel.row["timing"]
        figures["history"] = charts.search_history(kernel.searches[-1], timing) or {}
    by_weight = sorted(kernel.children, key=lambda row: -row["count"] * row["default_us"])
    figures["children"] = _heaviest_chart(by_weight[:_MOST_CHARTED]) or {}
    return render(request, "kernel.html", kernel=kernel, figures=figures)


def _heaviest_chart(rows: list[Fields]) -> Fields | None:
    """Measured and simulated times share no axis: the heaviest kernel's timing is charted."""
    timing = rows[0]["timing"] if rows else SIMULATED
    alike = [row for row in rows if row["timing"] == timing]
    return charts.heaviest(alike, timing) if alike[1:] else None
