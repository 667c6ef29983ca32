"""`prove-bank`."""

import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typing_extensions import Unpack

from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.workload.options import InputOptions

if TYPE_CHECKING:
    from tilefwk.tuning.device.bank_proof import RecordProof


@takes_flags(InputOptions)
def prove_bank(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="The folder for TUNE_BANK_PATH.")
    ],
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[INPUT]", help="What it was made for: the true types and sizes."),
    ] = None,
    soc: Annotated[
        str | None, options.described("CHIP", "If the device's own name is not known.")
    ] = None,
    device: Annotated[str, typer.Option(metavar="ID", help="The device to run on.")] = "0",
    measure_repeats: Annotated[int, typer.Option(metavar="N", help="Runs of each record.")] = 3,
    measure_timeout: Annotated[
        float | None, options.described("SECONDS", "After which a run is killed (300).")
    ] = None,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """Run each record of a bank on the NPU: did it take effect, is it right, what does it gain?

    The exit code is 1 unless every record is right and no slower. No export repeats a failed one.

    Example: tilefwk prove-bank bank kernel_details.csv
    """
    from tilefwk.base.hardware import find_chip
    from tilefwk.kinds.target import Target
    from tilefwk.report.text import counted, printable, table_of, wrapped
    from tilefwk.tuning.device.bank_proof import loadable_records, prove_records
    from tilefwk.tuning.device.device import open_devices
    from tilefwk.tuning.device.installation import HARNESS, find_installation
    from tilefwk.tuning.device.settings import MeasureSettings
    from tilefwk.workload import load

    if not folder.is_dir():
        fix = "give the folder that `export --format bank` wrote"
        raise InputError("this is no folder", fix, file=str(folder))
    settings = MeasureSettings(HARNESS, repeats=measure_repeats, device=device)
    if measure_timeout is not None:
        settings = replace(settings, timeout=measure_timeout)
    if settings.devices[1:]:
        raise InputError("a proof runs on one device", "name one", "device")
    found = find_installation(settings.devices, "prove-bank")
    soc = soc or found.chip_name
    target = found.target(Target(find_chip(soc)), "prove-bank")
    records = loadable_records(folder, target.chip)
    ops = load(path, soc, **inputs).ops if path else ()
    proofs = []
    with open_devices(settings.devices) as (own,):
        for proof in prove_records(records, folder, ops, target, settings, own):
            proofs.append(proof)
            done = f"{len(proofs)} of {len(records)}: {proof.name[:60]}: {proof.verdict}"
            print(printable(done), file=sys.stderr)
    if as_json:
        facts = {"soc": target.chip.name, "toolchain": target.toolchain, "runs": own.runs}
        print_json(facts | {"records": list(map(asdict, proofs)), "warnings": found.warnings})
    else:
        notes = [f"{each.name}: {each.note}." for each in proofs if each.note]
        notes += [f"Warning: {each}" for each in found.warnings]
        heading = f"{target.chip.name}, {target.toolchain}: {counted(len(proofs), 'record')}"
        show([printable(heading), "", table_of(list(map(_cells, proofs))), ""])
        show([f"Times are us a launch, from {counted(own.runs, 'run')}.", *map(wrapped, notes)])
    if failed := sum(not each.passes for each in proofs):
        raise TilefwkError(
            f"{failed} of {counted(len(proofs), 'record')} did not pass; run `tilefwk tune "
            "--on-device` on the input, and export again"
        )


def _cells(proof: "RecordProof") -> dict[str, str]:
    from tilefwk.report.text import time_text

    return {
        "kernel": proof.name[:60],
        "took effect": {True: "yes", False: "no", None: "?"}[proof.took_effect],
        "numbers": {True: "right", False: "WRONG", None: "?"}[proof.is_right],
        ">stock": time_text(proof.stock_us) if proof.stock_us else "",
        ">bank": time_text(proof.time_us) if proof.time_us else "",
        ">gain": f"{proof.gain:.2f}x" if proof.gain else "",
        "verdict": proof.verdict,
    }
