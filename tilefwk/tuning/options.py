"""A tune's options, declared once for the command, Python, the flow and schedules."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from tilefwk.base.keywords import Help
from tilefwk.search.sampler_choice import NAMES


class SearchOptions(TypedDict, total=False):
    """How hard a kernel is searched. `sampler` is a name or an Optuna sampler."""

    trials: Annotated[
        int | None,
        Help("Optuna trials a kernel. 0 turns Optuna off, and refinement unless --refine.", "N"),
    ]
    sampler: Annotated[
        Any, Help(f"The Optuna sampler: {', '.join(NAMES)}. The first is ours.", "NAME")
    ]
    refine: Annotated[bool | None, Help("Local refinement; on unless --trials is 0.")]


class MeasureOptions(TypedDict, total=False):
    """How a device times the finalists. `measure` and `check` are commands or callables."""

    on_device: Annotated[bool, Help("Time stock operators on the NPU, through torch_npu.")]
    measure: Annotated[
        Any,
        Help("Time the finalists with it. It gets a JSON file's path, last or for {}.", "COMMAND"),
    ]
    check: Annotated[
        Any, Help("Gets the same file after a run; exits with 0 if it was right.", "COMMAND")
    ]
    measure_budget: Annotated[int | None, Help("The most device runs in all (1000).", "N")]
    measure_candidates: Annotated[
        int | None, Help("Tilings to measure for a kernel (6; a custom kernel, 30).", "N")
    ]
    measure_repeats: Annotated[int | None, Help("Runs of each finalist (3).", "N")]
    measure_timeout: Annotated[float | None, Help("After which a run is killed (300).", "SECONDS")]
    device: Annotated[
        list[int | str] | int | str | None,
        Help("The device to measure on (0), or several: 0,1,2,3.", "IDS"),
    ]


class TuneOptions(SearchOptions, MeasureOptions, total=False):
    """Those that a schedule takes too, and the rest."""

    retry_failed: Annotated[bool, Help("Measure again the tilings that failed before.")]
    algo: Annotated[str | None, Help("The PGO algorithm.", "core_select|pruning")]
    step_max: Annotated[
        int | None, Help("The largest stride between tile sizes under pruning.", "N")
    ]
    seed: Annotated[int | None, Help("The same seed gives the same winners (0).", "N")]
    evaluations: Annotated[int | None, Help("The most candidates to time for a kernel.", "N")]
    seconds: Annotated[float | None, Help("The longest to search for a kernel.", "N")]
    workers: Annotated[int | None, Help("Processes that search (1).", "N")]
    dask: Annotated[str | None, Help("Search on this Dask cluster's workers.", "ADDRESS")]


def picked(options: Mapping[str, Any], group: type, *more: str) -> dict[str, Any]:
    """Return those of the options that belong to a group, or that `more` names."""
    return {name: options[name] for name in (*group.__annotations__, *more) if name in options}
