"""What the store keeps of a report, so that a later view shows what the terminal did."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.workload import Workload

_VERDICT = ("gain", "is_tie", "is_worth_measuring", "is_refuted", "apply_note")


def report_record(report: Report, plans: Iterable[tuple[Op, Plan]]) -> dict[str, Any]:
    """For `save_results`. `plans` are those that the report was made from."""
    timed = [(op, plan) for op, plan in plans if plan.is_timed]
    rows, children = [], []
    for position, ((op, plan), result) in enumerate(zip(timed, report.kernels, strict=True)):
        rows.append(_row(result, [op]))
        children += [row | {"graph_position": position} for row in _child_rows(result, plan)]
    return report.to_json() | {
        "kernels": rows + children,
        "gain_ranges": {timing: part.gain_range for timing, part in report.by_timing.items()},
        "step_totals": totals_of(report.by_step),
    }


def input_record(workload: Workload, target: Target) -> dict[str, Any]:
    """The input may be gone or changed by the time that its run is looked at."""
    profile = workload.profile
    return {
        "commands": asdict(Commands.of(workload, target)),
        "wall_clock": asdict(profile.wall_clock) if profile and profile.wall_clock else None,
        "wall_clock_note": profile.wall_clock_note if profile else "",
    }


def totals_of(parts: Mapping[str, Report]) -> list[dict[str, Any]]:
    """Of each named part, with its measured and simulated kernels apart."""
    fields = ("timing", "default_us", "time_us", "gain", "gain_range")
    return [
        {"name": name} | {field: getattr(own, field) for field in fields}
        for name, part in parts.items()
        for own in part.by_timing.values()
    ]


def verdict_of(result: KernelResult) -> dict[str, Any]:
    return {name: getattr(result, name) for name in _VERDICT}


def _child_rows(graph: KernelResult, plan: Plan) -> Iterator[dict[str, Any]]:
    """With their launches in the whole workload. Equal kernels of a graph share a result."""
    ops: dict[Plan, list[Op]] = {}
    for op, child in zip(
        plan.composition.kernels if plan.composition else (), plan.children, strict=True
    ):
        ops.setdefault(child, []).append(op)
    for result, own in zip(graph.children, ops.values(), strict=True):
        yield _row(replace(result, count=graph.count * result.count), own)


def _row(result: KernelResult, ops: Sequence[Op]) -> dict[str, Any]:
    names = dict.fromkeys(op.label for op in ops if op.label != result.name)
    return vars(result) | {
        "shape": ops[0].summary(),
        "other_names": "\n".join(names),
        "route": result.route,
        "saved_us": result.saved_us,
        "verdict": verdict_of(result),
    }
