"""`dashboard` and `studies`."""

from pathlib import Path
from typing import Annotated

import typer

from tilefwk.base.errors import InputError

DEFAULT_PORT = 8050


def dashboard(
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")
    ] = DEFAULT_PORT,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", envvar="TILEFWK_DASHBOARD_TOKEN", help="Ask every visitor for this."
        ),
    ] = None,
) -> None:
    """Show the store in a browser, with a JSON API, /healthz and /metrics. It never writes.

    Example: tilefwk dashboard --port 8050
    """
    from tilefwk.dashboard.guard import Access
    from tilefwk.dashboard.server import run_dashboard

    try:
        run_dashboard(Access(host, token), port, lambda url: print(f"Dashboard: {url}", flush=True))
    except KeyboardInterrupt:
        return  # the way to stop a server, and no failure


def studies(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The journal file to write.")
    ],
    kernel: Annotated[
        str, typer.Option(metavar="HASH", help="Only this kernel; the start of its hash will do.")
    ] = "",
    most: Annotated[
        int, typer.Option(min=1, max=100_000, metavar="N", help="The newest N searches.")
    ] = 200,
) -> None:
    """Write the kept trials as Optuna studies, in a file that optuna-dashboard opens.

    Example: tilefwk studies -o studies.log
    """
    import shlex

    from tilefwk.report.text import counted, printable
    from tilefwk.search.journal import write_journal
    from tilefwk.storage.browsing import newest_searches
    from tilefwk.storage.database import Database

    with Database(read_only=True) as database:
        found = newest_searches(database, printable(kernel.lower()), most + 1)
    trials = {
        f"{each['name'] or 'AutoFuse thresholds'} {each['hash']}/{each['search_key'][:6]}": kept
        for each in found[:most]
        if (kept := each["trials"])
    }
    if not trials:
        whose = f"a kernel whose hash starts with {kernel[:40]!r}" if kernel else "any kernel"
        raise InputError(f"the store keeps no trials of {whose}", "run `tilefwk tune` first")
    write_journal(output, trials)
    older = " Older searches are left out; raise --most for them." if found[most:] else ""
    print(f"Wrote {counted(sum(map(len, trials.values())), 'trial')} to {output}.{older}")
    print(f"Next: {shlex.join(['optuna-dashboard', str(output)])}")
