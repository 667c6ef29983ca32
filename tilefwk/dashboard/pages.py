"""The pages, and the CSV files of their tables."""

from functools import partial

from fastapi import APIRouter, Request, Response

from tilefwk.cache.key import SIMULATED
from tilefwk.dashboard import charts, downloads, inputs, tables
from tilefwk.dashboard.inputs import EntryListing, ResultListing, Run, RunListing, Store, Window
from tilefwk.dashboard.overview import WINDOWS, read_overview
from tilefwk.dashboard.rendering import render
from tilefwk.storage.browsing import Fields, Listing, result_page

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
        runs=tables.run_rows(database, Listing(most=_LATEST_RUNS)).rows,
        chart=charts.hit_rate(state["lookups"]["series"]),
    )


@router.get("/runs")
def runs(request: Request, database: Store, listing: RunListing) -> Response:
    return render(request, "runs.html", page=tables.run_rows(database, listing), listing=listing)


@router.get("/runs/{run_id}")
def run(request: Request, database: Store, run: Run, listing: ResultListing) -> Response:
    heaviest = result_page(database, run.id, Listing(most=_MOST_CHARTED)).rows
    return render(
        request,
        "run.html",
        run=tables.with_totals(database, [vars(run)])[0],
        page=result_page(database, run.id, listing),
        listing=listing,
        chart=_heaviest_chart(heaviest),
    )


@router.get("/runs/{run_id}/kernels.csv")
def kernels_as_csv(database: Store, run: Run, listing: ResultListing) -> Response:
    read = partial(result_page, database, run.id)
    return downloads.csv_download(f"run-{run.id}", downloads.RESULT_COLUMNS, read, listing)


@router.get("/entries")
def entries(request: Request, database: Store, listing: EntryListing) -> Response:
    page = tables.entry_rows(database, listing)
    return render(request, "entries.html", page=page, listing=listing)


@router.get("/entries.csv")
def entries_as_csv(database: Store, listing: EntryListing) -> Response:
    read = partial(tables.entry_rows, database)
    return downloads.csv_download("entries", downloads.ENTRY_COLUMNS, read, listing)


@router.get("/kernels/{function_hash}")
def kernel(request: Request, kernel: inputs.StoredKernel) -> Response:
    figures = {}
    if kernel.explanation and kernel.timelines:
        figures["cores"] = charts.core_load(kernel.explanation)
        figures["timeline"] = charts.pipe_timeline(kernel.timelines)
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
