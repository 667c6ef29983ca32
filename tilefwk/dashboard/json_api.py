"""What the pages show, as JSON."""

from dataclasses import asdict

from fastapi import APIRouter

from tilefwk.dashboard import inputs
from tilefwk.dashboard.inputs import EntryListing, ResultListing, Run, RunListing, Store, Window
from tilefwk.dashboard.overview import read_overview
from tilefwk.dashboard.tables import entry_rows, run_rows, with_totals
from tilefwk.storage.browsing import Fields, Page, result_page

router = APIRouter(prefix="/api")


@router.get("/overview")
def overview(database: Store, window: Window) -> Fields:
    return read_overview(database, window)


@router.get("/runs")
def runs(database: Store, listing: RunListing) -> Page:
    return run_rows(database, listing)


@router.get("/runs/{run_id}")
def run(database: Store, run: Run) -> Fields:
    return with_totals(database, [vars(run)])[0]


@router.get("/runs/{run_id}/kernels")
def kernels_of_run(database: Store, run: Run, listing: ResultListing) -> Page:
    return result_page(database, run.id, listing)


@router.get("/entries")
def entries(database: Store, listing: EntryListing) -> Page:
    return entry_rows(database, listing)


@router.get("/kernels/{function_hash}")
def kernel(kernel: inputs.StoredKernel) -> Fields:
    return asdict(kernel)
