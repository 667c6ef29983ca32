"""All that the store knows of one kernel or graph."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED
from tilefwk.dashboard.landscape import Landscape, threshold_landscape
from tilefwk.dashboard.tables import ABSENT, DAMAGED, entry_rows_of
from tilefwk.dashboard.timeline import Bar, busiest_timeline
from tilefwk.plans.kernel import stored_plan
from tilefwk.plans.keys import measurements_hash, problem_of, whole_op
from tilefwk.report.configs import config_results
from tilefwk.report.explanation import Explanation, explain_kernel
from tilefwk.storage.browsing import Fields, results_of_kernel
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_parents
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.storage.searches import SearchRecord, read_searches
from tilefwk.upkeep.states import UNKNOWN, EntryStates

_MOST_RUNS = 8
_MOST_GRAPHS = 20


@dataclass(frozen=True)
class Kernel:
    row: Fields  # its row among the entries; without one, the last result of a run
    runs: list[Fields]
    searches: list[SearchRecord]
    graphs: list[Fields]  # that call it
    damage: str | None = None
    op: Fields = field(default_factory=dict)
    tiling: Fields = field(default_factory=dict)
    calibration: str | None = None
    children: list[Fields] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    explanation: Explanation | None = None
    timelines: dict[str, list[Bar]] = field(default_factory=dict)  # `default` and `tuned`
    landscape: Landscape | None = None


def read_kernel(database: Database, function_hash: str) -> Kernel | None:
    """None if neither an entry nor a run knows the hash."""
    runs = results_of_kernel(database, function_hash, _MOST_RUNS)
    rows = entry_rows_of(database, [function_hash]) or [run | {"state": ABSENT} for run in runs]
    if not rows:
        return None
    kernel = Kernel(
        row=rows[0],
        runs=runs,
        searches=read_searches(database, function_hash),
        graphs=entry_rows_of(database, read_parents(database, [function_hash])[:_MOST_GRAPHS]),
    )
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


def _with_contents(kernel: Kernel, entry: Entry, database: Database) -> Kernel:
    calls = Counter(decode_function(entry.value).callees())
    children = [row | {"count": calls[row["hash"]]} for row in entry_rows_of(database, list(calls))]
    return replace(kernel, op=whole_op(entry), tiling=entry.tiling, children=children)


def _with_plan(kernel: Kernel, entry: Entry, database: Database) -> Kernel:
    states = EntryStates(database)
    if entry.key.timing != MEASURED and not states.can_simulate(entry):
        return kernel  # today's model would give it other times than its stored ones
    calibration = states.calibration_of(entry)
    kernel = replace(kernel, calibration=calibration.name if calibration else None)
    op, target = problem_of(entry, calibration)
    if kernel.children:
        return kernel
    if entry.key.timing == MEASURED:
        runs = read_measurements(database, measurements_hash(op, target))
        kernel = replace(kernel, measurements=[each for each in runs if each.has_run])
    plan = stored_plan(op, target, entry, decode_function(entry.value))
    if not plan.has_simulation:
        with suppress(InputError):  # its default may need callables, which are not stored
            configs = config_results(database, op, target, plan.tiling)
            kernel = replace(kernel, explanation=explain_kernel(plan, configs=configs))
        return kernel
    return replace(
        kernel,
        explanation=explain_kernel(plan),
        timelines={"default": busiest_timeline(plan.default), "tuned": busiest_timeline(plan)},
        landscape=threshold_landscape(op, target),
    )
