"""Pieces of work as Prefect tasks.

A task always runs in the flow's process; with a pool it waits there for a worker. So workers need
no way to the Prefect server, which may listen on this machine's loopback only.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.context import FlowRunContext
from prefect.futures import PrefectFuture, as_completed
from prefect.task_runners import ThreadPoolTaskRunner

from tilefwk.base.errors import TilefwkError
from tilefwk.tuning.workers import Pool, Runner, Work

RETRIES = 2
_POLL_SECONDS = 0.1
_RECORDING_SECONDS = 3


class Sealed:
    """Hides a value from Prefect, which would walk every field of arguments and results."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _is_worth_retrying(_task: Any, _run: Any, state: Any) -> bool:
    """Bad input fails the same way every time."""
    return not isinstance(state.data, TilefwkError)


@task(
    name="search",
    task_run_name="{name:.200}",
    retries=RETRIES,
    retry_condition_fn=_is_worth_retrying,
    cache_policy=NO_CACHE,
    persist_result=False,
)
def search_task(name: str, work: Sealed) -> Sealed:
    return Sealed(work.value())


@contextmanager
def task_runner(pool: Pool | None = None) -> Iterator[Runner]:
    """Gives the runner that makes each piece a task of the current flow."""
    abandoned = threading.Event()
    completed = 0
    # Two tasks a worker, so that none idles during the bookkeeping between tasks.
    threads: ThreadPoolTaskRunner[Any] = ThreadPoolTaskRunner(2 * pool.size if pool else 1)

    def in_pool(pieces: Sequence[tuple[str, Work]], pool: Pool) -> Iterator[Sealed]:
        waiting = [(name, partial(_on_worker, pool, work, abandoned)) for name, work in pieces]
        futures: list[PrefectFuture[Any]] = [
            threads.submit(search_task, {"name": name, "work": Sealed(work)})
            for name, work in waiting
        ]
        return (future.result() for future in as_completed(futures))

    def run(pieces: Sequence[tuple[str, Work]]) -> Iterator[Any]:
        nonlocal completed
        for result in in_pool(pieces, pool) if pool else _here(pieces):
            completed += 1
            yield result.value

    with threads:
        try:
            yield run
        finally:
            abandoned.set()  # leaving waits for the tasks
    _wait_until_recorded(completed)


def _here(pieces: Sequence[tuple[str, Work]]) -> Iterator[Sealed]:
    """Run the pieces in the flow's own thread, where Ctrl-C arrives."""
    return (search_task(name, Sealed(work)) for name, work in pieces)


def _on_worker(pool: Pool, work: Work, abandoned: threading.Event) -> Any:
    if not abandoned.is_set():
        future = pool.submit(work)
        while not abandoned.is_set():
            if wait([future], _POLL_SECONDS).done:
                return future.result()
        future.cancel()
    raise TilefwkError("the run has ended")


def _wait_until_recorded(tasks: int) -> None:
    """A server learns of tasks through events, and a private one is about to be stopped."""
    context = FlowRunContext.get()
    if not (tasks and context and context.flow_run):
        return
    this_run = FlowRunFilter.model_validate({"id": {"any_": [context.flow_run.id]}})
    completed = TaskRunFilter.model_validate({"state": {"type": {"any_": ["COMPLETED"]}}})
    deadline = time.monotonic() + _RECORDING_SECONDS
    while time.monotonic() < deadline and not context.client.read_task_runs(
        flow_run_filter=this_run, task_run_filter=completed, offset=tasks - 1, limit=1
    ):
        time.sleep(_POLL_SECONDS)
