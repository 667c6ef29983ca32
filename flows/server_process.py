"""The Prefect server's own process: `server_process DESCRIPTOR private|full`.

A private server lasts for one command, and has neither a UI nor a scheduler.
"""

import asyncio
import gc
import socket
import sqlite3
import sys
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit
from zlib import crc32

from filelock import FileLock
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_OWN_HOSTS = ("127.0.0.1", "localhost")


def migrate_once(database_file: Path) -> None:
    """Prefect would load all its migrations at each start, and two that run at once collide."""
    stamp = crc32(version("prefect").encode()) // 2 + 1
    with FileLock(database_file.with_name("migration.lock")):
        with closing(sqlite3.connect(database_file, timeout=60)) as connection:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found == stamp:
            return
        if found == 0:  # new, or its first migration was cut short and cannot be resumed
            for suffix in ("", "-wal", "-shm"):
                Path(f"{database_file}{suffix}").unlink(missing_ok=True)
        from prefect.server.database import provide_database_interface

        asyncio.run(provide_database_interface().create_db())
        with closing(sqlite3.connect(database_file, timeout=60)) as connection:
            connection.execute(f"PRAGMA user_version = {stamp}")


def for_this_machine_only(app: ASGIApp) -> ASGIApp:
    """The API can make the runner run code, so pages of other sites must not reach it."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            own = f"http://{headers.get('host', '')}"
            if urlsplit(own).hostname not in _OWN_HOSTS or headers.get("origin", own) != own:
                await PlainTextResponse("foreign Host or Origin", 403)(scope, receive, send)
                return
        await app(scope, receive, send)

    return guarded


def main(listening_descriptor: int, is_private: bool) -> None:
    gc.disable()  # start-up makes a million objects that all stay
    migrate_once(Path("prefect.db").absolute())
    import uvicorn
    from prefect.server.api.server import create_app

    app = for_this_machine_only(create_app(ephemeral=is_private))
    gc.freeze()
    gc.enable()
    config = uvicorn.Config(app, log_level="error", lifespan="on")
    uvicorn.Server(config).run([socket.socket(fileno=listening_descriptor)])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2] == "private")
