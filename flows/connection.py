"""Pointing Prefect at a server, from a process that may not have imported Prefect yet."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from tilefwk.base.errors import TilefwkError
from tilefwk.flows.server import ANSWER_SECONDS, Server

_RETRIES = 2  # Prefect's five take a minute for each request to a server that has stopped


@contextmanager
def connected_to(server: Server) -> Iterator[None]:
    """The address outranks any .env or profile. Leaving sends the server all that is queued."""
    from prefect.settings import temporary_settings

    server.wait_until_started()
    with temporary_settings({"api.url": server.api_url}, {"client.max_retries": _RETRIES}):
        if not server.keeper:
            _require_answer(server.api_url)
        try:
            yield
        except httpx.TransportError as error:
            fix = "all that had finished is kept, so run the command again"
            raise TilefwkError(f"the Prefect server has stopped answering; {fix}") from error
        except Exception:  # not Ctrl-C, which waits for nothing
            _send_queued()
            raise
        _send_queued()


def _require_answer(api_url: str) -> None:
    from prefect.client.orchestration import get_client
    from prefect.settings import temporary_settings

    fix = "start it, unset PREFECT_API_URL, or add --direct"
    try:
        shown = httpx.URL(api_url).copy_with(userinfo=b"", query=None)
    except httpx.InvalidURL:
        raise TilefwkError("PREFECT_API_URL is no URL; write http://HOST:PORT/api") from None
    impatient = temporary_settings({"client.max_retries": 0, "api.request_timeout": ANSWER_SECONDS})
    with impatient, get_client(sync_client=True) as client:
        if client.api_healthcheck():
            raise TilefwkError(f"the Prefect server at {shown} cannot be reached; {fix}")


def _send_queued() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for worker in (EventsWorker, APILogWorker):
        logging.getLogger(worker.__name__).setLevel(logging.ERROR)  # it warns that it is busy
        worker.drain_all(timeout=ANSWER_SECONDS)
