"""What the pages show, as JSON."""

from fastapi import APIRouter

from tilefwk.dashboard import inputs
from tilefwk.dashboard.commands import miss_rows
from tilefwk.dashboard.inputs import EntryListing, ResultListing, Run, RunListing, Store, Window
from tilefwk.dashboard.overview import read_overview
from tilefwk.dashboard.recordings import server_fields, server_rows
from tilefwk.dashboard.runs import run_fields, run_rows, tunes_of
from tilefwk.report.stored_results import ResultRow, entry_rows, result_rows
from tilefwk.storage.browsing import Fields, Page

router = APIRouter(prefix="/api")


@router.get("/overview")
def overview(database: Store, window: Window) -> Fields:
    return read_overview(database, window)


@router.get("/runs")
def runs(database: Store, listing: RunListing) -> Page[Fields]:
    return run_rows(database, listing)


@router.get("/runs/{run_id}")
def run(database: Store, run: Run) -> Fields:
    return run_fields(run) | {"tunes": [each.id for each in tunes_of(database, run)]}


@router.get("/runs/{run_id}/kernels")
def kernels_of_run(database: Store, run: Run, listing: ResultListing) -> Page[Fields]:
    return _as_json(result_rows(database, [run, *tunes_of(database, run)], listing))


@router.get("/entries")
def entries(database: Store, listing: EntryListing) -> Page[Fields]:
    return _as_json(entry_rows(database, listing))


@router.get("/servers")
def servers(database: Store) -> list[Fields]:
    return server_rows(database)


@router.get("/servers/{key}")
def server(database: Store, key: str) -> Fields:
    return server_fields(database, key)


@router.get("/misses")
def misses(database: Store, listing: inputs.MissListing) -> Page[Fields]:
    return miss_rows(database, listing)


@router.get("/kernels/{function_hash}")
def kernel(kernel: inputs.StoredKernel) -> Fields:
    return kernel.to_json()


def _as_json(page: Page[ResultRow]) -> Page[Fields]:
    return Page([row.to_json() for row in page.rows], page.total)
