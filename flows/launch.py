"""Running work in a Prefect flow, from a process that may not have imported Prefect yet."""

from typing import TYPE_CHECKING

from tilefwk.flows.connection import connected
from tilefwk.schedules.summary import JobSummary
from tilefwk.serving.plans.results import Report
from tilefwk.storage.database import Database
from tilefwk.tuning.pending import PendingWork
from tilefwk.tuning.run import Progress
from tilefwk.tuning.workers import Pool

if TYPE_CHECKING:
    from tilefwk.tuning.server.result import ServerResult
    from tilefwk.tuning.server.tune import ServerTune, Tell


def tune_in_flow(
    pending: PendingWork, database: Database, pool: Pool | None, progress: Progress | None
) -> Report:
    with database.writing():
        pass  # a store that cannot be written fails now, not after the server has started
    with connected():
        from tilefwk.flows.tuning import run_in_new_flow

        return run_in_new_flow(pending, database, pool, progress)


def tune_server_in_flow(tune: "ServerTune", database: Database, tell: "Tell") -> "ServerResult":
    with connected():
        from tilefwk.flows.tuning import run_server_in_new_flow

        return run_server_in_new_flow(tune, database, tell)


def run_schedule_in_flow(name: str) -> JobSummary:
    with connected():
        from tilefwk.flows.scheduled import run_now

        return run_now(name)
