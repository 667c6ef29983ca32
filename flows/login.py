"""The logins of our Prefect servers, whose API can run code as the user who started them."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

from tilefwk.base.home import home_folder, home_write_errors

SERVER_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
CLIENT_VARIABLE = "PREFECT_API_AUTH_STRING"
_OF_OTHERS = 0o077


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
