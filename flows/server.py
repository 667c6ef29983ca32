"""Finding the Prefect server for a run, or starting a private one. It does not import Prefect."""

import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
from filelock import FileLock

from tilefwk.errors import TilefwkError
from tilefwk.home import home_folder

LOOPBACK = "127.0.0.1"
_STARTUP_SECONDS = 180  # a first start migrates Prefect's database, slowly on a busy machine


def prefect_home() -> Path:
    return home_folder() / "prefect"


def set_prefect_defaults() -> None:
    """Call before Prefect is imported. What the user has set stays."""
    os.environ.setdefault("PREFECT_HOME", str(prefect_home()))
    os.environ.setdefault("PREFECT_LOGGING_LEVEL", "CRITICAL")  # failures are ours to report
    os.environ.setdefault("PREFECT_LOGGING_INTERNAL_LEVEL", "CRITICAL")


@contextmanager
def prefect_server() -> Iterator[str]:
    """The API address of the server in PREFECT_API_URL, else of a private one."""
    if url := os.environ.get("PREFECT_API_URL"):
        yield url
    else:
        with _private_server() as url:
            yield url


@contextmanager
def _private_server() -> Iterator[str]:
    folder = prefect_home()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        log = (folder / "server.log").open("ab")
    except OSError as error:
        fix = "choose a writable TILEFWK_HOME, or tune with --direct"
        raise TilefwkError(f"cannot write to {folder} ({error.strerror}); {fix}") from error
    # Listening before the child starts: no other process can take the port, and a request waits.
    with log, socket.create_server((LOOPBACK, 0)) as listener:
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
        lock = FileLock(folder / "startup.lock")  # servers that migrate at once trip each other
        lock.acquire()
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "tilefwk.flows.private_server", str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            cwd=folder,  # Prefect reads any .env in its working folder
            env=os.environ | {"PREFECT_HOME": str(folder), "PREFECT_UI_ENABLED": "0"},
            start_new_session=True,
        )
    try:
        try:
            _wait_until_healthy(url, folder / "server.log")
        finally:
            lock.release()
        yield url
    finally:
        server.kill()  # all that it was told is committed, and a polite exit takes seconds
        server.communicate()


def _wait_until_healthy(url: str, log_file: Path) -> None:
    try:
        httpx.get(f"{url}/health", timeout=_STARTUP_SECONDS, trust_env=False).raise_for_status()
    except httpx.HTTPError as error:
        fix = f"see {log_file}, or tune with --direct"
        raise TilefwkError(f"the private Prefect server did not start; {fix}") from error
