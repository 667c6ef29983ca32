"""What `tune`, `replay` and `estimate` return: each kernel's result, and their totals.

Every view shows these records, and none works out a gain or a route for itself. `to_json` is what
`--json` prints.
"""

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from tilefwk.base.caching import cached_property
from tilefwk.base.hardware.memory import Memory
from tilefwk.cache.key import MEASURED, SIMULATED, UNTIMED
from tilefwk.kinds.record import Op, Skipped
from tilefwk.serving.plans.advice import Advice
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.gains import GainRange, gain_of, is_tie, is_worth_measuring, pooled_range
from tilefwk.serving.plans.kernel import MISSES, UNCHANGED, KernelPlan, Source
from tilefwk.serving.plans.routes import STOCK_ROUTES
from tilefwk.space import TilingFields
from tilefwk.workload.record import BusiestPipe, ProfileSummary

if TYPE_CHECKING:
    from tilefwk.workload.server.record import Server
    from tilefwk.workload.server.recording import Recording

MIXED = "mixed"
FACTS = {"recording": "Recorded", "server": "Server", "memory": "Memory in the largest step"}
"""The fields of a workload that hold a `Fact`, with the heading of each. A report has them too."""

UNCHECKED = "It won on the device, but no output was checked; --check does that."
REFUTING_RATIO = 1.25  # past the cost model's usual error
_FAR_UNDER_RATIO = 2.0
_FAR_UNDER_US = 5.0  # kernels of a few microseconds vary by that ratio from launch to launch
_DERIVED = ("gain", "is_tie", "is_worth_measuring", "route", "saved_us", "headroom_us")
_NEED_TIMES = ("default_us", "time_us", "bound_us", "gain")


