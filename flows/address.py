"""How our Prefect servers are reached: the address file of `tilefwk serve`, and the logins.

A server needs a login because its API can run code as the user who started it.
"""

import json
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tilefwk.base.files import replacing
from tilefwk.base.home import home_folder, home_write_errors

SERVER_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_VARIABLE = "PREFECT_API_AUTH_STRING"
_OF_OTHERS = 0o077


@contextmanager
def announced(api_url: str) -> Iterator[None]:
    path = _address_file()
    owner = {"process_id": os.getpid(), "owner": _identity(os.getpid())}
    with replacing(path) as file:
        file.write(json.dumps({"api_url": api_url} | owner).encode())
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def service_api_url() -> str | None:
    """None unless the very process that wrote the file is alive: SIGKILL leaves the file behind."""
    try:
        address = json.loads(_address_file().read_text())
        is_alive = _identity(address["process_id"]) == address["owner"]
        return str(address["api_url"]) if is_alive else None
    except (OSError, ValueError, KeyError, TypeError, psutil.Error):
        return None


def _identity(process_id: int) -> str:
    """Counted from boot, a start time survives changes of the clock."""
    process = psutil.Process(process_id)
    if process.status() == psutil.STATUS_ZOMBIE:
        raise psutil.ZombieProcess(process_id)
    return f"{socket.gethostname()} {process.create_time() - psutil.boot_time():.2f}"


def _address_file() -> Path:
    return home_folder() / "service.json"


def new_login() -> str:
    return f"tilefwk:{secrets.token_urlsafe(24)}"


def login_file() -> Path:
    return home_folder() / "prefect-login.txt"


def service_login() -> str | None:
    """Return the login of `tilefwk serve`: the user's own, else that of a file that is secret."""
    if chosen := os.environ.get(SERVER_VARIABLE):
        return chosen
    with suppress(OSError, UnicodeError), login_file().open() as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & _OF_OTHERS:
            return file.read().strip() or None
    return None


def lasting_login() -> str:
    """Return the service's login, after making one if there is none that only its owner knows."""
    if login := service_login():
        return login
    with home_write_errors():
        login_file().unlink(missing_ok=True)
        login_file().touch(mode=0o600, exist_ok=False)
        login_file().write_text(login := new_login())
    return login
