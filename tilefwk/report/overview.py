"""Where a workload's time goes, and which kernels are furthest from what the chip allows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tilefwk.kinds.target import Target
from tilefwk.report.advice.ranking import advice_for
from tilefwk.report.listing import Listed
from tilefwk.report.pins import IllegalPin
from tilefwk.serving.plans.advice import Advice
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.results import KernelResult, UntimedKernel, result_json
from tilefwk.workload import Skipped, Workload
from tilefwk.workload.record import BusiestPipe, WallClock


@dataclass(frozen=True)
class RankedKernel:
    index: str
    result: KernelResult | UntimedKernel
    measured_us: float | None  # from the profile
    bound_us: float | None
    headroom_us: float | None  # count x (time - roofline), from `measured_us` where there is one
    busiest_pipe: BusiestPipe | None  # as the profiler recorded it
    bottleneck: str | None  # as simulated
    illegal_pin: IllegalPin | None  # the times are then those of the nearest legal tiling

    def to_json(self) -> dict[str, Any]:
        own = asdict(self)
        return result_json(self.result) | {key: own[key] for key in own if key != "result"}


@dataclass(frozen=True)
class Overview:
    soc: str
    advice: tuple[Advice, ...]
    wall_clock: WallClock | None
    wall_clock_note: str  # why a profile has none
    kernels: tuple[RankedKernel, ...]  # the most headroom first
    skipped: tuple[Skipped, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"kernels": [kernel.to_json() for kernel in self.kernels]}


def overview_of(
    workload: Workload, target: Target, listed: Sequence[Listed], illegal: Mapping[str, IllegalPin]
) -> Overview:
    profile = workload.profile
    pipes = profile.busiest_pipes if profile else [None] * len(listed)
    kernels = [
        ranked(each, pipe, illegal.get(each.index))
        for each, pipe in zip(listed, pipes, strict=True)
    ]
    # Measured and simulated headroom are never ranked against each other.
    kernels.sort(key=lambda kernel: (kernel.measured_us is None, -(kernel.headroom_us or 0.0)))
    return Overview(
        soc=workload.chip.name,
        advice=advice_on(workload, target, listed),
        wall_clock=profile.wall_clock if profile else None,
        wall_clock_note=profile.wall_clock_note if profile else "",
        kernels=tuple(kernels),
        skipped=workload.skipped,
    )


def advice_on(workload: Workload, target: Target, listed: Sequence[Listed]) -> tuple[Advice, ...]:
    served = {
        index: (each.plan, each.result)
        for index, each in enumerate(listed)
        if isinstance(each.result, KernelResult)
    }
    return advice_for(workload, target, served)


def ranked(
    listed: Listed, pipe: BusiestPipe | None = None, illegal_pin: IllegalPin | None = None
) -> RankedKernel:
    op, plan = listed.op, listed.plan
    bound_us = headroom_us = bottleneck = None
    if plan.has_simulation:
        bound_us = plan.bound_us
        taken_us = plan.time_us if op.measured_us is None else op.measured_us
        headroom_us = listed.count * (taken_us - bound_us)
        bottleneck = plan.simulation.bottleneck if isinstance(plan, KernelPlan) else None
    return RankedKernel(
        listed.index,
        listed.result,
        op.measured_us,
        bound_us,
        headroom_us,
        pipe,
        bottleneck,
        illegal_pin,
    )
