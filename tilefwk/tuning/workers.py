"""Where searches run without Prefect: in this process, or in a pool of processes."""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager
from importlib import import_module
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any, Protocol, TypeAlias

from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.base.limits import MAX_WORKERS
from tilefwk.tuning.options import TuneOptions

Work: TypeAlias = Callable[[], Any]
"""A piece of work that can be pickled."""
Runner: TypeAlias = Callable[[Sequence[tuple[str, Work]]], Iterator[Any]]
"""Runs named pieces of work, and yields their results in any order."""

_MOST_EARLY_WORKERS = 3  # since a tune may turn out to be cached, and to need none


def run_here(pieces: Sequence[tuple[str, Work]]) -> Iterator[Any]:
    return (work() for _, work in pieces)


class Pool(Protocol):
    """Workers in other processes, on this machine or in a Dask cluster."""

    size: int

    def submit(self, work: Work) -> Future[Any]: ...

    def run(self, pieces: Sequence[tuple[str, Work]]) -> Iterator[Any]: ...


class _Spawner(SpawnContext):
    """Remembers the processes that an executor makes: before Python 3.14 it cannot kill them."""

    def __init__(self) -> None:
        self.processes: list[SpawnProcess] = []

    def Process(self, **options: Any) -> SpawnProcess:  # type: ignore[override]
        self.processes.append(SpawnProcess(**options))
        return self.processes[-1]


class WorkerPool:
    """Spawned processes that end with their parent. A pool that lost a worker starts afresh."""

    def __init__(self, workers: int) -> None:
        self.size = workers
        self._lock = threading.Lock()
        self._executor: ProcessPoolExecutor | None = None
        self._context = _Spawner()
        self._lifeline, self._held_end = self._context.Pipe(duplex=False)

    def submit(self, work: Work) -> Future[Any]:
        with self._lock:
            try:
                if self._executor:
                    return _submit(self._executor, work)
            except BrokenProcessPool:
                self._executor = None
            self._executor = ProcessPoolExecutor(
                self.size, self._context, _follow_parent, (self._lifeline, gc.get_threshold()[0])
            )
            return _submit(self._executor, work)

    def run(self, pieces: Sequence[tuple[str, Work]], retries: int = 2) -> Iterator[Any]:
        futures = {self.submit(work): (name, work) for name, work in pieces}
        lost = []
        for future in as_completed(futures):
            piece = futures.pop(future)
            try:
                yield future.result()
            except BrokenProcessPool:
                lost.append(piece)
        if lost and not retries:
            raise TilefwkError("worker processes keep dying; try again with --workers 1")
        if lost:
            yield from self.run(lost, retries - 1)

    def close(self) -> None:
        """Ends the workers at once, busy or not."""
        self._held_end.close()
        for worker in self._context.processes:
            if worker.pid:
                worker.kill()  # one that is still starting does not watch the lifeline yet
        if self._executor:
            self._executor.shutdown(cancel_futures=True)


@contextmanager
def worker_pool(options: TuneOptions) -> Iterator[WorkerPool | None]:
    """Give the pool that `workers` asks for; None for one, which needs no other process.

    Open it first of all: its workers load on idle cores while this process finds their work.
    """
    workers, cores = options.get("workers", 1), os.cpu_count() or 1
    if not isinstance(workers, int) or not 1 <= workers <= MAX_WORKERS:
        fix = f"give 1 to {MAX_WORKERS}; this machine has {cores} cores"
        raise InputError(f"{workers} is not allowed", fix, "workers")
    if workers == 1:
        yield None
        return
    if "dask" in options:
        raise InputError("a Dask cluster has its own workers", "leave one of them out", "workers")
    with closing(WorkerPool(workers)) as pool:
        for _ in range(min(workers - 1, cores - 1, _MOST_EARLY_WORKERS)):
            pool.submit(_load_searches)
        yield pool


def _load_searches() -> None:
    import_module("tilefwk.tuning.kernel")


def _submit(executor: ProcessPoolExecutor, work: Work) -> Future[Any]:
    """Submit work with Ctrl-C blocked.

    That may start a worker, which must not hear Ctrl-C in the time that its imports take.
    """
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        return executor.submit(work)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _follow_parent(lifeline: Any, objects_between_collections: int) -> None:
    def exit_when_closed() -> None:
        lifeline.poll(None)
        os._exit(0)

    gc.set_threshold(objects_between_collections)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=exit_when_closed, daemon=True).start()
