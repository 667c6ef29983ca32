"""The Prefect server's own process. It serves on a socket that its parent has already bound."""

import asyncio
import socket
import sys
from functools import partial

import uvicorn
from prefect.server.api.server import create_app
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_BUSY = 503
_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


async def patient(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run a request again for as long as Prefect answers that its database is busy.

    SQLite fails a transaction at once if it has read, and then finds another writer in its way.
    Prefect's Python client repeats such a request, but a browser's or a script's would be lost.
    """
    if scope["type"] == "http":
        received: list[Message] = []
        for pause in _PAUSES_SECONDS:
            if await _is_answered(app, scope, _repeating(received, receive), send):
                return
            await asyncio.sleep(pause)
        receive = _repeating(received, receive)
    await app(scope, receive, send)


def _repeating(received: list[Message], receive: Receive) -> Receive:
    """Return a reader that gives what has been received so far, and then goes on receiving."""
    earlier = iter(received.copy())

    async def repeat() -> Message:
        if (message := next(earlier, None)) is None:
            received.append(message := await receive())
        return message

    return repeat


async def _is_answered(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> bool:
    is_busy = False

    async def send_unless_busy(message: Message) -> None:
        nonlocal is_busy
        is_busy |= message.get("status") == _BUSY
        if not is_busy:
            await send(message)

    try:
        await app(dict(scope), receive, send_unless_busy)
    except Exception:  # Starlette raises the cause once it has answered
        if not is_busy:
            raise
    return not is_busy


if __name__ == "__main__":
    served = partial(patient, create_app(final=True))
    config = uvicorn.Config(served, interface="asgi3", log_level="warning")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
