"""`export`."""

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typing_extensions import Unpack

from tilefwk.base.errors import InputError, MissError, suggest
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import write_file
from tilefwk.cli.request import Request
from tilefwk.workload.options import InputOptions

if TYPE_CHECKING:
    from tilefwk.kinds.target import Target
    from tilefwk.report.export.kernels import Exported
    from tilefwk.serving.plans.results import FlagStudy
    from tilefwk.storage.database import Database
    from tilefwk.workload import Workload

FORMATS = ("bank", "flags", "json", "csv", "header", "raw", "autofuse", "pypto", "triton")
_STRUCT_FORMATS = ("raw", "autofuse")
_TUNE_FIRST = "run `tilefwk tune` on this input first, with the same chip and settings"

log = logging.getLogger(__name__)


@takes_flags(InputOptions)
def export(
    path: options.Input,
    form: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help=f"One of {', '.join(FORMATS)}.")
    ] = "json",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Else standard output. A folder for bank, and for several autofuse files.",
        ),
    ] = None,
    kernel: options.Kernel = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="WORD[,WORD...]",
            help="Your struct's 32-bit words, as field names or numbers; autofuse needs it.",
        ),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit with 3 if a kernel was never tuned.")
    ] = False,
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    **inputs: Unpack[InputOptions],
) -> None:
    """Write tuned tilings in a form that you can apply. It never writes to the store.

    bank is the folder for TUNE_BANK_PATH, which the stock MatMulV3 reads. flags is a shell file,
    json a table by shape bucket, and header C++. raw is one kernel's tiling struct, and autofuse
    the same as a PGO config file. pypto and triton are Python.

    In place of INPUT, the hash of a stored entry will do.

    Example: tilefwk export kernel_details.csv --soc 910B4 --format header -o tilings.h
    """
    from tilefwk.report.export.bank import write_bank
    from tilefwk.report.export.kernels import exported_kernels, timing_text
    from tilefwk.report.export.shell import flags_file
    from tilefwk.report.listing import find_kernel, list_kernels
    from tilefwk.report.text import counted
    from tilefwk.serving.device_findings import DeviceFindings
    from tilefwk.storage.database import Database

    _check_options(form, kernel, layout, output)
    request = Request(path, soc, inputs, assignments, calibration, toolchain)
    with Database(read_only=True) as database:
        workload, target = request.workload_or_entry(database)
        listed = list_kernels(workload, target, database)
        kernels = exported_kernels(listed if kernel is None else [find_kernel(listed, kernel)])
        _check_tuned(kernels, form, strict)
        if form == "bank" and output:
            findings = DeviceFindings(database)
            print(
                write_bank(kernels, target, findings, output, str(path), **workload.options), end=""
            )
            return
        if form == "autofuse" and output and (kernels[1:] or output.is_dir()):
            _write_configs(kernels, output, layout)
            return
        if form == "flags":
            study = _stored_study(workload, target, database)
            content = flags_file(study, workload.ops, target).encode()
            what = "the flags; their times are simulated"
        else:
            content = _content(form, kernels, target.chip.name, layout)
            statuses = Counter(each.status for each in kernels).items()
            what = " and ".join(counted(n, f"{status} kernel") for status, n in statuses)
            what += f"; times are {timing_text(kernels)}"
    if output:
        write_file(output, content, source=path)
    else:
        sys.stdout.buffer.write(content)
    print(f"Exported {what}.", file=sys.stderr)