@dataclass(frozen=True)
class KernelResult:
    """Times are for one launch, and 0 for a kernel that has neither a model nor a measurement."""

    name: str
    kind: str
    count: int  # among a graph's `children`, for one launch of the graph
    hash: str
    source: Source
    timing: str  # of `default_us` and `time_us` alike
    default_us: float
    time_us: float
    bound_us: float  # 0 for a kernel that has no model
    measured_us: float | None  # from the profile; never the base of a gain
    tiling: TilingFields
    baseline: str
    apply: str
    gain_range: GainRange | None = None  # under other plausible constants; None if measured
    index: str = ""  # `3` for ops[3]; `3.1` for the second task of that graph
    shape: str = ""
    other_names: tuple[str, ...] = ()  # equal kernels of a graph share a result
    step: str = ""  # the forward pass that it belongs to
    graph: str = ""  # the name of the graph that calls it
    passed_on: float = 1.0  # the share of its own saving by which that graph gets faster
    children: tuple["KernelResult", ...] = ()
    apply_note: str = ""  # why that is the route
    is_refuted: bool = False  # a profile or a device speaks against it, so `apply` is none
    caveats: tuple[str, ...] = ()  # sentences that every view puts beside the result
    assumed: tuple[str, ...] = ()
    references_us: dict[str, float] = field(default_factory=dict)
    """Other yardsticks: the vendor's alternatives, or a graph's `unfused` time."""
    order: tuple[int, ...] | None = None  # of the requests, under the route `order`
    knowledge: dict[str, int] | None = None  # the tiling in the fields of MatMulV3's bank
    bottleneck: str | None = None  # as simulated
    busiest_pipe: BusiestPipe | None = None  # as the profiler recorded it
    executed: str | None = None  # under `replay --execute`: `matches`, or why it was not run

    @property
    def is_miss(self) -> bool:
        return self.source in MISSES

    @property
    def is_timed(self) -> bool:
        return self.timing != UNTIMED

    @property
    def gain(self) -> float:
        return gain_of(self.default_us, self.time_us)

    @property
    def is_tie(self) -> bool:
        """Whether the gain lies inside the noise."""
        return self.is_timed and is_tie(self.default_us, self.time_us, self.gain_range)

    @property
    def is_worth_measuring(self) -> bool:
        """Whether the range reaches both 1 and a large gain."""
        return not self.is_refuted and is_worth_measuring(self.gain_range)

    @property
    def route(self) -> str:
        """The route that is worth taking. A graph has none of its own, so its route is empty."""
        if self.children:
            return ""
        return "none" if self.is_tie or self.gain <= 1 else self.apply

    @property
    def saved_us(self) -> float:
        """What the route saves over all launches. A graph saves what its kernels do."""
        if self.children:
            return self.count * sum(child.saved_us for child in self.children)
        if self.route == "none":
            return 0.0
        return self.passed_on * self.count * (self.default_us - self.time_us)

    @property
    def total_us(self) -> float:
        return self.count * self.default_us

    @property
    def headroom_us(self) -> float | None:
        """The time over the roofline in all launches, by the profile where there is one."""
        taken_us = self.time_us if self.measured_us is None else self.measured_us
        return self.count * (taken_us - self.bound_us) if self.bound_us else None

    @property
    def leaves(self) -> list["KernelResult"]:
        """A graph's kernels with their launches in the whole input; else this kernel itself."""
        return [replace(each, count=self.count * each.count) for each in self.children] or [self]

    @property
    def rows(self) -> list["KernelResult"]:
        """The rows that it makes in a table: its own, and one for each kernel of a graph."""
        return [self, *self.leaves] if self.children else [self]

    def refuted(self, note: str) -> "KernelResult":
        """Take its route away, and those of the kernels that it calls."""
        return replace(
            self,
            apply="none",
            apply_note=f"{note} {self.apply_note}".strip(),
            is_refuted=True,
            order=None,
            children=tuple(child.refuted(note) for child in self.children),
        )

    @property
    def roofline_warning(self) -> str | None:
        """No chip beats its roofline, so such a time is more likely a fault than a gain."""
        least_us = min(self.time_us, self.default_us)
        if self.timing != MEASURED or least_us >= self.bound_us:
            return None
        return (
            f"{self.name}: the measured {least_us:g} us is under the roofline of "
            f"{self.bound_us:,.1f} us. Check that the command waits for the kernel, reports "
            "microseconds and empties L2, then measure again under a new --toolchain tag."
        )

    @property
    def profile_warning(self) -> str | None:
        """A simulated default that is far under its profiled duration deserves a second look."""
        profiled_us, default_us = self.measured_us or 0.0, self.default_us
        is_far = profiled_us > max(_FAR_UNDER_RATIO * default_us, default_us + _FAR_UNDER_US)
        if not (self.timing == SIMULATED and default_us and is_far):
            return None
        return (
            f"{self.name}: the default, {default_us:,.1f} us simulated, is "
            f"{profiled_us / default_us:.1f} times under the profile's {profiled_us:,.1f} us. "
            "Either the model or one of its assumptions is wrong, or the stock kernel leaves cores "
            "idle; `tune --measure` can tell which."
        )

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {name: getattr(self, name) for name in _DERIVED}
        fields["children"] = tuple(child.to_json() for child in self.children)
        fields["busiest_pipe"] = self.busiest_pipe and asdict(self.busiest_pipe)
        return fields if self.is_timed else fields | dict.fromkeys(_NEED_TIMES)


