"""What an input spends on each kernel: one side of a comparison, small enough to store."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from tilefwk.cache.key import MEASURED, SIMULATED, canonical_json, digest
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import function_key
from tilefwk.serving.reporting import estimate_workload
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
class Slice:
    """What one rank spends in one kind of step, at one size of batch."""

    kernels: dict[str, Spent]  # by op and shape
    steps: int = 0  # 0 for rows that are not known to be whole steps
    phase: str = ""  # prefill or decode, where that is known
    rank: int = 0
    wall_clock: WallClock | None = None  # only where these are all the rank's rows
    batch: str = ""  # the size of each of its steps, where that is known

    @property
    def total_us(self) -> float:
        return math.fsum(each.total_us for each in self.kernels.values())

    def divided_by(self, parts: float) -> "Slice":
        kernels = {
            key: replace(each, count=each.count / parts, total_us=each.total_us / parts)
            for key, each in self.kernels.items()
        }
        clock = self.wall_clock
        wall_clock = clock and WallClock(*(part_us / parts for part_us in vars(clock).values()))
        return replace(self, kernels=kernels, wall_clock=wall_clock)


@dataclass(frozen=True)
class Spending:
    path: str
    timing: str
    slices: tuple[Slice, ...]


def is_measured(workload: Workload) -> bool:
    return workload.profile is not None or (
        bool(workload.ops) and all(op.measured_us is not None for op in workload.ops)
    )


def spending_by_row(workload: Workload, target: Target) -> Spending:
    """Return a profile's spending by its rows' own tensors, which no assumption can change."""
    assert workload.profile
    hashes = [function_key(op, target).hash for op in workload.ops]

    def spent(rows: RowGroup, count: int, total_us: float) -> tuple[str, Spent]:
        # Without a type, the name tells; launches differ in its numbers.
        kernel = re.sub(r"\d+", "", rows.name) if rows.op_type == "N/A" else rows.op_type
        if rows.communicates:  # a collective's type may end in its group and its launch
            kernel = re.sub(r"(_\d+)+$", "", kernel)
        tensors = [
            [(slot.shape, slot.dtype, slot.format) for slot in slots if slot.shape]
            for slots in (rows.inputs, rows.outputs)
        ]
        key = digest(canonical_json([kernel, tensors]))
        if (index := rows.op_index) is not None:
            return key, Spent(workload.ops[index].label, "kernel", count, total_us, hashes[index])
        shapes = ", ".join("x".join(map(str, shape)) for shape, _, _ in tensors[0][:2])
        part: Part = "communication" if rows.communicates else "unmodelled"
        return key, Spent(f"{kernel} {shapes}".strip(), part, count, total_us)

    slices = []
    for rank in workload.profile.ranks:
        alike = [item for each in rank.phases for item in (each.by_batch or {"": each}).items()]
        clock = None if alike[1:] else rank.wall_clock
        for batch, phase in alike:
            groups = (rank.groups[at] for at in phase.group_indices)
            kernels = merged(map(spent, groups, phase.counts, phase.totals_us))
            slices.append(Slice(kernels, phase.steps, phase.name, rank.rank, clock, batch))
    return Spending(workload.path, MEASURED, tuple(slices))


def spending_by_op(workload: Workload, target: Target) -> Spending:
    """Return the spending of any input that `is_measured`."""
    ops = (_spent_on(op, op.measured_us or 0.0, target) for op in workload.ops)
    skipped = (
        (each.op, Spent(each.op, "unmodelled", each.count, each.measured_us))
        for each in workload.skipped
        if each.measured_us and each.count
    )
    return _of_mean_rank(workload, MEASURED, [*ops, *skipped])


def simulated_spending(workload: Workload, target: Target) -> Spending:
    """Return the spending of the ops that have a cost model, at their default or pinned tilings."""
    ops = tuple(op for op in workload.ops if op.has_model)
    kernels = estimate_workload(replace(workload, ops=ops), target).kernels
    spent = (_spent_on(op, each.time_us, target) for op, each in zip(ops, kernels, strict=True))
    return _of_mean_rank(workload, SIMULATED, spent)


def merged(spent: Iterable[tuple[str, Spent]]) -> dict[str, Spent]:
    """Add up those with the same key."""
    sums: dict[str, Spent] = {}
    for key, each in spent:
        if first := sums.get(key):
            each = replace(
                first, count=first.count + each.count, total_us=first.total_us + each.total_us
            )
        sums[key] = each
    return sums


def _spent_on(op: Op, time_us: float, target: Target) -> tuple[str, Spent]:
    problem = {name: value for name, value in op.identity().items() if name not in ("tiling", "l2")}
    spent = Spent(op.label, "kernel", op.count, op.count * time_us, function_key(op, target).hash)
    return canonical_json(problem), spent


def _of_mean_rank(workload: Workload, timing: str, spent: Iterable[tuple[str, Spent]]) -> Spending:
    whole = Slice(merged(spent), workload.profiled_steps)
    ranks = workload.profiled_ranks
    return Spending(workload.path, timing, (whole.divided_by(ranks) if ranks > 1 else whole,))
