"""The port of `tilefwk serve` that leads to Prefect.

Prefect's API can make the runner run code, and has no setting that checks a request's Host. So
its server takes a random port, and this relay keeps other sites' pages from the well-known one.
A browser uses a connection for one host and site only, so its first request decides.
"""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from email import message_from_bytes
from functools import partial
from urllib.parse import urlsplit

from tilefwk.flows.server import LOOPBACK

_REFUSAL = b"HTTP/1.1 403 Foreign Host or Origin\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@contextmanager
def relayed(listener: socket.socket, server_port: int) -> Iterator[None]:
    loop = asyncio.new_event_loop()
    loop.run_until_complete(asyncio.start_server(partial(_relay, server_port), sock=listener))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(loop.stop)


def _is_from_this_machine(head: bytes) -> bool:
    headers = message_from_bytes(head.partition(b"\r\n")[2])
    own = f"http://{headers.get('host', '')}"
    return urlsplit(own).hostname in (LOOPBACK, "localhost") and headers.get("origin", own) == own


async def _relay(port: int, request: asyncio.StreamReader, reply: asyncio.StreamWriter) -> None:
    with closing(reply), suppress(OSError, EOFError, ValueError, asyncio.LimitOverrunError):
        head = await request.readuntil(b"\r\n\r\n")
        if not _is_from_this_machine(head):
            reply.write(_REFUSAL)
            return
        answer, onward = await asyncio.open_connection(LOOPBACK, port)
        onward.write(head)
        await asyncio.gather(_copy(request, onward), _copy(answer, reply))


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with closing(sink), suppress(OSError):
        while data := await source.read(2**16):
            sink.write(data)
            await sink.drain()
