"""A kernel as the event engine takes it, and what the engine gives back."""

from collections.abc import Sequence
from typing import NamedTuple

from tilefwk.sim.pipeline import Stage


class Run(NamedTuple):
    """`steps` equal steps in a row; `cycles` has one figure per stage."""

    steps: int
    cycles: tuple[float, ...]


class CoreWork(NamedTuple):
    """What each of `cores` neighbouring cores does, in order."""

    runs: Sequence[Run]
    cores: int = 1
    setup_cycles: float = 0.0  # before the first step


class Phase(NamedTuple):
    """Work that ends with its slowest core; all cores meet before the next phase."""

    name: str
    core_type: str  # AIV, AIC, or MIX for a cube core with its vector cores
    stages: tuple[Stage, ...]
    work: Sequence[CoreWork]
    memory_us: float  # all its traffic at the shared HBM and L2 rates
    overlap: float  # see memory.contended_us
    shares_us: Sequence[float] = ()  # of `memory_us`, by core, where cores end at different times


class Program(NamedTuple):
    clock_mhz: float
    launch_us: float
    phases: tuple[Phase, ...]


class PhaseTime(NamedTuple):
    name: str
    core_type: str
    time_us: float
    memory_us: float
    core_us: tuple[float, ...]  # each core's own time, before contention
    pipe_us: dict[str, float]  # how long each pipe of the slowest core is busy


class Outline(NamedTuple):
    """What reports show of a simulation beside its time. The cores are its longest phase's."""

    bottleneck: str
    core_type: str
    cores: int


class Simulation(NamedTuple):
    time_us: float
    launch_us: float
    phases: tuple[PhaseTime, ...]

    @property
    def bottleneck(self) -> str:
        """`launch`, `memory`, or the busiest pipe of the longest phase."""
        return self.outline.bottleneck

    @property
    def outline(self) -> Outline:
        if not self.phases:
            return Outline("launch", "", 0)
        longest = max(self.phases, key=lambda phase: phase.time_us)
        costs = {"launch": self.launch_us, "memory": longest.memory_us, **longest.pipe_us}
        return Outline(max(costs, key=costs.__getitem__), longest.core_type, len(longest.core_us))


class Span(NamedTuple):
    """A bar on the timeline. With `steps` above 1 it stands for that many folded steps."""

    core_type: str
    core: int
    pipe: str
    stage: str
    start_us: float
    duration_us: float
    steps: int = 1
