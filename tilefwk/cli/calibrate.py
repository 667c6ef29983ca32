"""`calibrate`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typing_extensions import Unpack

from tilefwk.base.errors import InputError
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.cli.request import Request
from tilefwk.workload.options import InputOptions

if TYPE_CHECKING:
    from tilefwk.tuning.calibrate.calibration import CalibrationReport

log = logging.getLogger(__name__)


@takes_flags(InputOptions)
def calibrate(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PROFILE]...", help="Profiles, or workloads with measured_us."),
    ] = None,
    soc: options.Soc = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="What to save it as; by default the chip's name."
        ),
    ] = None,
    list_saved: Annotated[
        bool, typer.Option("--list", help="List the saved calibrations instead.")
    ] = False,
    assignments: options.Set = None,
    toolchain: options.Toolchain = None,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """Fit the cost model to your profiles, and to the device runs of `tune --measure`.

    It saves the op kinds that it then predicts better, on rows left out of the fit.

    Example: tilefwk calibrate kernel_details.csv --soc 910B4 --name lab
    """
    from tilefwk import api
    from tilefwk.base.hardware import find_chip
    from tilefwk.workload import Workload, load

    if list_saved:
        if any((paths, soc, name, inputs, assignments, toolchain)):
            raise InputError("--list takes no input and no option but --json", "remove them")
        _list_saved(as_json)
        return
    if inputs and not paths:
        flag = f"--{next(iter(inputs)).replace('_', '-')}"
        raise InputError(f"{flag} applies to an input, such as a profile", "give one, or remove it")
    workloads = [load(path, soc, **inputs) for path in paths or ()]
    if soc and not workloads:
        workloads = [Workload(find_chip(soc), ())]
    settings = options.settings_from(assignments)
    report = api.fit_calibration(*workloads, name=name, settings=settings, toolchain=toolchain)
    if as_json:
        print_json(report.to_json())
        return
    _print_report(report)
    if report.path and paths:
        request = Request(paths[0], soc, inputs, assignments, report.name, toolchain)
        show(["", "Next:", f"  {request.command('tune')}"])


def _print_report(report: "CalibrationReport") -> None:
    from tilefwk.report.text import add_row, new_table
    from tilefwk.tuning.calibrate.calibration import FEWEST_SHAPES

    verdicts = {
        "better": "better: saved",
        "no better": "no gain beyond chance: left as it was",
        "too few shapes": f"too few shapes: a fit needs {FEWEST_SHAPES}",
    }
    table = new_table("Kind", ">Rows", ">Shapes", ">Before", ">After", "Result")
    for each in report.kinds:
        before = f"{each.before_percent:.1f}%"
        after = "-" if each.after_percent is None else f"{each.after_percent:.1f}%"
        add_row(table, each.kind, each.rows, each.shapes, before, after, verdicts[each.verdict])
    show(["Median error of simulated against measured time, on shapes left out of the fit", table])
    if report.path is None:
        show(["", "Nothing was saved."])
        return
    use = f"--calibration {report.name}, or set TILEFWK_CALIBRATION={report.name}"
    show(["", f"Saved as {report.path}", f"To use it, pass {use}"])


def _list_saved(as_json: bool) -> None:
    from tilefwk.base.hardware.chip import known_chips
    from tilefwk.report.text import add_row, new_table
    from tilefwk.sim.calibrations import load_calibration, saved_calibration_names

    saved = []
    for name in saved_calibration_names():
        try:
            each = load_calibration(name)
        except InputError as error:
            log.warning("%s", error)
            continue
        families = {
            chip.family for chip in known_chips().values() if chip.npu_arch == each.npu_arch
        }
        saved.append({"name": name, "families": sorted(families), "kinds": sorted(each.values)})
    if as_json:
        print_json(saved)
        return
    table = new_table("Name", "Chips", "Kinds")
    for row in saved:
        add_row(table, row["name"], ", ".join(row["families"]), ", ".join(row["kinds"]))
    show([table if saved else "No calibration is saved; make one with `tilefwk calibrate`."])
