"""Running work in a Prefect flow, from a process that may not have imported Prefect yet."""

from functools import partial

from tilefwk.flows.connection import connected_to
from tilefwk.flows.server import server_for_run, set_prefect_defaults
from tilefwk.plans.results import Report
from tilefwk.schedules.summary import JobSummary
from tilefwk.storage.database import Database
from tilefwk.tuning.pending import PendingWork
from tilefwk.tuning.run import Progress, run_tune
from tilefwk.tuning.workers import Pool


def tune_in_flow(
    pending: PendingWork, database: Database, pool: Pool | None, progress: Progress | None
) -> Report:
    with database.writing():
        pass  # a store that cannot be written fails now, not after the server has started
    set_prefect_defaults()
    with server_for_run() as server:
        from tilefwk.flows.tuning import run_tuning_flow  # while a private server starts

        tune = partial(run_tune, pending, database, progress=progress)
        with connected_to(server):
            return run_tuning_flow(tune, pending.workload.path, pending.target.chip.name, pool)


def run_schedule_in_flow(name: str) -> JobSummary:
    set_prefect_defaults()
    with server_for_run() as server:
        from tilefwk.flows.scheduled import run_now

        with connected_to(server):
            return run_now(name)
