"""Running an agenda in a Prefect flow, from a process that may not have imported Prefect yet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import httpx

from tilefwk.errors import TilefwkError
from tilefwk.flows.server import prefect_server, set_prefect_defaults
from tilefwk.serving.results import Report
from tilefwk.storage.database import Database
from tilefwk.tuning.agenda import Agenda
from tilefwk.tuning.run import Progress, carry_out
from tilefwk.tuning.workers import worker_pool


def tune_in_flow(
    agenda: Agenda, database: Database, workers: int, progress: Progress | None
) -> Report:
    with database.writing():
        pass  # a store that cannot be written fails now, not after the server has started
    set_prefect_defaults()
    with prefect_server() as url, connected_to(url), worker_pool(workers) as pool:
        from tilefwk.flows.tuning import run_tuning_flow

        tune = partial(carry_out, agenda, database, progress=progress)
        return run_tuning_flow(tune, agenda.workload.path, agenda.target.chip.name, pool, workers)


@contextmanager
def connected_to(url: str) -> Iterator[None]:
    """Point Prefect at a server that answers, and send it all that is queued before leaving."""
    from prefect.client.orchestration import get_client
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import temporary_settings

    with temporary_settings({"api.url": url}):
        with temporary_settings({"client.max_retries": 0}), get_client(sync_client=True) as client:
            failure = client.api_healthcheck()
        if failure:
            shown = httpx.URL(url).copy_with(userinfo=b"", query=None)
            fix = "start it, unset PREFECT_API_URL, or tune with --direct"
            raise TilefwkError(f"the Prefect server at {shown} cannot be reached; {fix}")
        try:
            yield
        finally:
            EventsWorker.drain_all()
            APILogWorker.drain_all()
