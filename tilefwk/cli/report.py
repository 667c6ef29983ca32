"""`report`."""

from pathlib import Path
from typing import Annotated

import typer
from typing_extensions import Unpack

from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import write_file
from tilefwk.cli.request import Request
from tilefwk.workload.options import InputOptions


@takes_flags(InputOptions)
def report(
    path: options.Input,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE.html", help="The file to write.")
    ] = Path("report.html"),
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    **inputs: Unpack[InputOptions],
) -> None:
    """Write the advice and the results as one HTML file that opens offline. It never tunes.

    Example: tilefwk report kernel_details.csv --soc 910B4 -o step.html
    """
    from tilefwk.dashboard.report_file import report_html
    from tilefwk.report.listing import list_kernels
    from tilefwk.report.pins import with_legal_pins
    from tilefwk.storage.database import Database

    request = Request(path, soc, inputs, assignments, calibration, toolchain)
    workload = request.workload()
    target = request.target_for(workload)
    workload, illegal = with_legal_pins(workload, target)
    with Database(read_only=True) as database:
        listed = list_kernels(workload, target, database)
    page = report_html(workload, target, listed, illegal)
    write_file(output, page.encode(errors="replace"), source=path)
    print(f"Wrote {output}.")