def result_of(
    op: Op,
    plan: Plan,
    tuned: Collection[str] = (),
    *,
    index: str = "",
    pipe: BusiestPipe | None = None,
    executed: str | None = None,
) -> KernelResult:
    """Time a plan, and hold it to the op's profile. This run searched the hashes in `tuned`."""
    plan = plan.reported
    children = _children(op, plan, tuned, index) if plan.children else ()
    timing, shape = plan.timing, op.summary()
    was_tuned = plan.hash in tuned or any(child.source == "tuned" for child in children)
    outline = plan.outline if isinstance(plan, KernelPlan) and plan.has_simulation else None
    share = op.work_share if timing == SIMULATED else 1.0  # a device runs the whole shape
    result = KernelResult(
        name=op.name or shape,
        kind=op.kind,
        count=op.count,
        hash=plan.hash,
        source="tuned" if was_tuned and plan.source == "cache" else plan.source,
        timing=timing,
        default_us=share * plan.default_us if timing != UNTIMED else 0.0,
        time_us=share * plan.time_us if timing != UNTIMED else 0.0,
        bound_us=share * plan.bound_us,
        measured_us=op.measured_us,
        tiling=plan.tiling,
        baseline=plan.baseline,
        apply=plan.apply,
        gain_range=plan.gain_range,
        index=index,
        shape=shape,
        step=op.step,
        children=children,
        apply_note=plan.apply_note,
        caveats=(UNCHECKED,) if isinstance(plan, KernelPlan) and plan.is_unchecked else (),
        assumed=op.assumed + plan.guesses,
        references_us=plan.references_us,
        order=plan.order,
        knowledge=plan.knowledge,
        bottleneck=outline.bottleneck if outline else None,
        busiest_pipe=pipe,
        executed=executed,
    )
    if isinstance(plan, KernelPlan) and plan.lost_route:
        return result.refuted("")  # the plan's own note says why
    return _held_to_profile(result)


def _children(op: Op, plan: Plan, tuned: Collection[str], index: str) -> tuple[KernelResult, ...]:
    """List each distinct kernel of a graph once, with the number of its tasks."""
    tasks: dict[KernelPlan, list[int]] = {}
    for task, child in enumerate(plan.children):
        tasks.setdefault(child, []).append(task)
    children = []
    for child, own in tasks.items():
        name, *others = dict.fromkeys(plan.child_ops[task].label for task in own)
        named = replace(result_of(child.op, child, tuned), name=name, other_names=tuple(others))
        place = f"{index}.{own[0]}" if index else str(own[0])
        children.append(replace(named, count=len(own), index=place, graph=op.label, step=op.step))
    # A kernel that runs beside a longer one saves nothing. Only the simulation can tell.
    summed_us = sum(each.count * (each.default_us - each.time_us) for each in children)
    if not summed_us or any(each.timing != plan.timing for each in children):
        return tuple(children)
    passed_on = min(max((plan.default_us - plan.time_us) / summed_us, 0.0), 1.0)
    return tuple(replace(each, passed_on=passed_on) for each in children)


def _held_to_profile(result: KernelResult) -> KernelResult:
    """Refute a winner that the profiled kernel clearly beats. A profile never makes a gain."""
    profiled_us = result.measured_us
    has_winner = result.source not in UNCHANGED
    if not (has_winner and profiled_us and result.time_us > REFUTING_RATIO * profiled_us):
        return result
    return result.refuted(
        f"The best tiling takes {result.time_us:,.1f} us ({result.timing}), "
        f"{result.time_us / profiled_us:.2f} times the {profiled_us:,.1f} us of the profiled "
        "kernel, so there is nothing to apply."
    )


@dataclass(frozen=True)
class Total:
    """The count-weighted times of some kernels, once all that is worth applying is applied."""

    name: str  # of a step; empty for the whole input
    timing: str
    default_us: float
    time_us: float
    gain: float
    stock_gain: float  # by the stock routes alone
    stock_routes: tuple[str, ...]  # those that have a part in it
    gain_range: GainRange | None  # if the model errs the same way on every simulated kernel
    is_tie: bool
    is_worth_measuring: bool
    is_untuned: bool  # every kernel has its default tiling, for want of any other
    totals: dict[str, dict[str, float]]  # the measured kernels and the simulated ones apart


