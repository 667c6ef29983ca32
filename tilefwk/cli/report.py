"""`report`."""

from pathlib import Path
from typing import Annotated

import typer

from tilefwk.cli import options
from tilefwk.cli.output import write_file
from tilefwk.cli.request import Request


def report(
    path: options.Input,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The file to write.")
    ] = Path("report.html"),
    soc: options.Soc = None,
    kv_lens: options.KvLens = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
) -> None:
    """Write the advice and the results as one HTML file that opens offline. It never tunes.

    Example: tilefwk report kernel_details.csv --soc 910B4 -o step.html
    """
    from tilefwk.dashboard.report_file import report_html
    from tilefwk.report.listing import list_kernels
    from tilefwk.report.pins import with_legal_pins
    from tilefwk.storage.database import Database

    request = Request(path, soc, kv_lens, assignments, calibration, toolchain)
    workload = request.workload()
    target = request.target_for(workload)
    workload, illegal = with_legal_pins(workload, target)
    with Database(read_only=True) as database:
        listed = list_kernels(workload, target, database)
    page = report_html(workload, target, listed, illegal)
    write_file(output, page.encode(errors="replace"), source=path)
    print(f"Wrote {output}.")
