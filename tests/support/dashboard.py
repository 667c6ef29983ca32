"""The dashboard in this process, as a client or on a loopback port, and stores to show in it."""

import socket
import threading
from contextlib import contextmanager

import uvicorn
from fastapi.testclient import TestClient

import tilefwk
from support.cli import write_ops
from tilefwk.dashboard.app import create_app

MARKUP_NAME = "<img src=x onerror=alert(1)><a href='/x'>b</a>"
FORMULA_NAME = "=1+1 100%_'; --"


def client_of(url=None, access=None):
    return TestClient(create_app(url, access), base_url="http://localhost")


def tune(folder, ops, **options):
    workload = tilefwk.load(write_ops(folder, ops))
    return tilefwk.tune(workload, direct=True, **{"trials": 2, "evaluations": 300} | options)


@contextmanager
def served(url=None, access=None):
    """Gives the address."""
    server = uvicorn.Server(uvicorn.Config(create_app(url, access), log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
