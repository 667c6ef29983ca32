"""What an input spends on each kernel: one side of a comparison, small enough to store."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from pydantic import TypeAdapter

from tilefwk.cache.key import MEASURED, SIMULATED, canonical_json
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import function_key
from tilefwk.serving.replay import estimate_workload
from tilefwk.workload import Workload
from tilefwk.workload.profile.launches import RowGroup
from tilefwk.workload.record import WallClock

Part: TypeAlias = Literal["kernel", "unmodelled", "communication"]


@dataclass(frozen=True)
class Spent:
    name: str
    part: Part
    count: float
    total_us: float
    hash: str | None = None


@dataclass(frozen=True)
class Spending:
    path: str
    timing: str
    kernels: dict[str, Spent]  # by op and shape
    steps: int | None = None  # None where the input does not say
    wall_clock: WallClock | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Spending":
        return TypeAdapter(cls).validate_python(fields)

    @property
    def total_us(self) -> float:
        return math.fsum(each.total_us for each in self.kernels.values())

    def of_one_step(self) -> "Spending":
        steps, clock = self.steps or 1, self.wall_clock
        kernels = {
            key: replace(each, count=each.count / steps, total_us=each.total_us / steps)
            for key, each in self.kernels.items()
        }
        wall_clock = clock and WallClock(*(part_us / steps for part_us in vars(clock).values()))
        return replace(self, kernels=kernels, wall_clock=wall_clock)


def is_measured(workload: Workload) -> bool:
    return workload.profile is not None or (
        bool(workload.ops) and all(op.measured_us is not None for op in workload.ops)
    )


def spending_by_row(workload: Workload, target: Target) -> Spending:
    """Of a profile, by its rows' own tensors: an op may hold a guess that follows the duration."""
    assert workload.profile
    hashes = [function_key(op, target).hash for op in workload.ops]

    def spent(rows: RowGroup) -> tuple[str, Spent]:
        # Without a type, the name tells; launches differ in its numbers.
        kernel = re.sub(r"\d+", "", rows.name) if rows.op_type == "N/A" else rows.op_type
        if rows.communicates:  # a collective's type may end in its group and its launch
            kernel = re.sub(r"(_\d+)+$", "", kernel)
        tensors = [
            [(slot.shape, slot.dtype, slot.format) for slot in slots if slot.shape]
            for slots in (rows.inputs, rows.outputs)
        ]
        key = canonical_json([kernel, tensors])
        if (index := rows.op_index) is not None:
            name = workload.ops[index].label
            return key, Spent(name, "kernel", rows.count, rows.total_us, hashes[index])
        shapes = ", ".join("x".join(map(str, shape)) for shape, _, _ in tensors[0][:2])
        part: Part = "communication" if rows.communicates else "unmodelled"
        return key, Spent(f"{kernel} {shapes}".strip(), part, rows.count, rows.total_us)

    return _measured(workload, map(spent, workload.profile.launches.groups))


def spending_by_op(workload: Workload, target: Target) -> Spending:
    """Of any input that `is_measured`."""
    ops = (_spent_on(op, op.measured_us or 0.0, target) for op in workload.ops)
    skipped = (
        (each.op, Spent(each.op, "unmodelled", each.count, each.measured_us))
        for each in workload.skipped
        if each.measured_us
    )
    return _measured(workload, [*ops, *skipped])


def simulated_spending(workload: Workload, target: Target) -> Spending:
    """At the default, or pinned, tilings. It holds only the ops that have a cost model."""
    ops = tuple(op for op in workload.ops if op.has_model)
    kernels = estimate_workload(replace(workload, ops=ops), target).kernels
    spent = (_spent_on(op, each.time_us, target) for op, each in zip(ops, kernels, strict=True))
    return Spending(workload.path, SIMULATED, _merged(spent), _steps(workload))


def _spent_on(op: Op, time_us: float, target: Target) -> tuple[str, Spent]:
    problem = {name: value for name, value in op.identity().items() if name not in ("tiling", "l2")}
    spent = Spent(op.label, "kernel", op.count, op.count * time_us, function_key(op, target).hash)
    return canonical_json(problem), spent


def _measured(workload: Workload, spent: Iterable[tuple[str, Spent]]) -> Spending:
    wall_clock = workload.profile.wall_clock if workload.profile else None
    return Spending(workload.path, MEASURED, _merged(spent), _steps(workload), wall_clock)


def _steps(workload: Workload) -> int | None:
    return len(workload.profile.launches.steps) or None if workload.profile else None


def _merged(spent: Iterable[tuple[str, Spent]]) -> dict[str, Spent]:
    merged: dict[str, Spent] = {}
    for key, each in spent:
        if first := merged.get(key):
            each = replace(
                first, count=first.count + each.count, total_us=first.total_us + each.total_us
            )
        merged[key] = each
    return merged
