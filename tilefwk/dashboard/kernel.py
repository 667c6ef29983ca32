"""All that the store knows of one kernel or graph."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from tilefwk.base.commands import command_line
from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED
from tilefwk.dashboard.commands import commands_alone, kernel_commands
from tilefwk.dashboard.landscape import Landscape, threshold_landscape
from tilefwk.dashboard.timeline import Bar, busiest_timeline
from tilefwk.kinds.registry import kind_named
from tilefwk.report.advice.commands import Commands
from tilefwk.report.configs import config_results
from tilefwk.report.explanation import Explanation, explain_kernel
from tilefwk.report.stored_results import (
    ABSENT,
    DAMAGED,
    ResultRow,
    entry_rows_of,
    held_to_devices,
    reported_rows,
)
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.kernel import stored_plan
from tilefwk.serving.plans.keys import measurements_hash, problem_of, whole_op
from tilefwk.serving.plans.results import KernelResult, result_of
from tilefwk.storage.browsing import Fields, find_run, runs_of_kernel, same_problem
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_parents
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import read_searches
from tilefwk.upkeep.states import CURRENT, UNKNOWN, EntryStates

_MOST_RUNS = 8
_MOST_GRAPHS = 20


@dataclass(frozen=True)
class KernelPage:
    result: KernelResult
    origin: Fields  # its entry's state and columns, and the run that reported the result
    runs: list[int]
    searches: list[SearchRecord]
    graphs: list[ResultRow]  # that call it
    measured: list[
        ResultRow
    ]  # the entries that lookups serve in its place, under their toolchain tags
    commands: dict[str, str] = field(default_factory=dict)  # by what they are for
    damage: str | None = None
    op: Fields = field(default_factory=dict)
    calibration: str | None = None
    measurements: list[Measurement] = field(default_factory=list)
    explanation: Explanation | None = None
    timelines: dict[str, list[Bar]] = field(default_factory=dict)  # `default` and `tuned`
    landscape: Landscape | None = None

    @property
    def children(self) -> list[ResultRow]:
        leaves = self.result.leaves if self.result.children else []
        run = {"run_id": self.origin.get("run_id")}
        return [ResultRow(each, run) for each in sorted(leaves, key=lambda each: -each.saved_us)]

    def to_json(self) -> Fields:
        lists = {name: getattr(self, name) for name in ("graphs", "measured", "children")}
        return (
            asdict(self)
            | {name: [row.to_json() for row in rows] for name, rows in lists.items()}
            | {
                "result": self.result.to_json(),
                "row": ResultRow(self.result, self.origin).to_json(),
            }
            | {"explanation": self.explanation and self.explanation.to_json()}
        )


def read_kernel(database: Database, function_hash: str, run_id: int | None) -> KernelPage | None:
    """Read a kernel as that run reported it, else as its entry stands. None if neither knows it."""
    entry_row = next(iter(entry_rows_of(database, [function_hash])), None)
    reported = reported_rows(database, [function_hash], run_id).get(function_hash)
    if not entry_row:
        if not reported:
            return None
        row = ResultRow(reported.result, reported.origin | {"state": ABSENT})
    elif reported and run_id is not None:
        (result,) = held_to_devices(database, [reported.result])
        names = {entry_row.result.name, *entry_row.result.other_names} - {result.name}
        result = replace(result, other_names=tuple(sorted(names)))
        row = ResultRow(result, entry_row.origin | reported.origin)
    else:
        row = entry_row
    alike = same_problem(database, [function_hash]).get(function_hash, [function_hash])
    is_measured = row.result.timing == MEASURED  # its graphs call its simulated entry
    parents = read_parents(database, alike if is_measured else [function_hash])
    others = [] if is_measured else entry_rows_of(database, alike)
    kernel = KernelPage(
        row.result,
        row.origin,
        runs_of_kernel(database, function_hash, _MOST_RUNS),
        read_searches(database, function_hash),
        graphs=entry_rows_of(database, parents[:_MOST_GRAPHS]),
        measured=[each for each in others if each.result.timing == MEASURED],
    )
    run = find_run(database, row.origin["run_id"]) if "run_id" in row.origin else None
    of_run = Commands(**run.summary.get("commands", {})) if run else Commands()
    entry = read_entries(database, [function_hash]).get(function_hash)
    if entry is None:
        return replace(kernel, commands=kernel_commands(row.result, of_run, function_hash))
    shown = {"See it in the terminal": command_line("cache", ["show", function_hash])}
    kernel = replace(kernel, commands=shown)
    try:
        if isinstance(entry, DamagedEntryError):
            raise entry
        return _with_entry(replace(kernel, op=whole_op(entry)), entry, of_run, database)
    except (DamagedEntryError, InputError) as damage:
        return replace(kernel, origin=kernel.origin | {"state": DAMAGED}, damage=str(damage))


def _with_entry(
    kernel: KernelPage, entry: Entry, of_run: Commands, database: Database
) -> KernelPage:
    states, result = EntryStates(database), kernel.result
    is_measured = entry.key.timing == MEASURED
    if kernel.origin["state"] == UNKNOWN or not (is_measured or states.can_simulate(entry)):
        return kernel  # today's model would give it other times than its stored ones
    calibration = states.calibration_of(entry)
    op, target = problem_of(entry, calibration)
    if kind_named(op.kind).compose:
        toolchain = of_run.options.get("toolchain")
        kernel = replace(kernel, origin=kernel.origin | {"toolchain": toolchain or ""})
        target = replace(target, toolchain=kernel.origin["toolchain"])
        if not result.children:
            result = result_of(op, serve(op, target, EntryReader(database)))
    else:
        plan = stored_plan(op, target, entry, decode_function(entry.value))
        plan = DeviceFindings(database).judged(plan, target)
        runs = read_measurements(database, measurements_hash(op, target)) if is_measured else []
        kernel = replace(kernel, measurements=[each for each in runs if each.has_run])
        with suppress(*[InputError] * (not plan.has_simulation)):  # callables are not stored
            if "run_id" not in kernel.origin:
                result = replace(result_of(op, plan), other_names=result.other_names)
            configs = config_results(database, op, target, plan.tiling)
            kernel = replace(kernel, explanation=explain_kernel(plan, result, configs))
        if plan.has_simulation:
            timelines = {"default": busiest_timeline(plan.default), "tuned": busiest_timeline(plan)}
            kernel = replace(kernel, timelines=timelines, landscape=threshold_landscape(op, target))
    # These name the entry, since the run's input may have changed or gone.
    stored = Commands(entry.key.hash, {"toolchain": target.toolchain or None})
    measuring = commands_alone(op, target, entry.key.hash)
    is_current = kernel.origin["state"] == CURRENT
    return replace(
        kernel,
        result=result,
        calibration=calibration.name if calibration else None,
        commands=kernel_commands(result, stored, "", measuring) if is_current else kernel.commands,
    )
