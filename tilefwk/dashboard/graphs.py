"""A graph's entry calls simulated kernels. A lookup serves it with the measured ones instead."""

from dataclasses import dataclass, replace

from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, timing_of
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.keys import problem_of
from tilefwk.serving.plans.results import KernelResult, result_of
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields
from tilefwk.storage.database import Database
from tilefwk.upkeep.states import EntryStates


@dataclass(frozen=True)
class MeasuredGraph:
    result: KernelResult
    toolchain: str


def measured_instead(database: Database, hashes: list[str]) -> dict[str, Fields]:
    """The newest measured entry of each one's problem, where there is one."""
    found = {}
    for own, alike in browsing.same_problem(database, hashes).items():
        rows = browsing.entry_columns(database, alike)
        if measured := [row for row in rows if timing_of(row["timer"]) == MEASURED]:
            found[own] = measured[0]
    return found


def measured_graph(database: Database, entry: Entry, states: EntryStates) -> MeasuredGraph | None:
    """As `replay` reports it under the toolchain that last measured one of its kernels."""
    if entry.tiling or not states.can_simulate(entry):
        return None
    measured = measured_instead(database, list(decode_function(entry.value).callees()))
    if not measured:
        return None
    toolchain = max(measured.values(), key=lambda row: row["updated_at"])["timer"].partition(":")[2]
    op, target = problem_of(entry, states.calibration_of(entry))
    plan = serve(op, replace(target, toolchain=toolchain), EntryReader(database))
    return MeasuredGraph(result_of(op, plan), toolchain)
