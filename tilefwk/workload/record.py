"""What every reader returns."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from tilefwk.base.caching import cached_property
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.chip import known_chips
from tilefwk.base.hardware.memory import Memory
from tilefwk.kinds.record import Op, Skipped
from tilefwk.workload.profile.launches import Launches, RowGroup

if TYPE_CHECKING:
    from tilefwk.workload.server.record import Server
    from tilefwk.workload.server.recording import Recording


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
class ProfiledSteps:
    """One rank's rows in one kind of step."""

    name: str  # prefill or decode; empty where the rows do not tell
    steps: int  # 0 for the rows that are not known to be whole steps
    group_indices: tuple[int, ...]  # of the rank's groups that occur in it
    counts: tuple[int, ...]  # for each of those, as are the times
    totals_us: tuple[float, ...]
    by_batch: dict[str, "ProfiledSteps"] = field(default_factory=dict)  # by the batch's size


@dataclass(frozen=True)
class Rank:
    rank: int
    wall_clock: WallClock | None
    waiting_us: float  # its time in each collective above the least of any rank, summed
    phases: tuple[ProfiledSteps, ...]
    groups: tuple[RowGroup, ...] = field(compare=False, repr=False)

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)

    @property
    def compute_us(self) -> float:
        """Return the compute time by the wall clock, else as a sum of durations."""
        summed_us = sum(rows.total_us for rows in self.groups if not rows.communicates)
        return self.wall_clock.compute_us if self.wall_clock else summed_us

    @property
    def idle_us(self) -> float:
        return self.wall_clock.idle_us if self.wall_clock else 0.0

    def to_json(self) -> dict[str, Any]:
        unknown = dict.fromkeys(("exposed_communication_us", "idle_us"))
        clock = asdict(self.wall_clock) if self.wall_clock else unknown
        times = {"compute_us": self.compute_us, **clock, "waiting_us": self.waiting_us}
        return {"rank": self.rank, **times}


@dataclass(frozen=True)
class ProfileSummary:
    """The sums are of all ranks. The wall clock, launches and pauses are those of `shown`."""

    total_us: float  # the sum of all durations, which the ops and the skipped rows add up to
    ai_core_us: float
    wall_clock: WallClock | None
    wall_clock_note: str  # why there is none
    busiest_pipes: tuple[BusiestPipe | None, ...]  # one for each op
    launches: Launches = field(default_factory=Launches)
    kv_lens: str | None = None  # as the user gave them
    ranks: tuple[Rank, ...] = ()
    late_rank: int | None = None  # the one that the others wait for
    why_late: str = ""
    pauses_us: tuple[float, ...] = ()  # long and rare gaps, which the idle time includes
    recorded_at: float | None = field(default=None, compare=False)  # in seconds since 1970

    @property
    def shown(self) -> Rank:
        """The late rank, else the first."""
        return next((each for each in self.ranks if each.rank == self.late_rank), self.ranks[0])

    def to_json(self) -> dict[str, Any]:
        steps = [
            {"phase": each.name, "steps": each.steps, "step_us": sum(each.totals_us) / each.steps}
            for each in self.shown.phases
            if each.steps
        ]
        return {
            "wall_clock": self.wall_clock and asdict(self.wall_clock),
            "wall_clock_note": self.wall_clock_note,
            "ranks": [each.to_json() for each in self.ranks],
            "late_rank": self.late_rank,
            "why_late": self.why_late,
            "profiled_steps": steps,
            "pauses_us": list(self.pauses_us),
        }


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
    server: "Server | None" = None  # of a serve script or a recording
    recording: "Recording | None" = None
    options: Mapping[str, str] = field(default_factory=dict)  # which read it again, from anywhere
    profiled_steps: int = 0  # the like steps that a profile's counts cover; 0 if that is unknown
    profiled_ranks: int = 1
    is_run: bool = False  # its counts are those of a whole run, in which every step has its part

    @cached_property
    def steps_add_up(self) -> bool:
        """Whether the sum of all ops means something. Else its steps are alternatives."""
        return self.is_run or len({op.step for op in self.ops} - {""}) < 2

    @property
    def soc(self) -> str:
        """Text from which `lookup` finds this very chip: its name, unless it is a user's own."""
        is_stock = known_chips().get(self.chip.name) == self.chip
        return self.chip.name if is_stock else self.soc_text or self.chip.name
