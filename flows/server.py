"""Finding the Prefect server for a run, or starting one. It does not import Prefect."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from tilefwk.base.errors import TilefwkError
from tilefwk.base.home import home_folder, home_write_errors
from tilefwk.flows.address import service_api_url
from tilefwk.flows.keeper import kept_process, python_module

LOOPBACK = "127.0.0.1"
STARTUP_SECONDS = 180  # a first start migrates Prefect's database, slowly on a busy machine
ANSWER_SECONDS = 10  # for a server that is up

_SERVER_SETTINGS = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # server_process.py does it
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",  # private servers share one SQLite file
    "PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT": "60",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
    "PREFECT_SERVER_UI_API_URL": "/api",  # the UI then works through a tunnel too
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_PRIVATE_SETTINGS = {
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
}


@dataclass(frozen=True)
class Server:
    api_url: str
    keeper: "subprocess.Popen[bytes] | None" = None  # of a server that this process started

    def wait_until_started(self) -> None:
        if self.keeper and not answers(f"{self.api_url}/health", STARTUP_SECONDS):
            log_file = prefect_home() / "server.log"
            raise TilefwkError(f"the Prefect server did not start; see {log_file}")


def prefect_home() -> Path:
    return home_folder() / "prefect"


def set_prefect_defaults() -> None:
    """Call before Prefect is imported or a server is started. What the user has set stays."""
    with home_write_errors():
        prefect_home().mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("PREFECT_HOME", str(prefect_home()))
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "CRITICAL")  # failures are ours to report
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if unproxied != "*" and LOOPBACK not in unproxied.split(","):
        os.environ["no_proxy"] = f"{unproxied},{LOOPBACK}".lstrip(",")


def child_environment() -> dict[str, str]:
    """Settings meant for the user's other Prefect servers must not steer ours."""
    kept = {name: value for name, value in os.environ.items() if not _steers_prefect(name)}
    return kept | {"PREFECT_HOME": str(prefect_home()), "PREFECT_LOGGING_LEVEL": "WARNING"}


@contextmanager
def server_for_run() -> Iterator[Server]:
    """The one in PREFECT_API_URL, else that of `tilefwk serve`, else a private one."""
    if url := os.environ.get("PREFECT_API_URL") or _answering_service():
        yield Server(url)
    else:
        with starting_server(0, is_private=True) as server:
            yield server


@contextmanager
def starting_server(port: int, *, is_private: bool) -> Iterator[Server]:
    """Returns at once, so that the caller can import Prefect meanwhile. Port 0 is any free one."""
    folder = prefect_home()
    environment = child_environment() | _SERVER_SETTINGS | (_PRIVATE_SETTINGS if is_private else {})
    environment["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(folder / "ui")
    environment.pop("TILEFWK_DB", None)
    with ExitStack() as stack:
        # Listening before the child starts: no other process can take the port, and requests wait.
        with listening(port, "--prefect-port") as listener, home_write_errors():
            url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
            mode = "private" if is_private else "full"
            command = python_module("tilefwk.flows.server_process", listener.fileno(), mode)
            process = kept_process(command, folder / "server.log", environment, [listener.fileno()])
            keeper = stack.enter_context(process)
        yield Server(url, keeper)


def listening(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        problem = f"cannot listen on {LOOPBACK}:{port} ({os.strerror(error.errno or 0)})"
        raise TilefwkError(f"{problem}; choose another {option}") from error


def answers(url: str, seconds: float) -> bool:
    """For our own servers, which speak plain HTTP: loading certificates would only cost time."""
    try:
        return httpx.get(url, timeout=seconds, trust_env=False, verify=False).is_success
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def _answering_service() -> str | None:
    url = service_api_url()
    return url if url and answers(f"{url}/health", ANSWER_SECONDS) else None


def _steers_prefect(name: str) -> bool:
    is_telemetry_switch = "TELEMETRY" in name or "ANALYTICS" in name
    return name.startswith("PREFECT_") and not is_telemetry_switch and "AUTH_STRING" not in name
