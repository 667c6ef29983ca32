"""An op that has children, such as a graph, as one function that calls its kernels by hash."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias, get_args

from tilefwk.base.caching import cached_property
from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import CacheValue
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED, FunctionKey
from tilefwk.kinds.protocols import Composition
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import composition_of
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline
from tilefwk.serving.plans.execution import execution_verdict
from tilefwk.serving.plans.gains import GainRange, gain_of, pooled_range
from tilefwk.serving.plans.kernel import KernelPlan, Source, untuned_plan
from tilefwk.serving.plans.keys import baseline_key, function_key
from tilefwk.sim.scheduler import Schedule
from tilefwk.space import TilingFields

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CompositePlan:
    op: Op
    target: Target
    key: FunctionKey
    source: Source
    composition: Composition
    children: tuple[KernelPlan, ...]  # one for each task

    timing = SIMULATED
    has_simulation = is_timed = True
    launch = order = knowledge = None
    apply_note = ""
    guesses = ()

    @property
    def hash(self) -> str:
        return self.key.hash

    @property
    def tiling(self) -> TilingFields:
        return {}

    @property
    def child_ops(self) -> tuple[Op, ...]:
        """Equal kernels share a plan, but each has a name of its own."""
        return self.composition.kernels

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
        return max(needed - {"none"}, key=get_args(Apply).index, default="none")

    @property
    def reported(self) -> "CompositePlan":
        return self

    @cached_property
    def called_hashes(self) -> list[str]:
        """List the entries that it calls.

        They are the simulated ones, also where a measured one is served in its place.
        """
        return [
            each.hash if each.key.timing == SIMULATED else function_key(each.op, self.target).hash
            for each in self.children
        ]

    @cached_property
    def blobs(self) -> CacheValue:
        return self.composition.blobs(self.called_hashes)

    @cached_property
    def schedule(self) -> Schedule:
        simulations = (child.simulation for child in self.children)
        called = dict(zip(self.called_hashes, simulations, strict=True))
        return self.composition.schedule(self.blobs, called)

    @property
    def tasks(self) -> list[tuple[KernelPlan, float, float]]:
        return list(zip(self.children, self.schedule.start_us, self.schedule.end_us, strict=True))

    @cached_property
    def default(self) -> "CompositePlan":
        """The same kernels at their default tilings."""
        return replace(self, children=tuple(child.default for child in self.children))

    @property
    def time_us(self) -> float:
        return self.schedule.makespan_us

    @property
    def default_us(self) -> float:
        return self.default.time_us

    @cached_property
    def gain_range(self) -> GainRange:
        """Return its gain, moved by as much as the ranges of its kernels move their summed gain."""
        kernels = self.children
        summed = gain_of(sum(k.default_us for k in kernels), sum(k.time_us for k in kernels))
        least, most = pooled_range([(k.default_us, k.time_us, k.gain_range) for k in kernels])
        gain = gain_of(self.default_us, self.time_us)
        return gain * min(least / summed, 1.0), gain * max(most / summed, 1.0)

    @cached_property
    def references_us(self) -> dict[str, float]:
        """The other ways to run the op, at default tilings."""
        return {
            name: composite_plan(self.op, self.target, self.key, other, untuned_plan).time_us
            for name, other in self.composition.references().items()
        }

    @cached_property
    def bound_us(self) -> float:
        """The longest chain of the kernels' rooflines."""
        ends_us: list[float] = []
        for child, waits_for in zip(self.children, self.composition.dependencies, strict=True):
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

    def execute(self) -> str:
        """Whether it computes the right thing in NumPy."""
        return execution_verdict(self._run, sum(each.simulation.time_us for each in self.children))

    def _run(self) -> bool:
        launches = (child.launch for child in self.children)
        try:
            self.composition.execute(
                self.blobs, dict(zip(self.called_hashes, launches, strict=True))
            )
        except DamagedEntryError as difference:
            log.warning("%s: %s", self.op.label, difference)
            return False
        return True


Plan: TypeAlias = KernelPlan | CompositePlan


def composite_plan(
    op: Op,
    target: Target,
    key: FunctionKey,
    composition: Composition,
    plan_kernel: Callable[[Op, Target, FunctionKey], KernelPlan],
) -> CompositePlan:
    """A plan for each task; equal kernels share one."""
    plans: dict[FunctionKey, KernelPlan] = {}
    keys = [function_key(kernel, target) for kernel in composition.kernels]
    for kernel, own_key in zip(composition.kernels, keys, strict=True):
        if own_key not in plans:
            plans[own_key] = plan_kernel(kernel, target, own_key)
    return CompositePlan(
        op, target, key, "default", composition, tuple(map(plans.__getitem__, keys))
    )


def unserved(op: Op, target: Target, key: FunctionKey | None = None) -> Plan:
    """Default or pinned tilings."""
    key = key or function_key(op, target)
    if composition := composition_of(op, target):
        return composite_plan(op, target, key, composition, untuned_plan)
    return untuned_plan(op, target, key)
