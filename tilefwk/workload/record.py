"""What every reader returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.chip import known_chips
from tilefwk.base.hardware.memory import Memory
from tilefwk.kinds.record import Op, Skipped
from tilefwk.workload.profile.launches import Launches
from tilefwk.workload.server.record import Server


@dataclass(frozen=True)
class WallClock:
    """From the first task's start to the last one's end. The three parts do not overlap."""

    compute_us: float
    exposed_communication_us: float  # while nothing computes
    idle_us: float

    @property
    def total_us(self) -> float:
        return self.compute_us + self.exposed_communication_us + self.idle_us


@dataclass(frozen=True)
class BusiestPipe:
    name: str  # the profiler's own, such as aic_mac or aiv_mte2
    share: float  # of the kernel's duration


@dataclass(frozen=True)
class ProfileSummary:
    total_us: float  # the sum of all durations, which the ops and the skipped rows add up to
    ai_core_us: float
    wall_clock: WallClock | None
    wall_clock_note: str  # why there is none
    busiest_pipes: tuple[BusiestPipe | None, ...]  # one for each op
    launches: Launches = field(default_factory=Launches)
    kv_lens: str | None = None  # as the user gave them


@dataclass(frozen=True)
class Workload:
    chip: Chip
    ops: tuple[Op, ...]
    skipped: tuple[Skipped, ...] = ()
    path: str = ""
    places: tuple[str, ...] = ()  # one for each op, such as `line 12, ops[3]`
    profile: ProfileSummary | None = None
    soc_text: str = ""  # names the chip again from any folder, with its overrides
    memory: Memory | None = None  # of a model
    server: Server | None = None  # of a serve script or a recording
    options: Mapping[str, str] = field(default_factory=dict)  # which read it again, from anywhere
    is_run: bool = False  # its counts are those of a whole run, in which every step has its part

    @property
    def steps_add_up(self) -> bool:
        """Whether the sum of all ops means something. Else its steps are alternatives."""
        return self.is_run or len({op.step for op in self.ops} - {""}) < 2

    @property
    def soc(self) -> str:
        """Text from which `lookup` finds this very chip: its name, unless it is a user's own."""
        is_stock = known_chips().get(self.chip.name) == self.chip
        return self.chip.name if is_stock else self.soc_text or self.chip.name
