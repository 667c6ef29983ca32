"""What `tune`, `replay` and `estimate` return. `to_json` is what `--json` prints."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tilefwk.base.hardware.memory import Memory
from tilefwk.cache.key import MEASURED, SIMULATED, UNTIMED
from tilefwk.kinds.record import Op, Skipped
from tilefwk.serving.plans.advice import Advice
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.gains import GainRange, gain_of, is_tie, is_worth_measuring, pooled_range
from tilefwk.serving.plans.kernel import MISSES, Source
from tilefwk.serving.plans.profile_checks import held_to_profile
from tilefwk.space import TilingFields

MIXED = "mixed"
_DERIVED_FIELDS = (
    "timing",
    "default_us",
    "time_us",
    "totals",
    "autofuse_dfx_flags",
    "gain_range",
    "is_tie",
    "is_worth_measuring",
    "gain",
)


@dataclass(frozen=True)
class KernelResult:
    """Times are for one launch."""

    name: str
    kind: str
    count: int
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
    assumed: tuple[str, ...] = ()
    references_us: dict[str, float] = field(default_factory=dict)
    """Other yardsticks: the vendor's alternatives, or a graph's `unfused` time."""
    children: tuple["KernelResult", ...] = ()
    executed: str | None = None  # under `replay --execute`: `matches`, or why it was not run
    gain_range: GainRange | None = None  # under other plausible constants; None if measured
    is_tie: bool = False  # the gain lies inside the noise, so nothing is worth applying
    is_worth_measuring: bool = False  # the range reaches both 1 and a large gain
    gain: float = 1.0
    apply_note: str = ""  # why that is the route
    order: tuple[int, ...] | None = None  # of the requests, under the route `order`
    knowledge: dict[str, int] | None = None  # the tiling in the fields of MatMulV3's bank
    is_refuted: bool = False  # the profiled kernel is clearly faster, so `apply` is none
    step: str = ""  # the forward pass that it belongs to

    @property
    def is_miss(self) -> bool:
        return self.source in MISSES

    @property
    def route(self) -> str:
        """The route that is worth taking. `apply` also says how a tie would take effect."""
        return "none" if self.is_tie or self.gain < 1 else self.apply

    @property
    def saved_us(self) -> float:
        """Over all its launches, if that route is taken."""
        return 0.0 if self.route == "none" else self.count * (self.default_us - self.time_us)


@dataclass(frozen=True)
class UntimedKernel:
    """A kernel with a tiling, but neither a model nor a measurement. It counts as skipped too."""

    name: str
    kind: str
    count: int
    hash: str
    source: Source
    tiling: TilingFields

    # So that a view can show either record.
    timing = UNTIMED
    default_us = time_us = gain = gain_range = None
    is_tie = is_worth_measuring = False


@dataclass(frozen=True)
class StepResult:
    """The count-weighted times of the kernels of one forward pass."""

    name: str
    timing: str
    default_us: float
    time_us: float
    gain: float
    is_tie: bool
    totals: dict[str, dict[str, float]]  # as the report's: measured and simulated times apart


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
    untimed: tuple[UntimedKernel, ...] = ()
    device: DeviceUse | None = None
    warnings: tuple[str, ...] = ()  # each a sentence that names its kernel
    advice: tuple[Advice, ...] = ()  # from `tune`
    memory: Memory | None = None  # of a model

    @property
    def missed(self) -> list[str]:
        """The names of the kernels without an exact entry, timed or not."""
        served: list[KernelResult | UntimedKernel] = [*self.kernels, *self.untimed]
        return [kernel.name for kernel in served if kernel.source in MISSES]

    @property
    def timing(self) -> str:
        """`mixed` if the kernels' own labels differ; `totals` then keeps the two apart."""
        timings = {kernel.timing for kernel in self.kernels} or {SIMULATED}
        return MIXED if len(timings) > 1 else timings.pop()

    @property
    def by_timing(self) -> dict[str, "Report"]:
        """The measured kernels and the simulated ones, each as a report of their own."""
        return {
            timing: Report(self.soc, tuple(k for k in self.kernels if k.timing == timing), ())
            for timing in sorted({kernel.timing for kernel in self.kernels})
        }

    @property
    def by_step(self) -> dict[str, "Report"]:
        """The kernels of each named step as a report of their own, in the input's order."""
        steps: dict[str, list[KernelResult]] = {}
        for kernel in self.kernels:
            steps.setdefault(kernel.step, []).append(kernel)
        return {name: Report(self.soc, tuple(own), ()) for name, own in steps.items() if name}

    @property
    def steps(self) -> tuple[StepResult, ...]:
        return tuple(
            StepResult(
                name,
                part.timing,
                part.default_us,
                part.time_us,
                part.gain,
                part.is_tie,
                part.totals,
            )
            for name, part in self.by_step.items()
        )

    @property
    def totals(self) -> dict[str, dict[str, float]]:
        """The count-weighted times of the measured kernels, and of the simulated ones."""
        return {
            timing: {"default_us": part.default_us, "time_us": part.time_us}
            for timing, part in self.by_timing.items()
        }

    @property
    def default_us(self) -> float:
        return sum((kernel.count * kernel.default_us for kernel in self.kernels), 0.0)

    @property
    def time_us(self) -> float:
        return sum((kernel.count * kernel.time_us for kernel in self.kernels), 0.0)

    @property
    def gain_range(self) -> GainRange | None:
        """Of the total, if the model errs the same way on every simulated kernel."""
        parts = [(k.count * k.default_us, k.count * k.time_us, k.gain_range) for k in self.kernels]
        return None if self.timing == MEASURED else pooled_range(parts)

    @property
    def is_tie(self) -> bool:
        return is_tie(self.default_us, self.time_us, self.gain_range)

    @property
    def is_worth_measuring(self) -> bool:
        return is_worth_measuring(self.gain_range)

    @property
    def gain(self) -> float:
        return gain_of(self.default_us, self.time_us)

    @property
    def autofuse_dfx_flags(self) -> str | None:
        return self.flag_study.flags if self.flag_study else None

    def to_json(self) -> dict[str, Any]:
        derived = {name: getattr(self, name) for name in _DERIVED_FIELDS}
        memory = self.memory.to_json() if self.memory else None
        steps = [asdict(step) for step in self.steps]
        return {"soc": self.soc} | derived | {"steps": steps} | asdict(self) | {"memory": memory}


