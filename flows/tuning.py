"""The tuning flow: a task for each batch of kernels, and the result table as an artifact."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, cast

from prefect import flow
from prefect.artifacts import create_table_artifact
from pydantic import SecretStr

from tilefwk.base.keywords import takes
from tilefwk.flows.dask_pool import dask_pool
from tilefwk.flows.tasks import Sealed, task_runner
from tilefwk.report.table import artifact_rows
from tilefwk.serving.plans.results import Report
from tilefwk.storage.database import Database
from tilefwk.tuning.options import TuneOptions, picked
from tilefwk.tuning.pending import PendingWork, pending_work
from tilefwk.tuning.run import Progress, run_tune
from tilefwk.tuning.server.result import ServerResult
from tilefwk.tuning.server.tune import ServerTune, Tell, run_server_tune
from tilefwk.tuning.workers import Pool, worker_pool
from tilefwk.workload import load
from tilefwk.workload.options import InputOptions

TUNING_FLOW = "tilefwk-tune"


@flow(name=TUNING_FLOW)
@takes(InputOptions, TuneOptions)
def tune_flow(
    input: str | Path,
    soc: str | None = None,
    *,
    url: SecretStr | None = None,
    settings: dict[str, Any] | None = None,
    calibration: str | None = None,
    toolchain: str | None = None,
    **given: Any,
) -> dict[str, Any]:
    """Tune any input that `tilefwk.load` reads, and give the JSON report.

    The options are those of `load` and `tune`. The store is `url`, else the run's TILEFWK_DB.
    """
    workload = load(input, soc, **picked(given, InputOptions))
    options = cast("TuneOptions", picked(given, TuneOptions))
    address = url.get_secret_value() if url else None
    with worker_pool(options) as workers, Database(address, upgrades=True) as database:
        pending = pending_work(workload, database, options, settings, calibration, toolchain)
        dask = options.get("dask")
        with nullcontext(workers) if dask is None else dask_pool(dask) as pool:
            return _tune_as_tasks(pending, database, pool, None).to_json()


def run_in_new_flow(
    pending: PendingWork, database: Database, pool: Pool | None, progress: Progress | None
) -> Report:
    """Run a prepared tune as a flow. Its workload and callables cannot be a flow's parameters."""

    @flow(name=TUNING_FLOW, persist_result=False)
    def prepared_tune(input_name: str, soc: str) -> Sealed:
        return Sealed(_tune_as_tasks(pending, database, pool, progress))

    report: Report = prepared_tune(pending.workload.path, pending.target.chip.name).value
    return report


def run_server_in_new_flow(tune: ServerTune, database: Database, tell: Tell) -> ServerResult:
    """Run `tune-server` as a flow without tasks, since no start is ever worth a retry."""

    @flow(name=TUNING_FLOW, persist_result=False)
    def server_tune(input_name: str, soc: str) -> Sealed:
        result = run_server_tune(tune, database, tell)
        create_table_artifact(result.trials, key="tilefwk-settings", description=result.notes[0])
        return Sealed(result)

    path = str(tune.space.script.command.path)
    result: ServerResult = server_tune(path, tune.target.chip.name).value
    return result


def _tune_as_tasks(
    pending: PendingWork, database: Database, pool: Pool | None, progress: Progress | None
) -> Report:
    with task_runner(pool) as runner:
        report = run_tune(pending, database, runner, progress)
        description = f"Tuned on {report.soc}; times are {report.timing}, in microseconds a launch."
        create_table_artifact(artifact_rows(report), key="tilefwk-results", description=description)
    return report
