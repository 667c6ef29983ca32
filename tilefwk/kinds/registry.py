"""The op kinds, and the choice among a kind's templates by priority."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from tilefwk.base.errors import InputError, located, suggest
from tilefwk.kinds.bank_file import BankRecord
from tilefwk.kinds.profiled import ProfiledKernel
from tilefwk.kinds.protocols import AutofuseTiled, Composition, Modelled, TorchCall
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Template
from tilefwk.sim.constants import Constants, CostModel

ENTRY_POINT_GROUP = "tilefwk.kinds"


class Status(IntEnum):
    """The outcome of trying a template, with the vendor's values."""

    SUCCESS = 0
    FAILED = 0xFFFFFFFF  # the op is invalid: try no other template
    PARAM_INVALID = 50331649  # this template does not apply: try the next


class Attempt(NamedTuple):
    status: Status
    template: Template[Any] | None = None
    error: InputError | None = None
    reason: str = ""  # for PARAM_INVALID


@dataclass(frozen=True)
class OpKind:
    record: type[Op]
    templates: Mapping[int, type[Template[Any]]] = field(default_factory=dict)
    """By priority; lower numbers run first."""
    model: CostModel = field(default_factory=lambda: CostModel(0, declared=defaultdict(tuple)))
    from_profile: Callable[[ProfiledKernel], Op | None] = lambda kernel: None
    """None for another kind's row; raises InputError, the reason to skip, for an unusable one."""
    compose: Callable[[Any, Target], Composition] | None = None
    """For a kind whose ops have children in place of a template."""
    child_kinds: tuple[str, ...] = ()  # whose cost models time those children
    from_bank_record: Callable[[BankRecord], Op] | None = None
    row_alignment_bytes: int = 0  # of its main operands, where other rows load more slowly
    torch_call: Callable[[Any], TorchCall] | None = None
    """Raises InputError, with the reason, for an op that torch does not run as one kernel."""

    @property
    def has_bank(self) -> bool:
        """Whether a knowledge bank reaches some of its ops."""
        return self.from_bank_record is not None

    def constants(self, target: Target) -> Constants:
        """The shipped constants for this chip, under the user's calibration if it fits."""
        shipped = self.model.shipped.get(target.chip.npu_arch, {})
        calibration = target.calibration
        if calibration is None or calibration.npu_arch != target.chip.npu_arch:
            return shipped
        own = calibration.values.get(self.record.kind, {})
        return {name: own.get(name, value) for name, value in shipped.items()}

    def attempt(self, priorities: Iterable[int], op: Op, target: Target) -> Attempt:
        """Try these templates until one does not decline; PARAM_INVALID if all do."""
        constants, reasons = self.constants(target), []
        for priority in priorities:
            try:
                template = self.templates[priority](op, target, constants)
            except InputError as error:
                return Attempt(Status.FAILED, error=error)
            if not (reason := template.declines()):
                return Attempt(Status.SUCCESS, template)
            reasons.append(reason)
        return Attempt(Status.PARAM_INVALID, reason="; ".join(reasons))

    def select(self, op: Op, target: Target) -> Attempt:
        """Try all templates by priority; FAILED if every one declines."""
        attempt = self.attempt(sorted(self.templates), op, target)
        if attempt.template or attempt.error:
            return attempt
        problem = f"no {op.kind} template fits this op on {target.chip.name}"
        return Attempt(Status.FAILED, error=InputError(problem, attempt.reason))


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=ENTRY_POINT_GROUP)}


def kind_names() -> list[str]:
    """List our kinds, and those of every installed package that adds one."""
    return sorted(_entry_points())


@cache
def kind_named(name: str) -> OpKind:
    """A kind's package is imported when first needed."""
    if name not in _entry_points():
        raise InputError(f"unknown kind {name[:60]!r}", suggest(name, kind_names()), "kind")
    kind: OpKind = _entry_points()[name].load()
    return kind


def parse_op(fields: Mapping[str, Any]) -> Op:
    """An op from the fields of a workload file, `kind` among them."""
    if "kind" not in fields:
        raise InputError("the op has no kind", f"add one of {', '.join(kind_names())}")
    own = {key: value for key, value in fields.items() if key != "kind"}
    return kind_named(str(fields["kind"])).record.parse(own)


def op_from_profile(kernel: ProfiledKernel) -> Op:
    """The op behind a profiler row. The InputError says why there is none."""
    for name in kind_names():
        if (op := kind_named(name).from_profile(kernel)) is not None:
            return op
    raise InputError("no tiling template for this op type")


def op_from_bank_record(record: BankRecord) -> Op:
    """An op that looks this record up, with its fields as the pin. Raises InputError if none."""
    readers = (kind_named(name).from_bank_record for name in kind_names())
    return next(filter(None, readers))(record)


def torch_call_of(op: Op) -> TorchCall:
    """The InputError says why there is none."""
    if (torch_call := kind_named(op.kind).torch_call) is None:
        raise InputError(f"the harness knows no stock operator for a {op.kind} kernel")
    return torch_call(op)


def template_for(op: Op, target: Target) -> Template[Any]:
    attempt = kind_named(op.kind).select(op, target)
    if attempt.template is None:
        raise attempt.error or AssertionError("a failed attempt carries its error")
    return attempt.template


def operator_of(op: Op) -> str:
    """Return the operator that a kernel names, which its key may simplify or leave out."""
    return str(vars(op).get("operator", "")) if "operator" in op.unmeasured_fields else ""


def operator_changes_template(op: Op, target: Target) -> bool:
    if not operator_of(op):
        return False
    kind, plain = kind_named(op.kind), op.model_copy(update={"operator": ""})
    return type(kind.select(op, target).template) is not type(kind.select(plain, target).template)


def model_for(op: Op, target: Target) -> Modelled[Any]:
    return require_model(template_for(op, target))


def require_model(template: Template[Any]) -> Modelled[Any]:
    if not isinstance(template, Modelled):
        op = template.op
        problem = f"{op.label} is a {op.kind} kernel, which tilefwk cannot simulate"
        raise InputError(problem, "measure it with `tilefwk tune --measure COMMAND`")
    return template


def composition_of(op: Op, target: Target) -> Composition | None:
    compose = kind_named(op.kind).compose
    return compose(op, target) if compose else None


def kernels_of(op: Op, target: Target) -> tuple[Op, ...]:
    """What is launched for this op: its children, else itself."""
    composition = composition_of(op, target)
    return composition.kernels if composition else (op,)


def fusion_passes_of(op: Op, target: Target, with_stock_kernels: bool) -> frozenset[str]:
    """The words of `--autofuse_enable_pass` without which AutoFuse would not compile it so."""
    composition = composition_of(op, target)
    passes = composition.fusion_passes if composition else frozenset()
    for template in (template_for(kernel, target) for kernel in kernels_of(op, target)):
        is_compiled = with_stock_kernels or template.apply == "flags"
        if is_compiled and isinstance(template, AutofuseTiled):
            passes |= template.fusion_passes
    return passes


def require_templates(op: Op, target: Target) -> None:
    """Raises InputError unless the op, or each of its parts, can be tiled."""
    if (composition := composition_of(op, target)) is None:
        template_for(op, target)
        return
    for each in composition.references().values() or [composition]:
        for kernel in each.kernels:
            with located(place=f"node {kernel.name}"):
                template_for(kernel, target)
