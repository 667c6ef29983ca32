"""A graph as one function that calls its kernels by hash."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED, FunctionKey
from tilefwk.graph import Graph, KernelGraph, encode_graph, schedule_graph, unfused
from tilefwk.ops.record import Op
from tilefwk.ops.target import Target
from tilefwk.ops.template import Apply, Baseline
from tilefwk.serving.gains import GainRange, gain_of, pooled_range
from tilefwk.serving.keys import baseline_key, function_key
from tilefwk.serving.plan import KernelPlan, Source, untuned_plan
from tilefwk.sim.scheduler import Schedule
from tilefwk.space import TilingFields


@dataclass(frozen=True, eq=False)
class GraphPlan:
    op: Graph
    target: Target
    key: FunctionKey
    source: Source
    kernel_graph: KernelGraph
    children: tuple[KernelPlan, ...]  # one for each task
    blobs: CacheValue

    timing = SIMULATED
    has_simulation = is_timed = True
    launch = None

    @property
    def hash(self) -> str:
        return self.key.hash

    @property
    def tiling(self) -> TilingFields:
        return {}

    @property
    def workspace_bytes(self) -> int:
        return sum(child.workspace_bytes for child in self.children)

    @property
    def baseline(self) -> Baseline:
        return "vendor" if all(each.baseline == "vendor" for each in self.children) else "stand-in"

    @property
    def apply(self) -> Apply:
        """The most demanding way that any of its kernels needs."""
        needed = {child.apply for child in self.children}
        in_order: tuple[Apply, ...] = ("rebuild", "own-kernel", "flags")
        return next((way for way in in_order if way in needed), "none")

    @property
    def saved_us(self) -> float:
        return sum(child.saved_us for child in self.children)

    @cached_property
    def schedule(self) -> Schedule:
        return _schedule(self.blobs, self.children, self.target, lambda child: child)

    @property
    def time_us(self) -> float:
        return self.schedule.makespan_us

    @cached_property
    def default_us(self) -> float:
        """The fused kernels at their default tilings."""
        return _schedule(self.blobs, self.children, self.target, lambda k: k.default).makespan_us

    @cached_property
    def gain_range(self) -> GainRange:
        """Its gain, moved by as much as the ranges of its kernels move their summed gain."""
        kernels = self.children
        summed = gain_of(sum(k.default_us for k in kernels), sum(k.time_us for k in kernels))
        least, most = pooled_range([(k.default_us, k.time_us, k.gain_range) for k in kernels])
        gain = gain_of(self.default_us, self.time_us)
        return gain * min(least / summed, 1.0), gain * max(most / summed, 1.0)

    @cached_property
    def unfused_us(self) -> float:
        kernel_graph = unfused(self.op, self.target)
        children = plan_tasks(kernel_graph, self.target, untuned_plan)
        blobs = task_blobs(kernel_graph, children, self.target)
        return _schedule(blobs, children, self.target, lambda child: child).makespan_us

    @cached_property
    def bound_us(self) -> float:
        """The longest chain of the kernels' rooflines."""
        ends_us: list[float] = []
        for child, waits_for in zip(self.children, self.kernel_graph.dependencies, strict=True):
            ends_us.append(child.bound_us + max((ends_us[task] for task in waits_for), default=0))
        return max(ends_us, default=0.0)

    def to_entry(self) -> Entry:
        return Entry(
            key=self.key,
            value=self.blobs,
            name=self.op.label,
            config=self.target.changed_settings(),
            sizes=list(map(float, self.op.sizes())),
            tiling={},
            is_default=all(child.is_default for child in self.children),
            time_us=self.time_us,
            default_us=self.default_us,
            bound_us=self.bound_us,
            baseline_key=baseline_key(self.op, self.target),
            gain_range=list(self.gain_range),
        )


Plan: TypeAlias = KernelPlan | GraphPlan


def plan_tasks(
    kernel_graph: KernelGraph, target: Target, plan: Callable[[Op, Target, FunctionKey], KernelPlan]
) -> tuple[KernelPlan, ...]:
    """A plan for each task; equal kernels share one."""
    plans: dict[FunctionKey, KernelPlan] = {}
    keys = [function_key(kernel, target) for kernel in kernel_graph.kernels]
    for kernel, key in zip(kernel_graph.kernels, keys, strict=True):
        if key not in plans:
            plans[key] = plan(kernel, target, key)
    return tuple(plans[key] for key in keys)


def task_blobs(
    kernel_graph: KernelGraph, children: Sequence[KernelPlan], target: Target
) -> CacheValue:
    return encode_graph(kernel_graph, [called_hash(child, target) for child in children])


def called_hash(child: KernelPlan, target: Target) -> str:
    """A graph calls the simulated entry, also where a measured one is served in its place."""
    return child.hash if child.key.timing == SIMULATED else function_key(child.op, target).hash


def _schedule(
    blobs: CacheValue,
    children: Sequence[KernelPlan],
    target: Target,
    choose: Callable[[KernelPlan], KernelPlan],
) -> Schedule:
    simulations = {called_hash(child, target): choose(child).simulation for child in children}
    return schedule_graph(blobs, simulations, target.chip)
