"""A graph as its fused kernels, and when each of them runs."""

from dataclasses import asdict, dataclass
from typing import Any

from tilefwk.plans.composite import CompositePlan
from tilefwk.plans.gains import GainRange, gain_of, is_tie
from tilefwk.report.listing import Listed
from tilefwk.report.overview import RankedKernel, ranked


@dataclass(frozen=True)
class ScheduledTask:
    waits_for: tuple[int, ...]  # earlier tasks
    start_us: float
    end_us: float


@dataclass(frozen=True)
class GraphExplanation:
    name: str
    kind: str
    hash: str
    source: str
    timing: str
    unfused_us: float  # a kernel for each node, at default tilings
    default_us: float  # fused, at default tilings
    time_us: float
    bound_us: float
    gain: float
    gain_range: GainRange
    is_tie: bool
    children: tuple[RankedKernel, ...]
    schedule: tuple[ScheduledTask, ...]  # one for each child

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def explain_graph(listed: Listed, plan: CompositePlan) -> GraphExplanation:
    schedule = plan.schedule
    tasks = zip(plan.composition.dependencies, schedule.start_us, schedule.end_us, strict=True)
    return GraphExplanation(
        name=listed.op.label,
        kind=listed.op.kind,
        hash=plan.hash,
        source=plan.source,
        timing=plan.timing,
        unfused_us=plan.references_us.get("unfused", plan.default_us),
        default_us=plan.default_us,
        time_us=plan.time_us,
        bound_us=plan.bound_us,
        gain=gain_of(plan.default_us, plan.time_us),
        gain_range=plan.gain_range,
        is_tie=is_tie(plan.default_us, plan.time_us, plan.gain_range),
        children=tuple(map(ranked, listed.children)),
        schedule=tuple(ScheduledTask(*task) for task in tasks),
    )
