"""The whole service: Prefect's server and UI, the flow runner and the dashboard."""

import logging
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NoReturn

from tilefwk.base.errors import TilefwkError
from tilefwk.base.home import database_url, held_alone, home_folder
from tilefwk.flows.address import announced
from tilefwk.flows.keeper import kept_process, python_module
from tilefwk.flows.server import (
    ANSWER_SECONDS,
    LOOPBACK,
    STARTUP_SECONDS,
    answers,
    child_environment,
    listening,
    prefect_home,
    set_prefect_defaults,
    starting_server,
)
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
    """Runs until it is interrupted or a part ends. `on_ready` gets the UI's and dashboard's URL."""
    if os.environ.get("PREFECT_API_URL"):
        log.warning("PREFECT_API_URL is not used: `serve` starts a Prefect server of its own")
    set_prefect_defaults()
    with Database() as database, database.writing():
        pass  # a store that cannot be written fails now, not in each scheduled run
    with ExitStack() as stack:
        stack.enter_context(_only_service())
        server = stack.enter_context(starting_server(prefect_port, is_private=False))
        with listening(dashboard_port, "--dashboard-port") as probe:
            dashboard_port = probe.getsockname()[1]
        dashboard_url = f"http://{LOOPBACK}:{dashboard_port}"
        environment = _environment(server.api_url)
        assert server.keeper
        parts = {"server": server.keeper}

        def start(part: str, command: Sequence[str]) -> None:
            parts[part] = stack.enter_context(kept_process(command, _log_file(part), environment))

        start("dashboard", [*dashboard_command, "--port", str(dashboard_port)])
        server.wait_until_started()
        start("runner", python_module("tilefwk.flows.runner_process"))
        deadline = time.monotonic() + STARTUP_SECONDS
        while not answers(f"{dashboard_url}/healthz", ANSWER_SECONDS):
            _watch(parts)
            if time.monotonic() > deadline:
                raise TilefwkError(f"the dashboard did not start; see {_log_file('dashboard')}")
        stack.enter_context(announced(server.api_url))
        on_ready(server.api_url.removesuffix("/api"), dashboard_url)
        while True:
            _watch(parts)
    raise AssertionError("nothing above swallows an error")


def _only_service() -> AbstractContextManager[None]:
    problem = f"`tilefwk serve` is already running for {home_folder()}"
    refusal = TilefwkError(f"{problem}; stop it, or choose another TILEFWK_HOME")
    return held_alone(home_folder() / "service.lock", refusal)


def _environment(api_url: str) -> dict[str, str]:
    """The parts run in another folder, away from any .env, so paths are made absolute.

    The store's URL travels only here, since any user can read a command line.
    """
    return child_environment() | {
        "PREFECT_API_URL": api_url,
        "TILEFWK_HOME": str(home_folder()),
        "TILEFWK_DB": parse_url(database_url()).render_as_string(hide_password=False),
    }


def _watch(parts: Mapping[str, "subprocess.Popen[bytes]"]) -> None:
    time.sleep(_POLL_SECONDS)
    for part, keeper in parts.items():
        if keeper.poll() is not None:
            raise TilefwkError(f"the {part} has ended, so all is stopped; see {_log_file(part)}")


def _log_file(part: str) -> Path:
    return prefect_home() / f"{part}.log"
