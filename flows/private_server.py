"""A Prefect server for one command. It lives as long as its standard input stays open.

Prefect's own ephemeral server is orphaned by SIGTERM and SIGKILL; a closed pipe is noticed
however the parent ends.
"""

import os
import signal
import socket
import sys
import threading
import time

_GRACE_SECONDS = 3


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


def main(listening_descriptor: int) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=listening_descriptor)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
