"""From the plans of a workload's ops to its report. Nothing here loads the store."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from tilefwk.base.errors import located
from tilefwk.base.grouping import in_groups
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.composite import Plan, unserved
from tilefwk.serving.plans.keys import function_key
from tilefwk.serving.plans.results import FACTS, KernelResult, Report, result_of
from tilefwk.workload import Skipped, Workload

Result = TypeVar("Result")

_NO_MODEL = "no cost model times a custom kernel"
_UNMEASURED = f"{_NO_MODEL}; measure it with `tilefwk tune --measure COMMAND`, then `replay` it"
_PINNED = f"{_NO_MODEL}, and a pinned one is not measured; remove its `tiling` to tune it"


def estimate_workload(workload: Workload, target: Target) -> Report:
    keys = each_op(workload, lambda _, op: function_key(op, target))
    return report_of(workload, each_op(workload, lambda at, op: unserved(op, target, keys[at])))


def report_of(
    workload: Workload,
    plans: Sequence[Plan],
    tuned: Collection[str] = (),
    *,
    run_in_numpy: bool = False,
) -> Report:
    def result(index: int, op: Op) -> KernelResult:
        executed = plans[index].execute() if run_in_numpy else None
        return result_of(op, plans[index], tuned, index=str(index), executed=executed)

    return report_from(workload, each_op(workload, result))


def report_from(workload: Workload, results: Sequence[KernelResult]) -> Report:
    """Gather a result for each op. One without a time is listed as untimed, and as skipped."""
    untimed = tuple(each for each in results if not each.is_timed)
    facts = {name: getattr(workload, name) for name in FACTS}
    if workload.server:
        facts["server"] = workload.server.timed([(each.step, each.total_us) for each in results])
    if workload.recording:
        facts["recording"] = workload.recording.timed([each.total_us for each in results])
    by_stake = sorted(
        results, key=lambda each: each.total_us - each.count * (each.measured_us or 0)
    )
    warnings: list[str | None] = [*workload.chip.warnings]
    warnings += [text for fact in facts.values() if fact for text in fact.warnings]
    warnings += [leaf.roofline_warning for each in results for leaf in each.children or [each]]
    warnings += [each.profile_warning for each in by_stake]
    return Report(
        workload.chip.name,
        tuple(each for each in results if each.is_timed),
        (*workload.skipped, *map(_skipped, untimed)),
        untimed=untimed,
        warnings=tuple(dict.fromkeys(filter(None, warnings))),
        steps_add_up=workload.steps_add_up,
        profile=workload.profile,
        **facts,
    )


def _skipped(untimed: KernelResult) -> Skipped:
    reason = _PINNED if untimed.source == "pinned" else _UNMEASURED
    return Skipped(untimed.name, untimed.count, untimed.count * (untimed.measured_us or 0), reason)


def at_op(workload: Workload, index: int) -> AbstractContextManager[None]:
    """Gives any InputError the op's file and place."""
    return located(file=workload.path, place=workload.places[index])


def each_op(workload: Workload, work: Callable[[int, Op], Result]) -> list[Result]:
    """Return what `work` gives for each op and its index."""

    def placed(index: int, op: Op) -> Result:
        with at_op(workload, index):
            return work(index, op)

    return in_groups(placed, workload.ops, lambda op: op.kind)
