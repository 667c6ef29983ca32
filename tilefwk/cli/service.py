"""`serve`."""

import os
import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from tilefwk.cli.dashboard import DEFAULT_PORT

_PREFECT_PORT = 4200
_DASHBOARD = [sys.executable, "-P", "-c", "from tilefwk.cli.main import main; main()", "dashboard"]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")]


def serve(prefect_port: Port = _PREFECT_PORT, dashboard_port: Port = DEFAULT_PORT) -> None:
    """Run a Prefect server with its UI, the schedules and the dashboard, all on 127.0.0.1.

    They all stop when this command ends. A `tune` beside it uses its server.

    Example: tilefwk serve --prefect-port 4200 --dashboard-port 8050
    """
    from tilefwk.flows import service

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting; the first time takes longest.", file=sys.stderr)
    with suppress(KeyboardInterrupt):  # the way to stop a server, and no failure
        service.serve(prefect_port, dashboard_port, _DASHBOARD, _print_addresses)


def _print_addresses(prefect_url: str, dashboard_url: str) -> None:
    from tilefwk.flows.address import SERVER_VARIABLE, login_file

    where = f"${SERVER_VARIABLE}" if os.environ.get(SERVER_VARIABLE) else login_file()
    print(f"Prefect asks for the login in {where}. Ctrl-C stops everything.", file=sys.stderr)
    print(f"Prefect UI: {prefect_url}\nDashboard: {dashboard_url}", flush=True)
