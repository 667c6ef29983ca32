"""`tune-server`."""

import os
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefwk.base.commands import command_line
from tilefwk.base.errors import InputError
from tilefwk.base.files import output_file
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.tuning.server.options import ServerOptions

if TYPE_CHECKING:
    from tilefwk.tuning.server.result import ServerResult


@takes_flags(ServerOptions)
def tune_server(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="It runs `vllm serve`.")],
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="SCRIPT", help="Write it with the winning flags."),
    ] = None,
    soc: options.Soc = None,
    toolchain: options.Toolchain = None,
    direct: options.Direct = False,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Search a server's settings: run its script with each candidate, and replay the traffic.

    It needs the devices for itself. Every run is stored, so the same command resumes a broken run.

    Example: tilefwk tune-server serve.sh --traffic requests.csv --clients 32 -o tuned.sh
    """
    from tilefwk import api
    from tilefwk.report.text import printable

    def tell(line: str) -> None:
        print(printable(line), file=sys.stderr, flush=True)

    if output and (not output.parent.is_dir() or output.resolve() == script.resolve()):
        fix = "name a new file in a folder that exists"
        raise InputError("the tuned script cannot go there", fix, file=str(output))
    result = api.tune_server(
        script, soc, direct=direct, toolchain=toolchain, progress=tell, **given
    )
    if as_json:
        print_json(result.to_json())
    else:
        _print_result(result, toolchain)
    if output:
        with output_file(output, [script]) as file:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a script may hold a secret
                os.fchmod(file.fileno(), stat.S_IMODE(script.stat().st_mode) | stat.S_IWUSR)
            file.write(result.script.encode())
        tell(f"Wrote {output}.")


def _print_result(result: "ServerResult", toolchain: str | None) -> None:
    from tilefwk.report.text import printable, table_of

    def figure(value: float | None, form: str = ",.1f") -> str:
        return "" if value is None else format(value, form)

    rows = [
        {
            "settings": each["settings"],
            ">runs": str(each["runs"]),
            ">tokens/s": figure(each["tokens_per_second"]),
            ">TPOT ms": figure(each["tpot_ms"]),
            ">TTFT ms": figure(each["ttft_ms"]),
            ">agree": figure(each["agreement"], ".0%"),
            "result": each["result"],
        }
        for each in result.trials
    ]
    lines = [*result.notes, *(f"Warning: {each}" for each in result.report.warnings)]
    lines.append(f"Starts in this run: {result.starts}.")
    explain = command_line("explain", result.report.kernels[0].hash, toolchain=toolchain)
    show([table_of(rows), "", *map(printable, lines), "", "Next:", f"  {explain}"])
