"""What a rule finds, before it is ranked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from tilefwk.report.advice.costs import KernelCost
from tilefwk.serving.plans.advice import BOUND, AdvisedKernel

Key = TypeVar("Key")


@dataclass(frozen=True)
class Finding:
    topic: str
    action: str
    evidence: str
    command: str | None
    kernels: list[AdvisedKernel] = field(default_factory=list)
    basis: str = BOUND
    unshared_us: float = 0.0  # saved, but of no one kernel

    @property
    def saves_us(self) -> float:
        return self.unshared_us + sum(kernel.saves_us or 0.0 for kernel in self.kernels)


def grouped(
    costs: Iterable[KernelCost], key: Callable[[KernelCost], Key]
) -> dict[Key, list[KernelCost]]:
    """Within a group, the most time first."""
    groups: dict[Key, list[KernelCost]] = {}
    for cost in sorted(costs, key=lambda each: -each.left_us):
        groups.setdefault(key(cost), []).append(cost)
    return groups


def launches_text(costs: Iterable[KernelCost]) -> str:
    listed = list(costs)
    count, total_us = sum(each.count for each in listed), sum(each.total_us for each in listed)
    return f"{count:,} launch{' takes' if count == 1 else 'es take'} {total_us:,.0f} us"
