"""Reports on a whole workload: from the store (`replay`) or without it (`estimate`)."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace

from tilefwk.cache.key import SIMULATED
from tilefwk.errors import located
from tilefwk.ops.record import Op
from tilefwk.ops.target import Target
from tilefwk.serving.execution import execute
from tilefwk.serving.gains import is_tie
from tilefwk.serving.graph_plan import GraphPlan, Plan
from tilefwk.serving.keys import function_key, measured_key
from tilefwk.serving.plan import plan_of
from tilefwk.serving.planner import serve, unserved
from tilefwk.serving.results import KernelResult, Report, UntimedKernel
from tilefwk.serving.shelf import Shelf
from tilefwk.serving.usage import Tally, UsageWriter
from tilefwk.storage.database import Database
from tilefwk.workload import Skipped, Workload

_NO_MODEL = "no cost model times a custom kernel"
_UNMEASURED = f"{_NO_MODEL}; measure it with `tilefwk tune --measure COMMAND`, then `replay` it"
_PINNED = f"{_NO_MODEL}, and a pinned one is not measured; remove its `tiling` to tune it"


def estimate_workload(workload: Workload, target: Target) -> Report:
    plans = _each_op(workload, lambda _, op: unserved(op, target))
    return report_of(workload, plans, result_of)


def replay_workload(
    workload: Workload, target: Target, database: Database, *, run_in_numpy: bool = False
) -> Report:
    """Serve every op, simulate the served bytes, and record the hits and misses."""
    usage = UsageWriter(database)

    def noted_plans() -> Iterator[tuple[Op, Plan]]:
        for op, plan in served_plans(workload, target, database):
            usage.note(Tally(op, target, plan, count=1))
            yield op, plan

    def result(op: Op, plan: Plan) -> KernelResult:
        return result_of(op, plan, executed=execute(plan) if run_in_numpy else None)

    report = report_of(workload, noted_plans(), result)
    usage.flush()
    return report


def report_of(
    workload: Workload, plans: Iterable[tuple[Op, Plan]], result: Callable[[Op, Plan], KernelResult]
) -> Report:
    """A plan without a time is listed as untimed and as skipped, and never reaches `result`."""
    kernels, untimed, skipped = [], [], list(workload.skipped)
    for op, plan in plans:
        if plan.is_timed:
            kernels.append(result(op, plan))
            continue
        untimed.append(
            UntimedKernel(op.label, op.kind, op.count, plan.hash, plan.source, plan.tiling)
        )
        reason = _PINNED if op.tiling else _UNMEASURED
        skipped.append(Skipped(op.label, op.count, op.count * (op.measured_us or 0.0), reason))
    return Report(workload.chip.name, tuple(kernels), tuple(skipped), untimed=tuple(untimed))


def served_plans(
    workload: Workload, target: Target, database: Database, shelf: Shelf | None = None
) -> Iterator[tuple[Op, Plan]]:
    shelf, keys = shelf or Shelf(database), [function_key(op, target) for op in workload.ops]
    shelf.fetch(each.hash for key in keys for each in (measured_key(key, target), key))
    return _each_op(workload, lambda index, op: serve(op, target, shelf, keys[index]))


def result_of(
    op: Op, plan: Plan, tuned: Collection[str] = (), executed: str | None = None
) -> KernelResult:
    """`tuned` holds the hashes that this run searched."""
    plan = as_reported(plan)
    children = tuple(
        replace(result_of(child.op, child, tuned), count=count)
        for child, count in Counter(plan.children).items()
    )
    was_tuned = plan.hash in tuned or any(child.source == "tuned" for child in children)
    return KernelResult(
        name=op.label,
        kind=op.kind,
        count=op.count,
        hash=plan.hash,
        source="tuned" if was_tuned and plan.source == "cache" else plan.source,
        timing=plan.timing,
        default_us=plan.default_us,
        time_us=plan.time_us,
        bound_us=plan.bound_us,
        measured_us=op.measured_us,
        tiling=plan.tiling,
        baseline=plan.baseline,
        apply=plan.apply,
        assumed=op.assumed,
        references_us=references_us(plan),
        children=children,
        executed=executed,
        gain_range=plan.gain_range,
        is_tie=is_tie(plan.default_us, plan.time_us, plan.gain_range),
    )


def as_reported(plan: Plan) -> Plan:
    """A tiling is borrowed by the closed form, and dropped if the simulation disagrees."""
    if plan.source == "neighbor" and plan.is_timed and not isinstance(plan, GraphPlan):
        return plan if plan.time_us < plan.default_us else plan.default
    return plan


def at_op(workload: Workload, index: int) -> AbstractContextManager[None]:
    """Gives any InputError the op's file and place."""
    return located(file=workload.path, place=workload.places[index])


def references_us(plan: Plan) -> dict[str, float]:
    if isinstance(plan, GraphPlan):
        return {"unfused": plan.unfused_us}
    references = plan.template.reference_tilings() if plan.timing == SIMULATED else {}
    return {
        name: plan_of(plan.template, plan.key, tiling, "default").time_us
        for name, tiling in references.items()
    }


def _each_op(workload: Workload, plan: Callable[[int, Op], Plan]) -> Iterator[tuple[Op, Plan]]:
    for index, op in enumerate(workload.ops):
        with at_op(workload, index):
            planned = plan(index, op)
        yield op, planned
