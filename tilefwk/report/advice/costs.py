"""Each kernel's time, as an account that the actions draw on, so that none is counted twice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from tilefwk.base.hardware import Chip
from tilefwk.cache.key import MEASURED
from tilefwk.kinds.protocols import TilingBytes
from tilefwk.kinds.record import Tensor
from tilefwk.serving.plans.advice import AdvisedKernel
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.results import KernelResult
from tilefwk.workload import Workload
from tilefwk.workload.profile.launches import Launches, RowGroup

Served: TypeAlias = Mapping[int, tuple[Plan, KernelResult]]
"""The ops that have a time, by their index in the workload."""

_ROUNDING_SHARE = 1e-6


@dataclass(eq=False)
class KernelCost:
    """All launches of one kernel. Times are the profile's where there is one."""

    name: str
    op_type: str
    count: int
    total_us: float
    index: str | None = None
    result: KernelResult | None = None
    rows: RowGroup | None = None
    operands: Sequence[Tensor] = ()  # in plain layouts
    busiest: str = ""
    cores_used: int = 0  # 0 where it is unknown
    cores: int = 0
    busiest_share: float = 1.0
    own_share: float = 1.0  # of its time; the rest is that of kernels on other streams
    left_us: float = field(init=False)

    def __post_init__(self) -> None:
        self.left_us = self.total_us

    @property
    def floor_us(self) -> float:
        """The roofline of all its launches; 0 where it has none."""
        return self.count * self.result.bound_us if self.result else 0.0

    def draw_gain(self, leaf: KernelResult) -> AdvisedKernel:
        """Draw what the route of this kernel saves, or that of one kernel of this graph."""
        assert self.result
        # A profile may hold the launches of one op in several groups of rows.
        saved_us = leaf.saved_us * self.count / self.result.count
        if leaf.timing != MEASURED:  # a kernel that is faster than simulated has less to lose
            saved_us *= min(1.0, self.total_us / (self.count * self.result.default_us))
        # A measured gain stands even if it passes the roofline, as one from L2 may.
        drawn = self.draw(saved_us, past_roofline=leaf.timing == MEASURED)
        return replace(drawn, name=leaf.name, hash=leaf.hash)

    def draw(self, wanted_us: float, *, past_roofline: bool = False) -> AdvisedKernel:
        """Claim some of the kernel's time for an action.

        Only removing work gets past the roofline.
        """
        most_us = self.left_us - (0.0 if past_roofline else self.floor_us)
        drawn_us = max(min(wanted_us, most_us), 0.0)
        self.left_us -= drawn_us
        return self.advised(self.own_share * drawn_us)

    def advised(self, saves_us: float | None) -> AdvisedKernel:
        function_hash = self.result.hash if self.result else None
        return AdvisedKernel(
            self.name, self.count, self.total_us, saves_us, self.index, function_hash
        )


def costs_of(workload: Workload, served: Served) -> list[KernelCost]:
    if profile := workload.profile:
        costs = [_profiled(rows, served, workload.chip) for rows in profile.launches.groups]
        if profile.wall_clock:
            for cost, own_us in zip(costs, _own_times_us(profile.launches), strict=True):
                if 0 < own_us < cost.total_us * (1 - _ROUNDING_SHARE):
                    cost.own_share = own_us / cost.total_us
        return costs
    return [
        cost
        for plan, result in served.values()
        for cost in _planned(plan.reported, result, workload.chip)
    ]


def costs_elsewhere(workload: Workload, served: Served) -> list[KernelCost]:
    """Return the kernels that only other ranks than the shown one run, each from one rank."""
    if not (profile := workload.profile):
        return []
    covered = {None, *(rows.op_index for rows in profile.shown.groups)}
    costs = []
    for rank in profile.ranks:
        own = [rows for rows in rank.groups if rows.op_index not in covered]
        costs += [_profiled(rows, served, workload.chip) for rows in own]
        covered.update(rows.op_index for rows in own)
    return costs


def _own_times_us(launches: Launches) -> list[float]:
    """Return each group's time. Launches that run at once share that time equally."""
    groups = np.asarray(launches.group_indices)
    computes = np.array([not (each.communicates or each.on_ai_cpu) for each in launches.groups])
    rows = computes[groups]
    starts_us = np.asarray(launches.starts_us)[rows]
    ends_us = starts_us + np.asarray(launches.durations_us)[rows]
    moments_us = np.sort(np.concatenate((starts_us, ends_us)))
    started, ended = (
        np.searchsorted(np.sort(each), moments_us[:-1], "right") for each in (starts_us, ends_us)
    )
    shared_us = np.append(0.0, np.cumsum(np.diff(moments_us) / np.maximum(started - ended, 1)))
    first, last = (np.searchsorted(moments_us, each) for each in (starts_us, ends_us))
    own_us = np.bincount(groups[rows], shared_us[last] - shared_us[first], len(launches.groups))
    return [float(each) for each in own_us]


def _profiled(rows: RowGroup, served: Served, chip: Chip) -> KernelCost:
    _, result = served.get(-1 if rows.op_index is None else rows.op_index, (None, None))
    shapes = ", ".join("x".join(map(str, slot.shape)) for slot in rows.inputs[:2] if slot.shape)
    pipe, share = max(rows.pipe_shares.items(), key=lambda item: item[1], default=("", 0.0))
    kernel = rows.name if rows.op_type == "N/A" else rows.op_type
    return KernelCost(
        result.name if result else f"{kernel} {shapes}".strip(),
        rows.op_type,
        rows.count,
        rows.total_us,
        str(rows.op_index) if result else None,
        result,
        rows,
        [Tensor(s.shape, s.dtype) for s in rows.inputs if s.dtype and s.format == "ND"],
        pipe and f"{pipe}, busy {share:.0%} of the time",
        rows.block_dim if rows.on_ai_core else 0,
        chip.vector_cores if rows.unit in ("AI_VECTOR_CORE", "MIX_AIV") else chip.cube_cores,
        share if pipe else 1.0,
    )


def _planned(plan: Plan, result: KernelResult, chip: Chip) -> Iterator[KernelCost]:
    # As in the result, equal kernels of a graph stand once.
    plans = [plan] if isinstance(plan, KernelPlan) else dict.fromkeys(plan.children)
    for own, leaf in zip(plans, result.leaves, strict=False):
        yield _of_kernel(own.reported, leaf, chip)


def _of_kernel(plan: KernelPlan, result: KernelResult, chip: Chip) -> KernelCost:
    time_us = result.default_us if result.measured_us is None else result.measured_us
    count = result.count
    cost = KernelCost(
        result.name, result.shape.split()[0], count, count * time_us, result.index, result
    )
    is_padded = getattr(plan.op, "weight_format", "ND") != "ND"
    if isinstance(plan.template, TilingBytes) and not is_padded:
        cost.operands = plan.template.inputs
    if plan.has_simulation and (outline := plan.outline).core_type:
        cost.busiest = f"{outline.bottleneck}, as simulated"
        cost.cores_used = outline.cores
        cost.cores = chip.vector_cores if outline.core_type == "AIV" else chip.cube_cores
    return cost
