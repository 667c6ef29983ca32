"""Pointing Prefect at a server, from a process that may not have imported Prefect yet."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.request import getproxies

import httpx

from tilefwk.base.errors import TilefwkError
from tilefwk.flows.address import CLIENT_VARIABLE, new_login
from tilefwk.flows.server import (
    ANSWER_SECONDS,
    LOOPBACK,
    PrefectServer,
    listening,
    running_server,
    starting_server,
)

_RETRIES = 2  # Prefect's five take a minute for each request to a server that has stopped


@contextmanager
def connected() -> Iterator[None]:
    """Connect to the server of the caller's flow, else a running one, else a private one.

    The address outranks any .env or profile. Prefect's settings are as before afterwards.
    """
    if _is_inside_flow():
        yield
        return
    with ExitStack() as stack:
        running = running_server()
        starting = running or stack.enter_context(
            starting_server(listening(0, "port"), new_login(), is_private=True)
        )
        from prefect import flows, tasks  # noqa: F401 (slow, so while the server starts)
        from prefect.settings import temporary_settings

        api_url, login = (
            starting if isinstance(starting, PrefectServer) else starting.once_started()
        )
        settings: dict[Any, Any] = {"api.url": api_url}
        if login:
            settings |= {"api.auth_string": login, "api.key": None}
        stack.enter_context(temporary_settings(settings, {"client.max_retries": _RETRIES}))
        stack.enter_context(_loopback_unproxied())
        stack.enter_context(_silenced())
        if not login:
            _require_answer(api_url)
        try:
            yield
        except httpx.TransportError as error:
            fix = "all that had finished is kept, so run the command again"
            raise TilefwkError(f"the Prefect server has stopped answering; {fix}") from error
        except Exception:  # not Ctrl-C, which waits for nothing
            _send_queued()
            raise
        _send_queued()


def _send_queued() -> None:
    """Send all events, since one left for a stopped server keeps the program from exiting."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogHandler

    logging.getLogger(EventsWorker.__name__).setLevel(logging.ERROR)  # it warns that it is busy
    EventsWorker.drain_all(timeout=ANSWER_SECONDS)
    APILogHandler().flush()


def _is_inside_flow() -> bool:
    if "prefect" not in sys.modules:
        return False
    from prefect.runtime import flow_run

    return flow_run.id is not None


@contextmanager
def _loopback_unproxied() -> Iterator[None]:
    """Exempt the loopback from proxies, which Prefect's clients take from the environment alone."""
    proxies = getproxies()
    unproxied = proxies.pop("no", "")
    with ExitStack() as stack:
        if proxies and unproxied != "*" and LOOPBACK not in unproxied.split(","):
            stack.enter_context(
                patch.dict(os.environ, no_proxy=f"{unproxied},{LOOPBACK}".lstrip(","))
            )
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence Prefect's logs unless the user has chosen their level, since we report failures."""
    from prefect.settings import temporary_settings

    with ExitStack() as stack:
        if "PREFECT_LOGGING_LEVEL" not in os.environ:
            stack.enter_context(temporary_settings({"logging.level": "CRITICAL"}))
            logger = logging.getLogger("prefect")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield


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
        try:
            client.hello()
        except httpx.HTTPStatusError as error:
            fix = f"set {CLIENT_VARIABLE} to its USER:PASSWORD, or add --direct"
            problem = f"the Prefect server at {shown} answers {error.response.status_code}"
            raise TilefwkError(f"{problem}; {fix}") from None
