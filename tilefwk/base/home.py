"""Where tilefwk keeps its state."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from platformdirs import user_data_path

from tilefwk.base.errors import TilefwkError


def home_folder() -> Path:
    """TILEFWK_HOME, else the user's data folder. Writers create it; readers do not."""
    chosen = os.environ.get("TILEFWK_HOME")
    return Path(chosen).expanduser().absolute() if chosen else user_data_path("tilefwk")


def home_identity() -> str:
    """Tells this home from the others that share a store."""
    return f"{platform.node()}:{home_folder().resolve()}"


@contextmanager
def home_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot write to {home_folder()} ({error.strerror})"
        raise TilefwkError(f"{problem}; choose a writable TILEFWK_HOME") from error


@contextmanager
def held_alone(lock_file: Path, refusal: TilefwkError) -> Iterator[None]:
    """Raises `refusal` while another holds the lock. The system frees it however that one ends."""
    from filelock import FileLock, Timeout  # slow to import, and every command imports this module

    lock = FileLock(lock_file)
    with home_write_errors():
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise refusal from None
    try:
        yield
    finally:
        lock.release()


def database_url() -> str:
    return os.environ.get("TILEFWK_DB") or f"sqlite:///{quote(str(home_folder()))}/tilefwk.db"
