"""A real PostgreSQL server on loopback, for as long as the tests run."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

PASSWORD = "pg-secret-5150"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def throwaway_postgres():
    """Gives the server's URL, without a database name."""
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if initdb is None:
        pytest.skip("needs the PostgreSQL server programs")
    owner = "postgres" if os.geteuid() == 0 else None  # initdb refuses root

    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=owner, check=True, stdout=subprocess.DEVNULL)

        if owner:
            shutil.chown(folder, owner)
        Path(folder, "password").write_text(PASSWORD)
        run("initdb", "-A", "password", "--pwfile=password", "-U", "test", "--no-sync", "-EUTF8")
        port = free_port()
        settings = "listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        run("pg_ctl", "-w", "-l", "log", "-o", f"-p {port} -c {settings}", "start")
        try:
            yield f"postgresql://test:{PASSWORD}@127.0.0.1:{port}"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def new_database(server_url):
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server_url}/{name}"
