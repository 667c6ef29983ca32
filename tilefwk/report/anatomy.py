"""Where one tiling's time and buffers go."""

from dataclasses import dataclass, field, replace

from tilefwk.kinds.protocols import RequestOrder
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.space import TilingFields, as_candidates, first


@dataclass(frozen=True)
class BufferUse:
    name: str
    used_bytes: int
    capacity_bytes: int

    @property
    def share(self) -> float:
        return self.used_bytes / self.capacity_bytes if self.capacity_bytes else 0.0


@dataclass(frozen=True)
class Anatomy:
    """All below `buffers` is simulated, and stays empty for a kernel that has no cost model."""

    tiling: TilingFields
    time_us: float  # as the explanation's `timing` says
    buffers: tuple[BufferUse, ...]
    bottleneck: str | None = None  # `launch`, `memory` or a pipe
    launch_us: float = 0.0
    memory_us: float = 0.0  # all traffic at the shared HBM and L2 rates
    pipe_us: dict[str, float] = field(default_factory=dict)  # on each phase's slowest core
    core_type: str = ""  # this and `core_us` are of the longest phase
    core_us: tuple[float, ...] = ()
    phase_us: dict[str, float] = field(default_factory=dict)
    path: str | None = None  # how the cores get their work, for a kernel that is tuned by order
    keys_per_core: tuple[int, ...] = ()  # of such a kernel

    @property
    def costs_us(self) -> dict[str, float]:
        """Return the times by every name that `bottleneck` can have."""
        return {"launch": self.launch_us, "memory": self.memory_us, **self.pipe_us}

    @property
    def imbalance(self) -> float:
        """The busiest core's time over the mean."""
        total_us = sum(self.core_us)
        return max(self.core_us) * len(self.core_us) / total_us if total_us else 1.0


def anatomy_of(plan: KernelPlan, time_us: float) -> Anatomy:
    anatomy = Anatomy(plan.template.describe(plan.values), time_us, _buffers(plan))
    if not plan.has_simulation:
        return anatomy
    if isinstance(template := plan.template, RequestOrder):
        keys = template.keys_per_core(plan.values)
        anatomy = replace(anatomy, path=template.path, keys_per_core=keys)
    simulation = plan.simulation
    pipe_us: dict[str, float] = {}
    for phase in simulation.phases:
        pipe_us |= {pipe: pipe_us.get(pipe, 0.0) + us for pipe, us in phase.pipe_us.items()}
    longest = max(simulation.phases, key=lambda phase: phase.time_us, default=None)
    return replace(
        anatomy,
        bottleneck=simulation.bottleneck,
        launch_us=simulation.launch_us,
        memory_us=sum((phase.memory_us for phase in simulation.phases), 0.0),
        pipe_us=pipe_us,
        core_type=longest.core_type if longest else "",
        core_us=tuple(map(float, longest.core_us)) if longest else (),
        phase_us={phase.name: phase.time_us for phase in simulation.phases},
    )


def _buffers(plan: KernelPlan) -> tuple[BufferUse, ...]:
    template, tiling = plan.template, plan.values
    checks = (*template.checks(as_candidates([tiling])), *template.late_checks(tiling))
    return tuple(
        BufferUse(check.name, first(check.used), first(check.limit))
        for check in checks
        if check.is_buffer
    )
