"""Running the dashboard on a port."""

import errno
import socket
from collections.abc import Callable

import uvicorn

from tilefwk.base.errors import TilefwkError
from tilefwk.dashboard.app import create_app
from tilefwk.dashboard.guard import Access

_SHUTDOWN_SECONDS = 2


def run_dashboard(access: Access, port: int, announce: Callable[[str], None]) -> None:
    """Serve the dashboard until it is interrupted.

    `announce` is told the address once that accepts connections.
    """
    app = create_app(access=access)
    config = uvicorn.Config(
        app,
        log_level="error",  # an access log would hold the token
        ws="none",
        lifespan="off",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    with _listen(access.host, port) as listener:
        host = f"[{access.host}]" if listener.family == socket.AF_INET6 else access.host
        announce(f"http://{host}:{listener.getsockname()[1]}/")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TilefwkError(f"port {port} is in use; choose another with --port") from error
        reason = str(error.strerror).partition(" (")[0]
        raise TilefwkError(
            f"cannot listen on {host}, port {port} ({reason}); check --host and --port"
        ) from error
