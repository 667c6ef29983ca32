"""A Dask cluster as a pool. Its workers need tilefwk, but no store and no Prefect server."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any

from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.base.hardware.chip import known_chips
from tilefwk.base.limits import MAX_WORKERS
from tilefwk.kinds.registry import kind_names
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import model_fingerprint
from tilefwk.tuning.workers import Pool, Work

_CONNECT_SECONDS = 5
_WORKER_SECONDS = 30
_SAME_INSTALL = "install the same tilefwk on the scheduler and on every worker"


class DaskPool:
    """Dask itself gives the work of a lost worker to another."""

    def __init__(self, client: Any) -> None:
        self.size = min(sum(client.nthreads().values()), MAX_WORKERS)
        self._executor = client.get_executor(pure=False)
        self._release = _release()

    def submit(self, work: Work) -> Future[Any]:
        future: Future[Any] = self._executor.submit(_run_as_release, self._release, work)
        return future

    def run(self, pieces: Sequence[tuple[str, Work]]) -> Iterator[Any]:
        return (each.result() for each in as_completed([self.submit(work) for _, work in pieces]))


@contextmanager
def dask_pool(address: str) -> Iterator[Pool]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise TilefwkError("--dask needs prefect-dask; install tilefwk's `dask` extra") from None
    if not address.strip():  # prefect-dask would start a cluster of its own
        raise InputError("the address is empty", "write tcp://HOST:PORT", "dask")
    logging.getLogger("distributed").setLevel(logging.CRITICAL)  # failures are ours to report
    with ExitStack() as stack:
        runner = DaskTaskRunner(address=address, client_kwargs={"timeout": _CONNECT_SECONDS})
        try:
            client = stack.enter_context(runner).client
        except (ValueError, TypeError):
            problem = f"{address[:80]!r} is no address"
            raise InputError(problem, "write tcp://HOST:PORT", "dask") from None
        except (OSError, RuntimeError) as error:
            problem = f"the Dask scheduler at {address} cannot be reached"
            raise TilefwkError(f"{problem}; start it, or leave out --dask") from error
        yield _checked_pool(client, address)


def _checked_pool(client: Any, address: str) -> DaskPool:
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except TimeoutError:
        problem = f"the Dask scheduler at {address} has no workers"
        raise TilefwkError(f"{problem}; start one with `dask worker {address}`") from None
    pool = DaskPool(client)
    try:
        pool.submit(bool).result()
    except TilefwkError:
        raise
    except Exception as error:
        problem = f"the Dask cluster at {address} cannot run tilefwk ({type(error).__name__})"
        raise TilefwkError(f"{problem}; {_SAME_INSTALL}") from error
    return pool


def _release() -> tuple[str, ...]:
    """The version, and the fingerprint of every cost model."""
    chip = next(iter(known_chips().values()))
    return version("tilefwk"), *(model_fingerprint(kind, Target(chip)) for kind in kind_names())


def _run_as_release(release: tuple[str, ...], work: Work) -> Any:
    """Times from another cost model would be stored under this one's hashes."""
    if _release() != release:
        raise TilefwkError(f"a Dask worker has another version or cost model; {_SAME_INSTALL}")
    return work()
