"""`runs`: the history of the store."""

from dataclasses import asdict
from typing import Annotated

import typer

from tilefwk.cli import options
from tilefwk.cli.output import moment_text, print_json, show


def runs(
    limit: Annotated[int, typer.Option(min=1, max=10**6, metavar="N", help="Runs to list.")] = 20,
    as_json: options.Json = False,
) -> None:
    """List the runs, newest first: running, completed, failed or interrupted.

    The same command resumes a run that failed or was interrupted.

    Example: tilefwk runs --limit 5
    """
    from tilefwk.report.text import add_row, new_table, printable
    from tilefwk.storage.database import Database
    from tilefwk.storage.runs import read_runs

    with Database(read_only=True) as database:
        found = read_runs(database, most=limit)
    if as_json:
        print_json({"runs": [asdict(run) for run in found]})
        return
    table = new_table(">run", "started", "command", "input", "soc", "status", ">searched")
    for run in found:
        started = moment_text(run.started_at)
        searched = str(run.kernels_searched)
        if run.kernels_to_search:  # a scheduled job does not know it beforehand
            searched += f"/{run.kernels_to_search}"
        add_row(table, run.id, started, run.command, run.input, run.soc, run.status, searched)
    errors = [printable(f"Run {run.id}: {run.error}") for run in found if run.error]
    show([table, *errors] if found else ["No runs. `tilefwk tune` makes one."])
