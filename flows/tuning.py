"""The tuning flow: a task for each batch of kernels, and the result table as an artifact."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from prefect import flow, task
from prefect.artifacts import create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.futures import as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from tilefwk.errors import TilefwkError
from tilefwk.report.rows import artifact_rows
from tilefwk.serving.results import Report
from tilefwk.tuning.workers import Runner, Work, WorkerPool

RETRIES = 2


class _Sealed:
    """Hides work from Prefect, which would walk every field of a task's arguments and results."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _is_worth_retrying(_task: Any, _run: Any, state: Any) -> bool:
    """Bad input fails the same way every time."""
    return not isinstance(state.data, TilefwkError)


@task(
    name="search",
    retries=RETRIES,
    retry_condition_fn=_is_worth_retrying,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def search_task(work: _Sealed) -> _Sealed:
    return _Sealed(work.value())


def task_runner(pool: WorkerPool | None = None) -> Runner:
    """Runs each piece as a task of the current flow; with a pool, the task waits on a worker."""

    def in_pool(work: Work) -> Work:
        return (lambda: pool.submit(work).result()) if pool else work

    def run(pieces: Sequence[tuple[str, Work]]) -> Iterator[Any]:
        futures = [
            search_task.with_options(task_run_name=_literal(name)).submit(_Sealed(in_pool(work)))
            for name, work in pieces
        ]
        for future in as_completed(futures):
            yield future.result().value

    return run


def publish(report: Report) -> None:
    description = f"Tuned on {report.soc}; times are {report.timing}, in microseconds a launch."
    create_table_artifact(artifact_rows(report), key="tilefwk-results", description=description)


def run_tuning_flow(
    tune: Callable[[Runner], Report],
    input_name: str,
    soc: str,
    pool: WorkerPool | None,
    workers: int,
) -> Report:
    """Only the input's name and the chip become parameters: never a database URL."""

    # One thread more than workers, so that the bookkeeping of one task overlaps the next search.
    @flow(name="tilefwk-tune", task_runner=ThreadPoolTaskRunner(workers + 1), persist_result=False)
    def tune_flow(input_name: str, soc: str) -> _Sealed:
        report = tune(task_runner(pool))
        publish(report)
        return _Sealed(report)

    report: Report = tune_flow(input_name, soc).value
    return report


def _literal(name: str) -> str:
    """Prefect treats a run's name as a format string."""
    return name[:200].replace("{", "{{").replace("}", "}}")
