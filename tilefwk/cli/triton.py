"""`check-triton`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilefwk.base.errors import InputError, TilefwkError, located
from tilefwk.cli import options
from tilefwk.cli.output import print_json, show

if TYPE_CHECKING:
    from tilefwk.integrations.triton.compiler import Verdict


def check_triton(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python file.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENT...]", help="For the script.")
    ] = None,
    soc: Annotated[
        str | None, typer.Option(metavar="CHIP", help="Else the `soc` of each decorator.")
    ] = None,
    run: Annotated[
        bool, typer.Option("--run", help="Interpret each launch, for a script that reads results.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For compiling one config.")
    ] = 60.0,
    as_json: options.Json = False,
) -> None:
    """Ask the vendor's compiler which configs of a script's autotuned kernels fit the chip.

    It runs the script without an NPU, so let that make its tensors on `cpu` or `meta`. It exits
    with 1 if a kernel has no config that fits.

    Example: tilefwk check-triton examples/triton/rms_norm.py --soc 910B2
    """
    from tilefwk.base.hardware import find_chip
    from tilefwk.integrations.triton.script import check_script
    from tilefwk.report.text import printable, table_of, tiling_text

    if not script.is_file():
        raise InputError("there is no such file", "give a Python script", file=str(script))
    with located(place="--soc"):
        chip = None if soc is None else find_chip(soc)
    checked = check_script(script, arguments or (), chip, run=run, timeout=timeout)
    if as_json:
        kernels = [
            {"name": kernel.name, "soc": kernel.soc, "fits": kernel.fits}
            | {"configs": [{"config": fields} | asdict(each) for fields, each in kernel.configs]}
            for kernel in checked.kernels
        ]
        print_json({"kernels": kernels})
    for kernel in () if as_json else checked.kernels:
        rows = [
            {"config": tiling_text(fields), "verdict": each.verdict, "buffers": _detail(each)}
            for fields, each in kernel.configs
        ]
        show([printable(f"{kernel.name} on {kernel.soc}"), table_of(rows), ""])
    if checked.failure:
        fix = "" if run else "; its kernels were not run, so add --run if it reads their results"
        raise TilefwkError(f"{script} stopped early ({checked.failure}){fix}")
    if not checked.kernels:
        fix = "let it call a kernel that has @tilefwk.autotune or @triton.autotune"
        raise InputError("it launches no autotuned kernel", fix, file=str(script))
    if unfit := [kernel.name for kernel in checked.kernels if not kernel.fits]:
        raise TilefwkError(f"no config fits: {', '.join(unfit)}; add one with smaller blocks")


def _detail(verdict: "Verdict") -> str:
    used = ", ".join(f"{name} {size:,} bytes" for name, size in verdict.used_bytes.items())
    is_single = "enable-auto-multi-buffer" in verdict.dropped
    return verdict.message or used + ", only without double buffers" * is_single
