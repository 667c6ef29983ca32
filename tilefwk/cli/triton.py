"""`check-triton`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefwk.base.errors import InputError, TilefwkError, located
from tilefwk.cli import options
from tilefwk.cli.output import print_json, show

if TYPE_CHECKING:
    from tilefwk.integrations.triton.script import CheckedKernel, CheckedLaunch


def check_triton(
    script: Annotated[
        Path, typer.Argument(metavar="SCRIPT", help="A Python file, or pytest files or a folder.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- ARGUMENT...]", help="For the script, or for pytest."),
    ] = None,
    soc: Annotated[
        str | None, typer.Option(metavar="CHIP", help="Else the `soc` of each decorator.")
    ] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Interpret each launch, for a script that reads results.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For compiling one launch.")
    ] = 60.0,
    as_json: options.Json = False,
) -> None:
    """Ask the vendor's compiler whether each Triton launch of a script or of tests fits the chip.

    It needs no NPU and no CANN, and advises a smaller block where one overflows. It exits with 1
    if a plain launch does not pass, or a tuned kernel has no config that does.

    Example: tilefwk check-triton examples/triton/rms_norm.py --soc 910B2
    """
    from tilefwk.base.hardware import find_chip
    from tilefwk.integrations.triton.script import check_script

    if not Path(str(script).partition("::")[0]).exists():
        raise InputError("there is no such file", "give a Python script", file=str(script))
    with located(place="--soc"):
        chip = None if soc is None else find_chip(soc)
    checked = check_script(script, arguments or (), chip, run=run, timeout=timeout)
    if as_json:
        print_json({"kernels": list(map(_as_json, checked.kernels))})
    elif checked.kernels:
        _show(checked.kernels)
    if checked.failure:
        raise TilefwkError(f"{script} stopped early ({checked.failure})")
    if not checked.kernels:
        fix = "let it call a kernel that has @triton.jit"
        raise InputError("it launches no Triton kernel", fix, file=str(script))
    problems = [
        f"{words}: {', '.join(names)}"
        for is_tuned, words in ((True, "no config fits"), (False, "a launch does not fit"))
        if (names := [k.name for k in checked.kernels if k.is_tuned == is_tuned and not k.fits])
    ]
    if problems:
        raise TilefwkError("; ".join(problems))


def _as_json(kernel: "CheckedKernel") -> dict[str, Any]:
    configs = [
        {"config": each.fields, "passes": each.passes, "programs": each.programs}
        | asdict(each.verdict)
        | {"advice": each.advice and asdict(each.advice)}
        for each in kernel.launches.values()
    ]
    named = {"name": kernel.name, "soc": kernel.chip.name, "is_tuned": kernel.is_tuned}
    return named | {"fits": kernel.fits, "configs": configs}


def _show(kernels: list["CheckedKernel"]) -> None:
    from tilefwk.report.text import printable, table_of, tiling_text

    for kernel in kernels:
        heading, launches = "config" if kernel.is_tuned else "launch", kernel.launches.values()
        rows = [{heading: tiling_text(each.fields) or "-"} | _columns(each) for each in launches]
        advice = [
            f"In place of {each.request['constants'][found.block]}, about the largest that fits is "
            f"{found.block}={found.size}; {found.caution}."
            for each in launches
            if (found := each.advice)
        ]
        title = printable(f"{kernel.name} on {kernel.chip.name}")
        show([title, table_of(rows), *dict.fromkeys(advice), ""])
    every = [each for kernel in kernels for each in kernel.launches.values()]
    errors = sum(each.verdict.verdict == "error" for each in every)
    passed = sum(each.passes for each in every)
    large = len(every) - passed - errors
    show([f"Compiled: {len(every)}. Pass: {passed}. Too large: {large}. Errors: {errors}."])


def _columns(launch: "CheckedLaunch") -> dict[str, str]:
    verdict = launch.verdict
    used = ", ".join(f"{name} {size:,} bytes" for name, size in verdict.used_bytes.items())
    if launch.exceeds_grid:
        limit = f"the grid's limit is {verdict.most_programs:,}"
        return {"verdict": "grid", "detail": f"{launch.programs:,} programs, and {limit}"}
    if verdict.verdict == "fits" and not verdict.passes:
        return {"verdict": "fragile", "detail": "only without double buffers; CANN may refuse it"}
    return {"verdict": verdict.verdict, "detail": verdict.message or used}
