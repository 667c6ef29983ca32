"""What the pages show, as JSON."""

from dataclasses import asdict

from fastapi import APIRouter

from tilefwk.dashboard import inputs
from tilefwk.dashboard.inputs import EntryListing, ResultListing, Run, RunListing, Store, Window
from tilefwk.dashboard.overview import read_overview
from tilefwk.dashboard.runs import result_run_ids, run_rows, tunes_of, with_totals
from tilefwk.dashboard.tables import entry_rows, miss_rows, result_rows
from tilefwk.storage.browsing import Fields, Page

router = APIRouter(prefix="/api")


@router.get("/overview")
def overview(database: Store, window: Window) -> Fields:
    return read_overview(database, window)


@router.get("/runs")
def runs(database: Store, listing: RunListing) -> Page:
    return run_rows(database, listing)


@router.get("/runs/{run_id}")
def run(database: Store, run: Run) -> Fields:
    return with_totals(database, [run])[0] | {
        "tunes": [each.id for each in tunes_of(database, run)]
    }


@router.get("/runs/{run_id}/kernels")
def kernels_of_run(database: Store, run: Run, listing: ResultListing) -> Page:
    return result_rows(database, result_run_ids(database, run), listing)


@router.get("/entries")
def entries(database: Store, listing: EntryListing) -> Page:
    return entry_rows(database, listing)


@router.get("/misses")
def misses(database: Store, listing: inputs.MissListing) -> Page:
    return miss_rows(database, listing)


@router.get("/kernels/{function_hash}")
def kernel(kernel: inputs.StoredKernel) -> Fields:
    return asdict(kernel)