def total_of(kernels: Sequence[KernelResult], name: str = "") -> Total:
    """Add kernels up. A tie or a refuted result counts as its default, and a pin as itself."""
    parts = _by_timing(kernels)
    whole = [each for own in parts.values() for each in own]
    default_us = sum((each.total_us for each in whole), 0.0)
    leaves = [leaf for each in whole for leaf in each.leaves]
    changed = [
        (
            each.passed_on * each.total_us,
            each.passed_on * each.count * each.time_us,
            each.gain_range,
        )
        for each in leaves
        if each.saved_us or (each.source == "pinned" and not each.is_refuted)
    ]
    rest_us = default_us - sum(part[0] for part in changed)
    time_us = rest_us + sum(part[1] for part in changed)
    timing = MIXED if len(parts) > 1 else next(iter(parts), SIMULATED)
    gain_range = None if timing == MEASURED else pooled_range([*changed, (rest_us, rest_us, None)])
    stock = [each for each in leaves if each.route in STOCK_ROUTES and each.saved_us]
    gains = {
        "gain": gain_of(default_us, time_us),
        "stock_gain": gain_of(default_us, default_us - sum(each.saved_us for each in stock)),
    }
    if timing == MIXED:
        totals = {each: total_of(own).totals[each] for each, own in parts.items()}
    else:
        totals = {each: {"default_us": default_us, "time_us": time_us} | gains for each in parts}
    return Total(
        *(name, timing, default_us, time_us, gains["gain"], gains["stock_gain"]),
        stock_routes=tuple(r for r in STOCK_ROUTES if any(each.route == r for each in stock)),
        gain_range=gain_range,
        is_tie=is_tie(default_us, time_us, gain_range),
        is_worth_measuring=is_worth_measuring(gain_range),
        is_untuned=all(each.source in UNCHANGED for each in leaves),
        totals=totals,
    )


def _by_timing(kernels: Sequence[KernelResult]) -> dict[str, list[KernelResult]]:
    """Group kernels by timing. A graph is only simulated, so measured kernels stand for theirs."""
    parts: dict[str, list[KernelResult]] = {}
    for kernel in kernels:
        is_alike = all(child.timing == kernel.timing for child in kernel.children)
        for each in [kernel] if is_alike else kernel.leaves:
            parts.setdefault(each.timing, []).append(each)
    return dict(sorted(parts.items()))


class Fact(Protocol):
    """What an input says beside its kernels. Every view shows its text and its warnings."""

    @property
    def text(self) -> str:
        """One line for each statement."""

    @property
    def warnings(self) -> tuple[str, ...]: ...

    def to_json(self) -> Any: ...


@dataclass(frozen=True)
class Failure:
    """A tiling that gave no time on the device."""

    kernel: str
    tiling: TilingFields
    reason: str


@dataclass(frozen=True)
class DeviceUse:
    """What `tune --measure` or `tune --on-device` did on the device."""

    runs: int  # made by this tune; they count as evaluations too
    budget: int
    failures: tuple[Failure, ...]
    unmeasured: dict[str, str]  # kernel: why it has no measured result
    searched: tuple[str, ...] = ()  # the hashes of the kernels whose winner it has chosen anew
    warnings: tuple[str, ...] = ()  # the report's own `warnings` hold them too
    runs_by_device: dict[str, int] = field(default_factory=dict)
    set_aside: dict[str, str] = field(default_factory=dict)  # device: its last failure
    toolchain: str = ""  # the tag under which the times are kept


@dataclass(frozen=True)
class FlagStudy:
    """The best process-wide AutoFuse settings, with what they alone gain on vector kernels."""

    flags: str
    default_us: float
    time_us: float
    kernels: int
    autofuse_kernels: int  # 0: the study is of stock kernels, on which the flags do not act


