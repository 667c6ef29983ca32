"""The tuning flow: a task for each batch of kernels, and the result table as an artifact."""

from collections.abc import Callable
from typing import Any

from prefect import flow
from prefect.artifacts import create_table_artifact
from prefect.task_runners import ThreadPoolTaskRunner

from tilefwk.flows.tasks import Sealed, task_runner
from tilefwk.plans.results import Report
from tilefwk.report.rows import artifact_rows
from tilefwk.tuning.workers import Pool, Runner

TUNING_FLOW = "tilefwk-tune"


def run_tuning_flow(
    tune: Callable[[Runner], Report], input_name: str, soc: str, pool: Pool | None
) -> Report:
    """Only the input's name and the chip become parameters: never a database URL."""
    # Two tasks a worker, so that none idles during the bookkeeping between tasks.
    threads: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(2 * pool.size if pool else 1)

    @flow(name=TUNING_FLOW, task_runner=threads, persist_result=False)
    def tune_flow(input_name: str, soc: str) -> Sealed:
        with task_runner(pool) as runner:
            report = tune(runner)
            _publish(report)
        return Sealed(report)

    report: Report = tune_flow(input_name, soc).value
    return report


def _publish(report: Report) -> None:
    description = f"Tuned on {report.soc}; times are {report.timing}, in microseconds a launch."
    create_table_artifact(artifact_rows(report), key="tilefwk-results", description=description)
