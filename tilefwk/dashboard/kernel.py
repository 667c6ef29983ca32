"""All that the store knows of one kernel or graph."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilefwk.base.commands import command_line
from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED
from tilefwk.dashboard.commands import commands_alone, commands_of_run, kernel_commands
from tilefwk.dashboard.graphs import measured_graph, measured_instead
from tilefwk.dashboard.landscape import Landscape, threshold_landscape
from tilefwk.dashboard.tables import ABSENT, DAMAGED, entry_rows_of, result_row
from tilefwk.dashboard.timeline import Bar, busiest_timeline
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.report.configs import config_results
from tilefwk.report.explanation import Explanation, explain_kernel
from tilefwk.report.run_record import verdict_of
from tilefwk.serving.plans.kernel import stored_plan
from tilefwk.serving.plans.keys import measurements_hash, problem_of, whole_op
from tilefwk.serving.wrong_tilings import WrongTilings
from tilefwk.storage.browsing import Fields, find_run, results_of_kernel, same_problem
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_parents
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.storage.searches import SearchRecord, read_searches
from tilefwk.upkeep.states import UNKNOWN, EntryStates

_MOST_RUNS = 8
_MOST_GRAPHS = 20


@dataclass(frozen=True)
class KernelPage:
    row: Fields  # its row among the entries; without one, the last result of a run
    runs: list[Fields]
    searches: list[SearchRecord]
    graphs: list[Fields]  # that call it
    result: Fields = field(default_factory=dict)  # its verdict and route; empty if unknown
    commands: dict[str, str] = field(default_factory=dict)  # by what they are for
    measured: Fields | None = None  # the entry that lookups serve in its place
    toolchain: str = ""
    damage: str | None = None
    op: Fields = field(default_factory=dict)
    tiling: Fields = field(default_factory=dict)
    calibration: str | None = None
    children: list[Fields] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    explanation: Explanation | None = None
    timelines: dict[str, list[Bar]] = field(default_factory=dict)  # `default` and `tuned`
    landscape: Landscape | None = None


def read_kernel(database: Database, function_hash: str) -> KernelPage | None:
    """None if neither an entry nor a run knows the hash."""
    runs = list(map(result_row, results_of_kernel(database, function_hash, _MOST_RUNS)))
    rows = entry_rows_of(database, [function_hash]) or [run | {"state": ABSENT} for run in runs]
    if not rows:
        return None
    alike = same_problem(database, [function_hash]).get(function_hash, [function_hash])
    is_measured = rows[0]["timing"] == MEASURED  # its graphs call its simulated entry
    parents = read_parents(database, alike if is_measured else [function_hash])
    kernel = KernelPage(
        row=rows[0],
        runs=runs,
        searches=read_searches(database, function_hash),
        graphs=entry_rows_of(database, parents[:_MOST_GRAPHS]),
        measured=None if is_measured else measured_instead(database, alike).get(function_hash),
        toolchain=rows[0].get("timer", "").partition(":")[2] if is_measured else "",
    )
    kernel = _with_entry(kernel, database)
    # Only a run knows the profile, which may refute a gain, and the input that a command names.
    for row in runs:
        is_same = all(math.isclose(row[t], kernel.row[t]) for t in ("default_us", "time_us"))
        if is_same and (run := find_run(database, row["run_id"])):
            commands = commands_of_run(run)
            lines = kernel_commands(row, commands) if commands.path else kernel.commands
            kernel = replace(kernel, result=row, commands=lines)
            break
    shown = {"See it in the terminal": command_line("cache", ["show", function_hash])}
    is_stored = kernel.row["state"] != ABSENT
    return replace(kernel, commands=shown) if is_stored and not kernel.commands else kernel


def _with_entry(kernel: KernelPage, database: Database) -> KernelPage:
    function_hash = kernel.row["hash"]
    entry = read_entries(database, [function_hash]).get(function_hash)
    if entry is None:
        return replace(kernel, tiling=kernel.row.get("tiling", {}))
    if isinstance(entry, DamagedEntryError):
        return replace(kernel, damage=str(entry))
    try:
        kernel = _with_contents(kernel, entry, database)
        return kernel if kernel.row["state"] == UNKNOWN else _with_plan(kernel, entry, database)
    except (DamagedEntryError, InputError) as damage:
        return replace(kernel, row=kernel.row | {"state": DAMAGED}, damage=str(damage))


def _with_contents(kernel: KernelPage, entry: Entry, database: Database) -> KernelPage:
    calls = Counter(decode_function(entry.value).callees())
    for own, row in measured_instead(database, list(calls)).items():
        calls[row["hash"]] = calls.pop(own)
    children = _with_counts(database, calls)
    return replace(kernel, op=whole_op(entry), tiling=entry.tiling, children=children)


def _with_counts(database: Database, calls: dict[str, int]) -> list[Fields]:
    return [row | {"count": calls[row["hash"]]} for row in entry_rows_of(database, list(calls))]


def _with_plan(kernel: KernelPage, entry: Entry, database: Database) -> KernelPage:
    states = EntryStates(database)
    if entry.key.timing != MEASURED and not states.can_simulate(entry):
        return kernel  # today's model would give it other times than its stored ones
    calibration = states.calibration_of(entry)
    kernel = replace(kernel, calibration=calibration.name if calibration else None)
    op, target = problem_of(entry, calibration)
    if kernel.children:
        if not (graph := measured_graph(database, entry, states)):
            return kernel
        children = _with_counts(database, {each.hash: each.count for each in graph.result.children})
        return replace(kernel, children=children, toolchain=graph.toolchain)
    if entry.key.timing == MEASURED:
        runs = read_measurements(database, measurements_hash(op, target))
        kernel = replace(kernel, measurements=[each for each in runs if each.has_run])
    plan = stored_plan(op, target, entry, decode_function(entry.value))
    plan = WrongTilings(database).without_unread_bank(plan, target)
    if not plan.has_simulation:
        with suppress(InputError):  # its default may need callables, which are not stored
            configs = config_results(database, op, target, plan.tiling)
            kernel = _explained(kernel, explain_kernel(plan, configs=configs), op, target)
        return kernel
    return replace(
        _explained(kernel, explain_kernel(plan), op, target),
        timelines={"default": busiest_timeline(plan.default), "tuned": busiest_timeline(plan)},
        landscape=threshold_landscape(op, target),
    )


def _explained(kernel: KernelPage, explanation: Explanation, op: Op, target: Target) -> KernelPage:
    result = verdict_of(explanation)
    result |= {name: getattr(explanation, name) for name in ("hash", "apply", "route")}
    commands = kernel_commands(result, *commands_alone(op, target, explanation.hash))
    return replace(kernel, explanation=explanation, result=result, commands=commands)
