"""`replay` and `estimate`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer
from typing_extensions import Unpack

from tilefwk.base.errors import TilefwkError
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.cli.request import Request
from tilefwk.workload.options import InputOptions

if TYPE_CHECKING:
    from tilefwk.serving.plans.results import Report


@takes_flags(InputOptions)
def replay(
    path: options.Input,
    soc: options.Soc = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 3 if a kernel was never tuned.")
    ] = False,
    execute: Annotated[
        bool, typer.Option("--execute", help="Also run each plan in NumPy and check its result.")
    ] = False,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Record no hit and queue no miss.")
    ] = False,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    top: options.Rows = None,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """Serve every kernel from the store, with its bytes checked again. It never searches.

    Example: tilefwk replay kernel_details.csv --soc 910B4 --strict
    """
    from tilefwk import api
    from tilefwk.serving.plans.execution import DIFFERS

    request = Request(path, soc, inputs, assignments, calibration, toolchain)
    workload = request.workload()
    report = api.replay(
        workload,
        execute=execute,
        read_only=read_only,
        settings=options.settings_from(assignments),
        calibration=calibration,
        toolchain=toolchain,
    )
    measure = "COMMAND" if report.untimed else None
    following = [request.command("tune" if report.missed else "explain", measure=measure)]
    print_report(report, top, as_json, following)
    if wrong := [kernel.name for kernel in report.kernels if kernel.executed == DIFFERS]:
        raise TilefwkError(f"run tile by tile, these give a wrong result: {', '.join(wrong)}")
    if strict:
        api.require_hits(report)


@takes_flags(InputOptions)
def estimate(
    path: options.Input,
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    top: options.Rows = None,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """Time the default, or pinned, tilings on the simulator. It touches no database.

    Example: tilefwk estimate workload.yaml --soc 950PR
    """
    from tilefwk import api

    request = Request(path, soc, inputs, assignments, calibration, toolchain=None)
    workload = request.workload()
    settings = options.settings_from(assignments)
    report = api.estimate(workload, settings=settings, calibration=calibration)
    following = [request.command("tune", measure="COMMAND" if report.untimed else None)]
    print_report(report, top, as_json, following)


def print_report(report: "Report", top: int | None, as_json: bool, following: list[str]) -> None:
    """Print a report, with the commands to suggest. ATT's own timings come last, if asked for."""
    from tilefwk.autofuse.profiling import take_profile

    if as_json:
        print_json(report.to_json())
    else:
        from tilefwk.report.summary import summary

        show(summary(report, top=top, following=following if report.rows else ()))
    for stage in take_profile():
        print(f"att_profiling, {stage}", file=sys.stderr)
