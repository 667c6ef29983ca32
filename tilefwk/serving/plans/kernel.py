"""A kernel with the tiling chosen for it, and where that tiling came from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

from tilefwk.base.caching import cached_property
from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.args_binding import bind_launch
from tilefwk.cache.blobs import CacheValue, CoreType, Function, encode_kernel
from tilefwk.cache.entry import Entry, simulation_digest
from tilefwk.cache.key import MEASURED, SIMULATED, UNTIMED, FunctionKey
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.pinning import parameter_values, pinned_tiling
from tilefwk.kinds.protocols import BankForm, Executable, Modelled, RequestOrder, TilingBytes
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kind_named, operator_of, require_model, template_for
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Apply, Baseline, Template
from tilefwk.serving.plans.execution import NO_REFERENCE, execution_verdict, run_kernel
from tilefwk.serving.plans.gains import GainRange, gain_of
from tilefwk.serving.plans.keys import baseline_key, function_key
from tilefwk.sim.plausible import plausible_constants
from tilefwk.sim.program import Outline, Simulation
from tilefwk.space import Tiling, TilingFields

Source: TypeAlias = Literal["tuned", "cache", "neighbor", "default", "pinned", "fixed"]
MISSES: tuple[Source, ...] = ("neighbor", "default")
UNCHANGED: tuple[Source, ...] = ("default", "fixed")  # a fixed op has no tiling to change


@dataclass(frozen=True, eq=False)
class KernelPlan:
    """Times are worked out when first read, so that a lookup pays for none.

    Reading `simulation` without `has_simulation`, or a time without `is_timed`, raises InputError.
    """

    template: Template[Any]
    key: FunctionKey
    source: Source
    tiling: TilingFields
    launch: LaunchRecord
    is_default: bool
    entry: Entry | None = None  # set only where its `default_us` holds for the current settings
    saved_us: float = 0.0  # over the default, as far as that is known without simulating
    lost_route: str = ""  # what a device has shown against its template's route

    children = child_ops = ()
    composition = None

    @property
    def op(self) -> Op:
        op: Op = self.template.op
        return op

    @property
    def hash(self) -> str:
        return self.key.hash

    @property
    def has_simulation(self) -> bool:
        """False for a user's own kernel. It has no roofline either: its `bound_us` is 0."""
        return isinstance(self.template, Modelled)

    @property
    def timing(self) -> str:
        """Say where `time_us` and `default_us` come from."""
        if self.entry and self.key.timing == MEASURED:
            return MEASURED
        return SIMULATED if self.has_simulation else UNTIMED

    @property
    def is_timed(self) -> bool:
        return self.timing != UNTIMED

    @property
    def workspace_bytes(self) -> int:
        return self.launch.workspace_bytes

    @property
    def baseline(self) -> Baseline:
        return self.template.baseline

    @property
    def apply(self) -> Apply:
        return "none" if self.is_default or self.lost_route else self.template.apply

    @property
    def apply_note(self) -> str:
        notes = self.lost_route or self.template.apply_note, self.entry.note if self.entry else ""
        return " ".join(filter(None, notes))

    @property
    def is_unchecked(self) -> bool:
        """Tells whether its tiling won on a device while nothing judged its output."""
        return bool(self.entry and self.entry.is_unchecked)

    @property
    def guesses(self) -> tuple[str, ...]:
        return self.template.guesses if isinstance(self.template, Modelled) else ()

    @property
    def order(self) -> tuple[int, ...] | None:
        if isinstance(self.template, RequestOrder) and self.apply == "order":
            return self.template.order(self.values)
        return None

    @property
    def knowledge(self) -> dict[str, int] | None:
        return self.template.knowledge(self.values) if isinstance(self.template, BankForm) else None

    @cached_property
    def simulation(self) -> Simulation:
        return require_model(self.template).simulate(self.launch)

    @cached_property
    def _outlined_entry(self) -> Entry | None:
        return self.entry if self.entry and self.entry.has_outline else None

    @property
    def outline(self) -> Outline:
        entry = self._outlined_entry
        return Outline(*entry.outline) if entry else self.simulation.outline

    @property
    def tasks(self) -> list[tuple["KernelPlan", float, float]]:
        """Each simulated kernel that it runs, with the microseconds at which it starts and ends."""
        return [(self, 0.0, self.simulation.time_us)] if self.has_simulation else []

    @cached_property
    def default(self) -> "KernelPlan":
        tiling = self.template.default_tiling()
        if self.entry and self.entry.stand_in:
            tiling = self._values_of(self.entry.stand_in)
        return plan_of(self.template, self.key, tiling, "default")

    @property
    def time_us(self) -> float:
        if self.entry and (self.timing == MEASURED or self._outlined_entry):
            return self.entry.time_us
        return self.simulation.time_us

    @property
    def default_us(self) -> float:
        if self.entry:
            return self.entry.default_us
        return (self if self.is_default else self.default).simulation.time_us

    @property
    def values(self) -> Tiling:
        """The tiling as its template takes it."""
        return self._values_of(self.tiling)

    def _values_of(self, fields: TilingFields) -> Tiling:
        values = parameter_values(self.template, fields)
        # A config of a list need not set every parameter.
        return tuple(values.get(name, 0) for name in self.template.labels)

    @cached_property
    def gain_range(self) -> GainRange | None:
        """The gain under other plausible constants. A measured gain depends on none."""
        return self._range_around(lambda: gain_of(self.default_us, self.time_us))

    def _range_around(self, gain: Callable[[], float]) -> GainRange | None:
        if self.key.timing != SIMULATED or self.timing != SIMULATED:
            return None
        if self.is_default:
            return 1.0, 1.0
        if self.entry and self.entry.gain_range:
            return self.entry.gain_range[0], self.entry.gain_range[1]
        return _simulated_range(require_model(self.template), self.values, gain())

    @property
    def bound_us(self) -> float:
        return float(self.template.bound_us()) if isinstance(self.template, Modelled) else 0.0

    @property
    def references_us(self) -> dict[str, float]:
        """The times of the other tilings that the vendor offers."""
        if self.timing != SIMULATED:
            return {}
        if entry := self._outlined_entry:
            return entry.references_us
        return {
            name: plan_of(self.template, self.key, tiling, "default").time_us
            for name, tiling in require_model(self.template).reference_tilings().items()
        }

    @property
    def reported(self) -> "KernelPlan":
        """A tiling is borrowed by the closed form, and dropped if the simulation disagrees.

        An order stays, as it is the one that `order_requests` gives a running server.
        """
        is_borrowed = self.source == "neighbor" and self.is_timed and not self.order
        return self.default if is_borrowed and self.time_us >= self.default_us else self

    def execute(self) -> str:
        """Whether it computes the right thing in NumPy."""
        if not isinstance(self.template, Executable):
            return NO_REFERENCE
        simulated_us = self.simulation.time_us if self.has_simulation else 0.0
        return execution_verdict(partial(run_kernel, self.template, self.launch), simulated_us)

    def to_entry(self, target: Target, time_us: float, default_us: float) -> Entry:
        entry = Entry(
            key=self.key,
            value=self.blobs(),
            name=self.op.label,
            config=target.changed_settings(),
            sizes=list(map(float, self.op.sizes())),
            tiling=self.tiling,
            is_default=self.is_default,
            time_us=time_us,
            default_us=default_us,
            bound_us=self.bound_us,
            baseline_key=baseline_key(self.op, target),
            gain_range=list(self._range_around(partial(gain_of, default_us, time_us)) or ()),
            operator=operator_of(self.op),
        )
        if self.key.timing != SIMULATED:  # a measured entry outlives the model
            return entry
        digest = simulation_digest(entry.value, self.time_us)
        outline, references_us = list(self.outline), self.references_us
        return replace(entry, outline=outline, references_us=references_us, outline_of=digest)

    def blobs(self) -> CacheValue:
        """A function of one task, whose program is the launch record."""
        phases = self.simulation.phases if self.has_simulation else ()
        on_vector = all(phase.core_type == "AIV" for phase in phases)
        return encode_kernel(CoreType.AIV if on_vector else CoreType.AIC, self.launch.to_bytes())