def _write_configs(kernels: Sequence["Exported"], folder: Path, layout: str | None) -> None:
    """Write AutoFuse's config file for each kernel that gains by one."""
    from tilefwk.base.files import write_output
    from tilefwk.report.export.raw import autofuse_config
    from tilefwk.report.text import printable

    gaining = {each.plan.hash: each for each in kernels if each.result.route == "flags"}
    if not gaining:
        raise InputError("no kernel gains by a config file", "choose one with --kernel")
    files = {each: autofuse_config(each.plan, layout).encode() for each in gaining.values()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        problem = f"cannot be made a folder ({error.strerror})"
        raise InputError(problem, "choose another name", file=str(folder)) from None
    for each, content in files.items():
        write_output(path := folder / f"{each.plan.hash[:8]}_config.txt", content)
        print(printable(f"{path}: {each.result.name}, {each.result.gain:.2f}x {each.plan.timing}"))
    print("Give each file the name of its graph in AutoFuse's PGO folder.")


def _check_options(form: str, kernel: str | None, layout: str | None, output: Path | None) -> None:
    from tilefwk.serving.plans.routes import LAYOUT_BLANK

    if form not in FORMATS:
        raise InputError(f"unknown format {form[:60]!r}", suggest(form, FORMATS), "--format")
    if layout is not None and form not in _STRUCT_FORMATS:
        raise InputError(f"{form} has no struct", "use --format raw or autofuse", "--layout")
    if form == "autofuse" and layout in (None, LAYOUT_BLANK):
        raise InputError(
            "AutoFuse generates a struct for each graph, and CANN runs a config file unchecked",
            "list the words of the struct in your graph's generated code, "
            "as in --layout block_dim,tile_cols,tiles_per_block,0",
            "--layout",
        )
    if kernel is not None and form == "flags":
        raise InputError("flags act on every kernel of a process", "leave it out", "--kernel")
    if form == "bank" and not output:
        raise InputError("a bank is a folder", "give -o FOLDER", "--format")
    if form == "raw" and not output and sys.stdout.isatty():
        raise InputError("raw data is binary", "give -o FILE", "--format")


def _check_tuned(kernels: Sequence["Exported"], form: str, strict: bool) -> None:
    from tilefwk.report.export.kernels import UNTUNED

    untuned = [kernel.result.name for kernel in kernels if kernel.status == UNTUNED]
    names = ", ".join(untuned[:3]) + ", ..." * (len(untuned) > 3)
    problem = f"{len(untuned)} of {len(kernels)} kernels were never tuned ({names})"
    if untuned and strict:
        raise MissError(f"{problem}; {_TUNE_FIRST}")
    if not kernels:
        raise InputError("the input has no kernel to export", "see what `tilefwk estimate` skips")
    if len(untuned) == len(kernels):
        raise InputError(problem, _TUNE_FIRST)
    if untuned and form not in (*_STRUCT_FORMATS, "flags", "bank"):
        log.warning("%s, and are marked %s", problem, UNTUNED)


def _stored_study(workload: "Workload", target: "Target", database: "Database") -> "FlagStudy":
    from tilefwk.search.settings import SearchSettings
    from tilefwk.tuning.pending import find_pending_work
    from tilefwk.tuning.thresholds import best_stored_study

    job = find_pending_work(workload, target, SearchSettings(), database).thresholds
    if job is None:
        problem = "the flags act on no kernel of this input"
        raise InputError(problem, "they need an unpinned vector kernel that AxesReorder tiles")
    if study := best_stored_study(job, database):
        return study
    raise InputError("no flags were tuned for this input", f"{_TUNE_FIRST}, and --trials above 0")


def _content(form: str, kernels: Sequence["Exported"], soc: str, layout: str | None) -> bytes:
    from tilefwk.report.export import header, python_settings, tables

    if form in _STRUCT_FORMATS:
        return _struct(form, kernels, layout)
    writers = {
        "json": tables.json_table,
        "csv": tables.csv_table,
        "header": header.cpp_header,
        "pypto": python_settings.pypto_module,
        "triton": python_settings.triton_module,
    }
    settings = {"pypto": python_settings.pypto_setting, "triton": python_settings.triton_setting}
    if setting_of := settings.get(form):
        lacking = [each.note for k in kernels if (each := setting_of(k.plan)).code is None]
        if len(lacking) == len(kernels):
            raise InputError(lacking[0], "use --format json, header or raw")
        for note in dict.fromkeys(lacking):
            log.warning("%s; kernels left without a setting: %d", note, lacking.count(note))
    return writers[form](kernels, soc).encode()


def _struct(form: str, kernels: Sequence["Exported"], layout: str | None) -> bytes:
    """Give one kernel's struct. It has no room for a remark, so the remarks are warnings."""
    from tilefwk.report.export.raw import autofuse_config, tiling_bytes

    if len(kernels) > 1:
        problem = f"{form} holds one kernel, and there are {len(kernels)}"
        raise InputError(problem, f"choose one, as in --kernel {kernels[0].index}")
    (kernel,) = kernels
    if kernel.result.is_refuted:
        raise InputError(f"{kernel.result.name[:60]} is refuted. {kernel.result.apply_note}")
    if kernel.status == "tuned" and kernel.result.is_tie:
        log.warning("this tiling ties with the default, so there is nothing worth applying")
    for caveat in kernel.result.caveats:
        log.warning("%s", caveat)
    if form == "raw":
        return tiling_bytes(kernel.plan, layout)
    if kernel.plan.template.apply != "flags":
        log.warning("AutoFuse does not compile this kernel, so it reads no config file for it")
    return autofuse_config(kernel.plan, layout).encode()
