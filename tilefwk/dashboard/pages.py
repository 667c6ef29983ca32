"""The pages, and the CSV files of their tables."""

from functools import partial
from typing import Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from tilefwk.dashboard import charts, downloads, inputs
from tilefwk.dashboard.commands import miss_rows, schedule_command
from tilefwk.dashboard.inputs import EntryListing, Run, RunListing, SavingsListing, Store, Window
from tilefwk.dashboard.overview import WINDOWS, command_for_misses, read_overview
from tilefwk.dashboard.recordings import server_fields, server_rows
from tilefwk.dashboard.rendering import render_text
from tilefwk.dashboard.runs import run_fields, run_rows, schedule_name, tunes_of
from tilefwk.dashboard.schedules import read_schedule_rows
from tilefwk.report import stored_results
from tilefwk.report.advice.commands import Commands
from tilefwk.storage.browsing import ENTRY_ORDERS, RESULT_ORDERS, Fields, Listing, routes_of_run

router = APIRouter(include_in_schema=False)
_MOST_CHARTED = 10
_LATEST_RUNS = 5


def render(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    def query(**changes: object) -> str:
        """Return this page's query with some fields changed; None drops one."""
        fields = {**request.query_params, **changes}
        return "?" + urlencode({name: v for name, v in fields.items() if v not in (None, "")})

    page = render_text(
        template,
        path=request.url.path,
        store_name=request.app.state.store_name,
        status=status,
        query=query,
        **values,
    )
    return HTMLResponse(page, status)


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
    heaviest = stored_results.result_rows(
        database, [run, *tunes], Listing(most=_MOST_CHARTED + 1)
    ).rows
    rows = run.summary.get("rows", ())
    tuned = [row["hash"] for row in rows if row.get("outcome") == "tuned" and row.get("hash")]
    return render(
        request,
        "run.html",
        run=run_fields(run),
        tunes=list(map(run_fields, tunes)),
        entries=stored_results.entry_rows_of(database, tuned),
        page=stored_results.result_rows(database, [run, *tunes], listing),
        listing=listing,
        orders=RESULT_ORDERS,
        chart=_heaviest_chart(heaviest),
        routes=routes_of_run(database, run.id),
        commands=Commands(**run.summary.get("commands", {})),
        again=schedule and schedule_command(schedule),
    )


@router.get("/runs/{run_id}/kernels.csv")
def kernels_as_csv(database: Store, run: Run, listing: SavingsListing) -> Response:
    read = partial(stored_results.result_rows, database, [run, *tunes_of(database, run)])
    return downloads.csv_download(f"run-{run.id}", read, listing, ["input"])


@router.get("/entries")
def entries(request: Request, database: Store, listing: EntryListing) -> Response:
    page = stored_results.entry_rows(database, listing)
    return render(request, "entries.html", page=page, listing=listing, orders=ENTRY_ORDERS)


@router.get("/entries.csv")
def entries_as_csv(database: Store, listing: EntryListing) -> Response:
    read = partial(stored_results.entry_rows, database)
    return downloads.csv_download("entries", read, listing, ["soc", "toolchain", "state"])


@router.get("/servers")
def servers(request: Request, database: Store) -> Response:
    return render(request, "servers.html", servers=server_rows(database))


@router.get("/servers/{key}")
def server(request: Request, database: Store, key: str) -> Response:
    fields = server_fields(database, key)
    figures = {
        "over_time": charts.steps_over_time(fields["over_time"]),
        "by_size": charts.steps_by_size(fields["recording"]["by_size"]),
    }
    return render(request, "server.html", server=fields, figures=figures)


@router.get("/misses")
def misses(request: Request, database: Store, listing: inputs.MissListing) -> Response:
    page = miss_rows(database, listing)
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
        timing = kernel.result.timing
        figures["history"] = charts.search_history(kernel.searches[-1], timing) or {}
    figures["children"] = _heaviest_chart(kernel.children) or {}
    return render(request, "kernel.html", kernel=kernel, figures=figures)


def _heaviest_chart(rows: list[stored_results.ResultRow]) -> Fields | None:
    """Chart the heaviest kernel and those of its timing, since the two timings share no axis."""
    kernels = [row.result for row in rows if not row.result.children]
    kernels.sort(key=lambda each: -each.total_us)
    alike = [each for each in kernels if each.timing == kernels[0].timing]
    return charts.heaviest(alike[:_MOST_CHARTED]) if alike[1:] else None
