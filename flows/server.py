"""Finding the Prefect server for a run, or starting one. It does not import Prefect."""

import os
import socket
import sqlite3
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import httpx
from filelock import FileLock

from tilefwk.base.errors import TilefwkError
from tilefwk.base.home import home_folder, home_write_errors
from tilefwk.flows.address import CLIENT_VARIABLE, SERVER_VARIABLE, service_api_url, service_login
from tilefwk.flows.supervision import Process, python_module, supervised

LOOPBACK = "127.0.0.1"
STARTUP_SECONDS = 180  # a first start migrates Prefect's database, slowly on a busy machine
ANSWER_SECONDS = 10  # for a server that is up
_POLL_SECONDS = 0.1

_SERVER_SETTINGS = {
    "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",  # the default is every site
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",  # private servers share one SQLite file
    "PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT": "60",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "15",
    "PREFECT_SERVER_UI_API_URL": "/api",  # the UI then works through a tunnel too
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
_PRIVATE_SETTINGS = {  # it lasts for one command, and only records it
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_SCHEDULER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_LATE_RUNS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
}


class PrefectServer(NamedTuple):
    api_url: str
    login: str | None  # None for a user's own server, whose login Prefect's settings hold

    @property
    def variables(self) -> dict[str, str]:
        """Return the environment in which Prefect's clients use this server."""
        return {"PREFECT_API_URL": self.api_url} | (
            {CLIENT_VARIABLE: self.login} if self.login else {}
        )


@dataclass(frozen=True)
class StartingServer:
    server: PrefectServer
    process: Process
    on_started: Callable[[], object]

    def once_started(self) -> PrefectServer:
        wait_for_answer(f"{self.server.api_url}/health", self.process, "server")
        self.on_started()
        return self.server


def prefect_home() -> Path:
    return home_folder() / "prefect"


def log_file(part: str) -> Path:
    return prefect_home() / f"{part}.log"


def child_environment() -> dict[str, str]:
    """Return the environment without the settings that are meant for other Prefect servers."""
    kept = {name: value for name, value in os.environ.items() if not _steers_prefect(name)}
    return kept | {"PREFECT_HOME": str(prefect_home()), "PREFECT_LOGGING_LEVEL": "WARNING"}


def running_server() -> PrefectServer | None:
    """Find the server in PREFECT_API_URL, else that of `tilefwk serve` if we know its login."""
    chosen, served = os.environ.get("PREFECT_API_URL"), service_api_url()
    if chosen and chosen.rstrip("/") != served:
        return PrefectServer(chosen, None)
    login = service_login()
    if served and login and _answers(f"{served}/hello", login):
        return PrefectServer(served, login)
    return PrefectServer(chosen, None) if chosen else None


@contextmanager
def starting_server(
    listener: socket.socket, login: str, *, is_private: bool
) -> Iterator[StartingServer]:
    """Start a server and return at once, so that the caller can import Prefect meanwhile.

    It takes the socket over, so that no other program can take the port and be sent the login.
    """
    environment = child_environment() | _SERVER_SETTINGS | (_PRIVATE_SETTINGS if is_private else {})
    environment["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(prefect_home() / "ui")
    environment[SERVER_VARIABLE] = login
    environment.pop("TILEFWK_DB", None)
    with ExitStack() as running, ExitStack() as starting:
        server = PrefectServer(f"http://{LOOPBACK}:{listener.getsockname()[1]}/api", login)
        with listener, home_write_errors():
            prefect_home().mkdir(parents=True, exist_ok=True)
            must_migrate = starting.enter_context(_migration())
            environment["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = str(must_migrate)
            command = python_module("tilefwk.flows.server_process", listener.fileno())
            process = running.enter_context(
                supervised(command, log_file("server"), environment, [listener.fileno()])
            )
        yield StartingServer(server, process, starting.close)


@contextmanager
def _migration() -> Iterator[bool]:
    """Tell whether the next server must migrate Prefect's database.

    If so, no other starts meanwhile. Prefect would load all its migrations at each start, and two
    that run at once collide.
    """
    database_file = prefect_home() / "prefect.db"
    stamp = crc32(version("prefect").encode()) // 2 + 1

    def execute(statement: str) -> object:
        with closing(sqlite3.connect(database_file, timeout=60)) as connection:
            return connection.execute(statement).fetchone()

    with FileLock(prefect_home() / "migration.lock"):
        found = execute("PRAGMA user_version")
        if found == (0,):  # new, or its first migration was cut short and cannot be resumed
            for suffix in ("", "-wal", "-shm"):
                Path(f"{database_file}{suffix}").unlink(missing_ok=True)
        if found != (stamp,):
            yield True
            execute(f"PRAGMA user_version = {stamp}")
            return
    yield False


def free_port(wanted: int, option: str) -> int:
    """Return the wanted port if it is free, or any free one for 0."""
    with listening(wanted, option) as probe:
        return int(probe.getsockname()[1])


def listening(port: int, option: str) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        problem = f"cannot listen on {LOOPBACK}:{port} ({os.strerror(error.errno or 0)})"
        raise TilefwkError(f"{problem}; choose another {option}") from error


def wait_for_answer(url: str, process: Process, part: str) -> None:
    deadline = time.monotonic() + STARTUP_SECONDS
    while not _answers(url):
        if process.poll() is not None or time.monotonic() > deadline:
            raise TilefwkError(f"the {part} did not start; see {log_file(part)}")
        time.sleep(_POLL_SECONDS)


def _answers(url: str, login: str | None = None) -> bool:
    """Ask one of our own servers. They speak plain HTTP, so no certificates are loaded."""
    headers = {"Authorization": f"Basic {b64encode(login.encode()).decode()}"} if login else {}
    try:
        return httpx.get(
            url, headers=headers, timeout=ANSWER_SECONDS, trust_env=False, verify=False
        ).is_success
    except (httpx.HTTPError, httpx.InvalidURL):
        return False


def _steers_prefect(name: str) -> bool:
    is_telemetry_switch = "TELEMETRY" in name or "ANALYTICS" in name
    return name.startswith("PREFECT_") and not is_telemetry_switch