@dataclass(frozen=True)
class Report:
    soc: str
    kernels: tuple[KernelResult, ...]
    skipped: tuple[Skipped, ...]
    evaluations: int = 0
    flag_study: FlagStudy | None = None
    untimed: tuple[KernelResult, ...] = ()  # they count as skipped too
    device: DeviceUse | None = None
    warnings: tuple[str, ...] = ()  # each a sentence that names its kernel
    advice: tuple[Advice, ...] = ()
    steps_add_up: bool = True  # else the steps are alternatives, and their sum means nothing
    profile: ProfileSummary | None = field(default=None, repr=False, compare=False)
    recording: "Recording | None" = None
    server: "Server | None" = None
    memory: Memory | None = None  # of a model

    @cached_property
    def rows(self) -> list[KernelResult]:
        """The rows of every table, with the most time by default first."""
        rows = [row for kernel in (*self.kernels, *self.untimed) for row in kernel.rows]
        return sorted(rows, key=lambda row: -row.total_us)

    @property
    def missed(self) -> list[str]:
        """The names of the kernels without an exact entry, timed or not."""
        return [kernel.name for kernel in (*self.kernels, *self.untimed) if kernel.is_miss]

    @property
    def facts(self) -> dict[str, Fact]:
        return {name: fact for name in FACTS if (fact := getattr(self, name))}

    @cached_property
    def total(self) -> Total:
        return total_of(self.kernels)

    @property
    def _by_step(self) -> dict[str, list[KernelResult]]:
        steps: dict[str, list[KernelResult]] = {}
        for kernel in self.kernels:
            steps.setdefault(kernel.step, []).append(kernel)
        return steps

    @cached_property
    def steps(self) -> tuple[Total, ...]:
        """The total of each named step, in the input's order."""
        return tuple(total_of(own, name) for name, own in self._by_step.items() if name)

    @cached_property
    def headlines(self) -> list[Total]:
        """The totals that views show. None adds up alternatives, or times of both timings."""
        groups = {name or "(no step)": own for name, own in self._by_step.items()}
        if self.steps_add_up and not (len(groups) == 1 and self.steps):
            groups = {"": list(self.kernels)} | (groups if self.steps else {})
        parts = ((name, _by_timing(own).values()) for name, own in groups.items())
        return [total_of(part, name) for name, own in parts for part in own]

    @property
    def timing(self) -> str:
        """`mixed` if the kernels' own labels differ; `totals` then keeps the two apart."""
        return self.total.timing

    @property
    def totals(self) -> dict[str, dict[str, float]]:
        return self.total.totals

    @property
    def default_us(self) -> float:
        return self.total.default_us

    @property
    def time_us(self) -> float:
        return self.total.time_us

    @property
    def gain(self) -> float:
        return self.total.gain

    @property
    def stock_gain(self) -> float:
        return self.total.stock_gain

    @property
    def gain_range(self) -> GainRange | None:
        return self.total.gain_range

    @property
    def is_tie(self) -> bool:
        return self.total.is_tie

    @property
    def is_worth_measuring(self) -> bool:
        return self.total.is_worth_measuring

    @property
    def autofuse_dfx_flags(self) -> str | None:
        return self.flag_study.flags if self.flag_study else None

    def profile_json(self) -> dict[str, Any]:
        """Give what only a profile's timeline says, which `explain` and the pages add."""
        if self.profile:
            return self.profile.to_json()
        return {"wall_clock": None, "wall_clock_note": "", "ranks": [], "late_rank": None}

    def to_json(self, kernels: list[dict[str, Any]] | None = None) -> dict[str, Any]:
        """Give the report as JSON values. A view may give its own `kernels`."""
        total = asdict(self.total)
        del total["name"], total["is_untuned"]
        return {
            "soc": self.soc,
            **total,
            "steps": [asdict(step) for step in self.steps],
            "steps_add_up": self.steps_add_up,
            "evaluations": self.evaluations,
            "kernels": [each.to_json() for each in self.kernels] if kernels is None else kernels,
            "untimed": [kernel.to_json() for kernel in self.untimed],
            "skipped": [asdict(each) for each in self.skipped],
            "advice": [asdict(each) for each in self.advice],
            "warnings": list(self.warnings),
            "device": self.device and asdict(self.device),
            "flag_study": self.flag_study and asdict(self.flag_study),
            "autofuse_dfx_flags": self.autofuse_dfx_flags,
            **dict.fromkeys(FACTS),
            **{name: fact.to_json() for name, fact in self.facts.items()},
        }