def result_of(
    op: Op, plan: Plan, tuned: Collection[str] = (), executed: str | None = None
) -> KernelResult:
    """`tuned` holds the hashes that this run searched."""
    plan = plan.reported
    children = tuple(
        replace(result_of(child.op, child, tuned), count=count)
        for child, count in Counter(plan.children).items()
    )
    was_tuned = plan.hash in tuned or any(child.source == "tuned" for child in children)
    result = KernelResult(
        name=op.label,
        kind=op.kind,
        count=op.count,
        hash=plan.hash,
        source="tuned" if was_tuned and plan.source == "cache" else plan.source,
        timing=plan.timing,
        default_us=plan.default_us,
        time_us=plan.time_us,
        bound_us=plan.bound_us,
        measured_us=op.measured_us,
        tiling=plan.tiling,
        baseline=plan.baseline,
        apply=plan.apply,
        assumed=op.assumed + plan.guesses,
        references_us=plan.references_us,
        children=children,
        executed=executed,
        gain_range=plan.gain_range,
        is_tie=is_tie(plan.default_us, plan.time_us, plan.gain_range),
        is_worth_measuring=is_worth_measuring(plan.gain_range),
        gain=gain_of(plan.default_us, plan.time_us),
        apply_note=plan.apply_note,
        order=plan.order,
        knowledge=plan.knowledge,
        step=op.step,
    )
    return held_to_profile(result)


def roofline_warnings(kernels: Iterable[KernelResult]) -> Iterator[str]:
    """No chip beats its roofline, so such a measured time is more likely a fault than a gain."""
    for kernel in kernels:
        yield from roofline_warnings(kernel.children)
        least_us = min(kernel.time_us, kernel.default_us)
        if kernel.timing == MEASURED and least_us < kernel.bound_us:
            yield (
                f"{kernel.name}: the measured {least_us:g} us is under the roofline of "
                f"{kernel.bound_us:,.1f} us. Check that the command waits for the kernel, reports "
                "microseconds and empties L2, then measure again under a new --toolchain tag."
            )


def untimed_result(op: Op, plan: Plan) -> UntimedKernel:
    return UntimedKernel(op.label, op.kind, op.count, plan.hash, plan.source, plan.tiling)


def result_json(result: KernelResult | UntimedKernel) -> dict[str, Any]:
    """With the keys of the times in both records."""
    names = ("timing", "default_us", "time_us", "gain", "gain_range", "is_tie")
    return {name: getattr(result, name) for name in names} | asdict(result)
