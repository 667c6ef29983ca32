"""`tune`, and `demo`, which tunes the example that ships in the package."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tilefwk.cli import options
from tilefwk.cli.examples import EXAMPLES
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import progress_bar
from tilefwk.cli.request import Request
from tilefwk.cli.serving import print_report
from tilefwk.tuning.options import TuneOptions, picked
from tilefwk.workload.options import InputOptions


@takes_flags(InputOptions, TuneOptions)
def tune(
    path: options.Input,
    soc: options.Soc = None,
    direct: options.Direct = False,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    top: options.Rows = None,
    as_json: options.Json = False,
    **given: Any,
) -> None:
    """Tune each kernel's tiling in a Prefect flow, and store the winners.

    Kernels that were searched before cost nothing, so the same command resumes a broken run.

    Example: tilefwk tune kernel_details.csv --soc 910B4 --algo pruning --step-max 64
    """
    from tilefwk import api

    request = Request(path, soc, picked(given, InputOptions), assignments, calibration, toolchain)
    workload = request.workload()
    with progress_bar() as progress:
        report = api.tune(
            workload,
            direct=direct,
            settings=options.settings_from(assignments),
            calibration=calibration,
            toolchain=toolchain,
            progress=progress,
            **picked(given, TuneOptions),
        )
    if "on_device" in given and report.device:  # the tag may be the one that the harness found
        request = replace(request, toolchain=report.device.toolchain or toolchain)
    following = [request.command("explain")]
    if report.untimed:
        following = [request.command("tune", measure=given.get("measure", "COMMAND"))]
    print_report(report, top, as_json, following)


def demo(soc: options.Soc = None, direct: options.Direct = False) -> None:
    """Check and tune the shipped example: a serve script for Qwen3-32B, with its traffic.

    Example: tilefwk demo --soc 910B4
    """
    script, traffic = (_near(EXAMPLES / name) for name in ("serve.sh", "traffic.csv"))
    tune(script, soc or "910B3", direct=direct, traffic=traffic)


def _near(path: Path) -> Path:
    """Return the path from the working folder if it lies within, so that commands stay short."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
