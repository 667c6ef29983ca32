"""A graph as its fused kernels, and when each of them runs."""

from dataclasses import asdict, dataclass
from typing import Any

from tilefwk.report.listing import Listed
from tilefwk.serving.plans.composite import CompositePlan
from tilefwk.serving.plans.results import KernelResult


@dataclass(frozen=True)
class ScheduledTask:
    waits_for: tuple[int, ...]  # earlier tasks
    start_us: float
    end_us: float


@dataclass(frozen=True)
class GraphExplanation:
    result: KernelResult  # its `default_us` is of the fused kernels at their default tilings
    children: tuple[KernelResult, ...]  # one for each task
    schedule: tuple[ScheduledTask, ...]  # one for each child

    @property
    def unfused_us(self) -> float:
        """A kernel for each node, at default tilings."""
        return self.result.references_us.get("unfused", self.result.default_us)

    def to_json(self) -> dict[str, Any]:
        return self.result.to_json() | {
            "unfused_us": self.unfused_us,
            "children": [each.to_json() for each in self.children],
            "schedule": list(map(asdict, self.schedule)),
        }


def explain_graph(listed: Listed, plan: CompositePlan) -> GraphExplanation:
    schedule = plan.schedule
    tasks = zip(plan.composition.dependencies, schedule.start_us, schedule.end_us, strict=True)
    return GraphExplanation(
        listed.result,
        tuple(each.result for each in listed.children),
        tuple(ScheduledTask(*task) for task in tasks),
    )
