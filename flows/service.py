"""The whole service: Prefect's server and UI, the flow runner and the dashboard."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import NoReturn

from tilefwk.base.errors import TilefwkError
from tilefwk.base.home import database_url, held_alone, home_folder
from tilefwk.flows.address import announced, lasting_login
from tilefwk.flows.server import (
    LOOPBACK,
    child_environment,
    free_port,
    listening,
    log_file,
    starting_server,
    wait_for_answer,
)
from tilefwk.flows.supervision import python_module, supervised
from tilefwk.storage.database import Database
from tilefwk.storage.engines import parse_url

_POLL_SECONDS = 0.25

log = logging.getLogger(__name__)


def serve(
    prefect_port: int,
    dashboard_port: int,
    dashboard_command: Sequence[str],
    on_ready: Callable[[str, str], None],
) -> NoReturn:
    """Run until it is interrupted or a part ends. `on_ready` gets the UI's and dashboard's URL."""
    if os.environ.get("PREFECT_API_URL"):
        log.warning("PREFECT_API_URL is not used: `serve` starts a Prefect server of its own")
    with Database() as database:
        if database.is_older():
            log.warning("the store has an older format, which the first scheduled run upgrades")
        else:
            with database.writing():
                pass  # a store that cannot be written fails now, not in each scheduled run
    with ExitStack() as stack:
        stack.enter_context(_only_service())
        listener = stack.enter_context(listening(prefect_port, "--prefect-port"))
        dashboard_port = free_port(dashboard_port, "--dashboard-port")
        dashboard_url = f"http://{LOOPBACK}:{dashboard_port}"
        starting = stack.enter_context(starting_server(listener, lasting_login(), is_private=False))
        parts = {"server": starting.process}

        def start(part: str, command: Sequence[str], **more: str) -> None:
            process = supervised(command, log_file(part), _environment() | more)
            parts[part] = stack.enter_context(process)

        start("dashboard", [*dashboard_command, "--port", str(dashboard_port)])
        server = starting.once_started()
        start("runner", python_module("tilefwk.flows.runner_process"), **server.variables)
        wait_for_answer(f"{dashboard_url}/healthz", parts["dashboard"], "dashboard")
        stack.enter_context(announced(server.api_url))
        on_ready(server.api_url.removesuffix("/api"), dashboard_url)
        while not (ended := [name for name, part in parts.items() if part.poll() is not None]):
            time.sleep(_POLL_SECONDS)
    raise TilefwkError(f"the {ended[0]} has ended, so all is stopped; see {log_file(ended[0])}")


def _only_service() -> AbstractContextManager[None]:
    problem = f"`tilefwk serve` is already running for {home_folder()}"
    refusal = TilefwkError(f"{problem}; stop it, or choose another TILEFWK_HOME")
    return held_alone(home_folder() / "service.lock", refusal)


def _environment() -> dict[str, str]:
    """Return the parts' environment, with absolute paths: they run away from any .env.

    The store's URL travels only here, since any user can read a command line.
    """
    return child_environment() | {
        "TILEFWK_HOME": str(home_folder()),
        "TILEFWK_DB": parse_url(database_url()).render_as_string(hide_password=False),
    }
