"""Where a workload's time goes, and which kernels are furthest from what the chip allows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tilefwk.plans.gains import GainRange, is_tie
from tilefwk.plans.kernel import KernelPlan
from tilefwk.report.listing import Listed
from tilefwk.report.pins import IllegalPin
from tilefwk.workload import Skipped, Workload
from tilefwk.workload.record import BusiestPipe, WallClock


@dataclass(frozen=True)
class RankedKernel:
    """Times are for one launch, and None for a custom kernel that was never measured."""

    index: str
    name: str
    kind: str
    count: int
    hash: str
    source: str
    timing: str
    measured_us: float | None  # from the profile
    default_us: float | None
    time_us: float | None
    bound_us: float | None
    headroom_us: float | None  # count x (time - roofline), from `measured_us` where there is one
    busiest_pipe: BusiestPipe | None  # as the profiler recorded it
    bottleneck: str | None  # as simulated
    gain_range: GainRange | None
    is_tie: bool
    illegal_pin: IllegalPin | None  # the times are then those of the nearest legal tiling


@dataclass(frozen=True)
class Overview:
    soc: str
    wall_clock: WallClock | None
    wall_clock_note: str  # why a profile has none
    kernels: tuple[RankedKernel, ...]  # the most headroom first
    skipped: tuple[Skipped, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def overview_of(
    workload: Workload, listed: Sequence[Listed], illegal: Mapping[str, IllegalPin]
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
        wall_clock=profile.wall_clock if profile else None,
        wall_clock_note=profile.wall_clock_note if profile else "",
        kernels=tuple(kernels),
        skipped=workload.skipped,
    )


def ranked(
    listed: Listed, pipe: BusiestPipe | None = None, illegal_pin: IllegalPin | None = None
) -> RankedKernel:
    op, plan = listed.op, listed.plan
    default_us = time_us = bound_us = headroom_us = bottleneck = gain_range = None
    if plan.is_timed:
        default_us, time_us, gain_range = plan.default_us, plan.time_us, plan.gain_range
    if plan.has_simulation:
        bound_us = plan.bound_us
        taken_us = plan.time_us if op.measured_us is None else op.measured_us
        headroom_us = listed.count * (taken_us - bound_us)
        bottleneck = plan.simulation.bottleneck if isinstance(plan, KernelPlan) else None
    return RankedKernel(
        index=listed.index,
        name=op.label,
        kind=op.kind,
        count=listed.count,
        hash=plan.hash,
        source=plan.source,
        timing=plan.timing,
        measured_us=op.measured_us,
        default_us=default_us,
        time_us=time_us,
        bound_us=bound_us,
        headroom_us=headroom_us,
        busiest_pipe=pipe,
        bottleneck=bottleneck,
        gain_range=gain_range,
        is_tie=plan.is_timed and is_tie(plan.default_us, plan.time_us, gain_range),
        illegal_pin=illegal_pin,
    )
