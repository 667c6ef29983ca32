"""The file through which a running `tilefwk serve` is found."""

import json
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from tilefwk.base.files import replacing
from tilefwk.base.home import home_folder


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
