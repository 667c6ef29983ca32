"""`tune`, and `demo`, which tunes the example that ships in the package."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tilefwk.cli import measure_options, options, search_options
from tilefwk.cli.output import progress_bar
from tilefwk.cli.request import Request
from tilefwk.cli.serving import print_report

_EXAMPLE = Path(__file__).parents[1] / "examples" / "qwen3-32b-served.yaml"


def tune(
    path: options.Input,
    soc: options.Soc = None,
    algo: Annotated[
        str | None, typer.Option(metavar="core_select|pruning", help="The PGO algorithm.")
    ] = None,
    step_max: Annotated[
        int | None,
        typer.Option(metavar="N", help="The largest stride between tile sizes under pruning."),
    ] = None,
    trials: search_options.Trials = None,
    sampler: search_options.Sampler = None,
    refine: search_options.Refine = None,
    seed: Annotated[
        int, typer.Option(metavar="N", help="The same seed gives the same winners.")
    ] = 0,
    evaluations: Annotated[
        int | None, typer.Option(metavar="N", help="The most candidates to time for a kernel.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(metavar="N", help="The longest to search for a kernel.")
    ] = None,
    workers: Annotated[int, typer.Option(metavar="N", help="Processes that search.")] = 1,
    dask: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Search on this Dask cluster's workers.")
    ] = None,
    direct: options.Direct = False,
    on_device: measure_options.OnDevice = False,
    measure: measure_options.Measure = None,
    check: measure_options.Check = None,
    measure_budget: measure_options.Budget = None,
    measure_candidates: measure_options.Candidates = None,
    measure_repeats: measure_options.Repeats = None,
    measure_timeout: measure_options.Timeout = None,
    device: measure_options.Device = None,
    retry_failed: measure_options.RetryFailed = False,
    kv_lens: options.KvLens = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    top: options.Top = options.DEFAULT_TOP,
    as_json: options.Json = False,
) -> None:
    """Tune each kernel's tiling in a Prefect flow, and store the winners.

    Kernels that were searched before cost nothing, so the same command resumes a broken run.

    Example: tilefwk tune kernel_details.csv --soc 910B4 --algo pruning --step-max 64
    """
    from tilefwk import api

    request = Request(path, soc, kv_lens, assignments, calibration, toolchain)
    workload = request.workload()
    with progress_bar() as progress:
        report = api.tune(
            workload,
            algo=algo,
            step_max=step_max,
            trials=trials,
            sampler=sampler,
            refine=refine,
            seed=seed,
            evaluations=evaluations,
            seconds=seconds,
            workers=workers,
            dask=dask,
            direct=direct,
            settings=options.settings_from(assignments),
            calibration=calibration,
            toolchain=toolchain,
            progress=progress,
            on_device=on_device,
            measure=measure,
            check=check,
            measure_budget=measure_budget,
            measure_candidates=measure_candidates,
            measure_repeats=measure_repeats,
            measure_timeout=measure_timeout,
            device=device,
            retry_failed=retry_failed,
        )
    if on_device and report.device:  # the tag may be the one that the harness found
        request = replace(request, toolchain=report.device.toolchain or toolchain)
    following = [request.command("replay", "--strict"), request.command("explain")]
    if report.untimed:  # a strict replay would miss them
        following = [request.command("tune", measure=measure or "COMMAND")]
    print_report(report, workload, top, as_json, following)


def demo(soc: options.Soc = None, direct: options.Direct = False) -> None:
    """Tune the shipped example: three steps of Qwen3-32B, served on four chips.

    Example: tilefwk demo --soc 910B4
    """
    tune(_EXAMPLE, soc, direct=direct)