def _simulated_range(template: Modelled[Any], tiling: Tiling, gain: float) -> GainRange:
    """The simulated `gain`, moved as far as other constants move the closed form's gain."""
    declared = kind_named(template.op.kind).model.declared[template.chip.npu_arch]
    sets = template.constants, *plausible_constants(declared, template.constants)
    defaults_us = template.times_under_us(template.default_tiling(), sets)
    gains = list(map(gain_of, defaults_us, template.times_under_us(tiling, sets)))
    least, most = gain * (min(gains) / gains[0]), gain * (max(gains) / gains[0])
    return min(least, 1.0) if template.default_is_extrapolated else least, most


def plan_of(
    template: Template[Any], key: FunctionKey, tiling: Tiling, source: Source, saved_us: float = 0.0
) -> KernelPlan:
    is_default = source == "default" or tiling == template.default_tiling()
    fields, launch = template.describe(tiling), template.launch(tiling)
    source = source if template.op.has_tiling else "fixed"
    return KernelPlan(template, key, source, fields, launch, is_default, saved_us=saved_us)


def untuned_plan(op: Op, target: Target, key: FunctionKey | None = None) -> KernelPlan:
    """The op at its pinned tiling, else at the default one."""
    template, key = template_for(op, target), key or function_key(op, target)
    if op.tiling:
        return plan_of(template, key, pinned_tiling(template, op.tiling), "pinned")
    return plan_of(template, key, template.default_tiling(), "default")


def stored_plan(
    op: Op, target: Target, entry: Entry, function: Function, *, is_checked: bool = False
) -> KernelPlan:
    """Return the plan in the stored blobs, or raise DamagedEntryError if it is unsound."""
    template = template_for(op, target)
    if template.is_foreign(entry.tiling):
        raise DamagedEntryError("its tiling is for another operator's kernel")
    if len(function.programs) != 1:
        raise DamagedEntryError("a kernel's function must hold one program")
    launch = LaunchRecord.from_bytes(function.programs[0])
    if not is_checked:
        check_launch(template, launch)
    is_current = entry.baseline_key == baseline_key(op, target)
    if is_current or entry.key.timing == MEASURED:  # only a device can time another baseline
        is_default = (
            entry.is_default if is_current else launch == template.launch(template.default_tiling())
        )
        saved_us = entry.default_us - entry.time_us
        return KernelPlan(
            template, entry.key, "cache", entry.tiling, launch, is_default, entry, saved_us
        )
    # The flags have changed the baseline since, and the baseline wins ties.
    default = plan_of(template, entry.key, template.default_tiling(), "default")
    saved_us = default.time_us - require_model(template).simulate(launch).time_us
    if saved_us <= 0:
        return plan_of(template, entry.key, template.default_tiling(), "cache")
    return KernelPlan(template, entry.key, "cache", entry.tiling, launch, False, None, saved_us)


def check_launch(template: Template[Any], launch: LaunchRecord) -> None:
    """Raises DamagedEntryError unless it is legal, does all work once, and binds every tensor."""
    if faults := template.faults(launch):
        raise DamagedEntryError(f"the plan is unsound ({'; '.join(faults[:3])})")
    if isinstance(template, TilingBytes):
        bind_launch(launch, template.inputs, template.outputs)
