"""Commands that only read and convert: `import`, `flags` and `split`."""

import json
import logging
import os
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typing_extensions import Unpack

from tilefwk.base.commands import command_line
from tilefwk.base.errors import InputError
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.workload.options import InputOptions

Numbers = Annotated[str | None, typer.Option(metavar="N[,N...]", help="For a model's config.")]


@takes_flags(InputOptions)
def import_workload(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A serve script, a profile or a config.json.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="WORKLOAD", help="The YAML or JSON to write.")
    ],
    soc: options.Soc = None,
    tensor_parallel: Annotated[
        int | None, typer.Option("--tensor-parallel", "--tp", metavar="N", help="For a config.")
    ] = None,
    expert_parallel: Annotated[
        int | None, typer.Option("--expert-parallel", "--ep", metavar="N", help="For a config.")
    ] = None,
    data_parallel: Annotated[
        int | None, typer.Option("--data-parallel", "--dp", metavar="N", help="For a config.")
    ] = None,
    draft_tokens: Annotated[
        int | None, typer.Option(metavar="N", help="For a config: adds its MTP layer's passes.")
    ] = None,
    w8a8: Annotated[bool, typer.Option("--w8a8", help="For a config: int8 matmuls.")] = False,
    batch_sizes: Numbers = None,
    context_lengths: Numbers = None,
    **inputs: Unpack[InputOptions],
) -> None:
    """Write the editable workload behind a profile or a model's config.

    Example: tilefwk import config.json --soc 910B3 --tp 4 --w8a8 --batch-sizes 1,32 -o model.yaml
    """
    from tilefwk.report.text import counted
    from tilefwk.workload import ServingShape, load, workload_from_model, write_workload

    if output.resolve() == path.resolve():
        raise InputError("this would overwrite the input", "give -o another name", file=str(output))
    given: dict[str, Any] = {
        "tensor_parallel": tensor_parallel,
        "expert_parallel": expert_parallel,
        "data_parallel": data_parallel,
        "draft_tokens": draft_tokens,
        "w8a8": w8a8 or None,
        "batch_sizes": _numbers(batch_sizes, "--batch-sizes"),
        "context_lengths": _numbers(context_lengths, "--context-lengths"),
    }
    if shape := {name: value for name, value in given.items() if value is not None}:
        if "kv_lens" in inputs:
            raise InputError("it is for profiles", "use --context-lengths", "--kv-lens")
        if inputs:
            fix = "leave it out, or leave out the options for a config"
            raise InputError("it is for serve scripts", fix, f"--{next(iter(inputs))}")
        workload = workload_from_model(path, soc, ServingShape(**shape))
    else:
        workload = load(path, soc, **inputs)
    write_workload(workload, output)
    for warning in (
        *workload.chip.warnings,
        *(workload.memory.warnings if workload.memory else ()),
    ):
        logging.getLogger(__name__).warning("%s", warning)
    skipped = counted(sum(each.count for each in workload.skipped), "skipped row")
    ops = counted(len(workload.ops), "op") + (f" and {skipped}" if workload.skipped else "")
    print(f"Wrote {ops} for {workload.chip.name}.\nNext:\n  {command_line('tune', output)}")


def _numbers(text: str | None, option: str) -> tuple[int, ...] | None:
    try:
        return None if text is None else tuple(int(word) for word in text.split(","))
    except ValueError:
        raise InputError(
            f"{text!r} is not valid", "give whole numbers, as in 1,32", option
        ) from None


def flags(as_json: options.Json = False) -> None:
    """Show what CANN would really make of AUTOFUSE_FLAGS and AUTOFUSE_DFX_FLAGS.

    Each mistake comes with the corrected string.

    Example: AUTOFUSE_DFX_FLAGS='--att_ub_threshold=30 --att_profiling=true' tilefwk flags
    """
    from tilefwk.autofuse import SETTINGS, read_flags
    from tilefwk.autofuse.settings import MODELLED_DEFAULTS, flag_text
    from tilefwk.report.text import add_row, new_table, printable

    reading = read_flags(os.environ)
    values = MODELLED_DEFAULTS | reading.cann_values
    if as_json:
        warnings = [str(warning) for warning in reading.warnings]
        found = {"set": sorted(reading.values), "corrected": reading.corrected}
        print_json({"settings": values, "warnings": warnings} | found)
        return
    table = new_table("setting", "value", "from", "variable")
    for key, value in values.items():
        origin = "environment" if key in reading.values else "default"
        add_row(table, key, flag_text(value), origin, SETTINGS[key].variable or "(--set only)")
    mistakes = [f"  {printable(str(warning))}" for warning in reading.warnings]
    show([table, "", "Mistakes:" if mistakes else "No mistakes.", *mistakes])
    if reading.corrected:
        lines = (f"  export {name}={shlex.quote(text)}" for name, text in reading.corrected.items())
        show(["", "Corrected:", *map(printable, lines)])


def split(
    path: Annotated[Path, typer.Argument(metavar="FILE.jsonl", help="A splitter input a line.")],
    policy: Annotated[
        str, typer.Option(metavar="vendor|optimal", help="The vendor's split, or the exact best.")
    ] = "vendor",
) -> None:
    """Split attention over cores, and print a line of JSON for each line read.

    Example: tilefwk split examples/split.jsonl --policy optimal
    """
    from tilefwk.split.cases import split_lines

    for result in split_lines(path, policy):
        print(json.dumps(result))
