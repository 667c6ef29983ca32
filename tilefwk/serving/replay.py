"""Serving a whole workload from the store."""

from tilefwk.kinds.target import Target
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.keys import function_key, measured_key
from tilefwk.serving.plans.results import Report
from tilefwk.serving.reporting import each_op, report_of
from tilefwk.serving.usage import Tally, UsageWriter
from tilefwk.storage.database import Database
from tilefwk.workload import Workload


def replay_workload(
    workload: Workload, target: Target, database: Database, *, run_in_numpy: bool = False
) -> Report:
    """Serve every op from checked bytes, and record the hits and misses."""
    usage, plans = UsageWriter(database), served_plans(workload, target, database)
    for op, plan in zip(workload.ops, plans, strict=True):
        usage.note(Tally(op, target, plan, count=1))
    report = report_of(workload, plans, run_in_numpy=run_in_numpy)
    usage.flush()
    return report


def served_plans(
    workload: Workload, target: Target, database: Database, entries: EntryReader | None = None
) -> list[Plan]:
    entries = entries or EntryReader(database)
    keys = [function_key(op, target) for op in workload.ops]
    entries.fetch(each.hash for key in keys for each in (measured_key(key, target), key))
    return each_op(workload, lambda index, op: serve(op, target, entries, keys[index]))
