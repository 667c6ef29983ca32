"""`compare`."""

import math
import re
from pathlib import Path
from typing import Annotated

import typer
from typing_extensions import Unpack

from tilefwk.base.errors import InputError, RegressionError
from tilefwk.cli import options
from tilefwk.cli.options import takes_flags
from tilefwk.cli.output import print_json, show
from tilefwk.workload.options import InputOptions


@takes_flags(InputOptions)
def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="A profile or a workload.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A later one.")],
    fail_above: Annotated[
        str | None, options.described("PERCENT", "Exit with 4 if the total grew by more.")
    ] = None,
    steps: Annotated[
        str | None, options.described("OLD,NEW", "The steps in each, where the rows do not show.")
    ] = None,
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    top: options.Top = options.DEFAULT_TOP,
    as_json: options.Json = False,
    **inputs: Unpack[InputOptions],
) -> None:
    """Say what got slower, faster or more frequent between two inputs. It uses no store.

    Example: tilefwk compare monday.csv tuesday.csv --fail-above 2
    """
    from tilefwk.report.comparison import compare_workloads
    from tilefwk.report.comparison_view import comparison_view
    from tilefwk.serving.targets import resolve_setup
    from tilefwk.workload.loading import load_to_compare

    limit = None if fail_above is None else _percent(fail_above)
    step_counts = None if steps is None else _step_counts(steps)
    setup = resolve_setup(options.settings_from(assignments), calibration)
    before, after = load_to_compare((old, new), soc, inputs)
    comparison = compare_workloads(before, after, setup, step_counts)
    if as_json:
        print_json(comparison.to_json())
    else:
        show(comparison_view(comparison, top))
    if limit is not None and comparison.needs_steps:
        problem = "the rows do not show how many steps each input holds, and their launches differ"
        raise InputError(problem, "give the numbers as --steps OLD,NEW", "--fail-above")
    if limit is not None and comparison.batches_differ:
        problem = "no batch size occurs in both inputs, so their steps do different work"
        raise InputError(problem, "profile both under the same load", "--fail-above")
    if limit is not None and comparison.grew_by_more_than(limit):
        worst = max(comparison.kernels, key=lambda kernel: kernel.change_us)
        total = f"the total of {comparison.subject}" if comparison.subject else "the total"
        raise RegressionError(f"{total} grew by more than {limit:g}%, most of all {worst.name}")


def _percent(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        fix = "give a percentage from 0 up, such as 2.5"
        raise InputError(f"{text[:40]!r} is not allowed", fix, "--fail-above")
    return percent


def _step_counts(text: str) -> tuple[int, int]:
    if found := re.fullmatch(r" *([1-9][0-9]{0,8}) *, *([1-9][0-9]{0,8}) *", text):
        return int(found[1]), int(found[2])
    raise InputError(f"{text[:40]!r} is not allowed", "give two counts, such as 5,10", "--steps")
