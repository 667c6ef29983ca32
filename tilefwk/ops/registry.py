"""The op kinds, and the choice among a kind's templates by priority."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib import import_module
from typing import Any

from tilefwk.errors import InputError, suggest
from tilefwk.ops.profiled import ProfiledKernel
from tilefwk.ops.record import Op
from tilefwk.ops.target import Target
from tilefwk.ops.template import Template
from tilefwk.sim.constants import Constants, CostModel

# Each of these packages defines KIND, and is imported when first needed.
KIND_PACKAGES = {
    "vector": "tilefwk.ops.vector",
    "matmul": "tilefwk.ops.matmul",
    "attention": "tilefwk.ops.attention",
    "sparse_indexer_grad": "tilefwk.ops.indexer",
    "custom": "tilefwk.ops.custom",
}


class Status(IntEnum):
    """The outcome of trying a template, with the vendor's values."""

    SUCCESS = 0
    FAILED = 0xFFFFFFFF  # the op is invalid: try no other template
    PARAM_INVALID = 50331649  # this template does not apply: try the next


@dataclass(frozen=True)
class Attempt:
    status: Status
    template: Template[Any] | None = None
    error: InputError | None = None


@dataclass(frozen=True)
class OpKind:
    record: type[Op]
    templates: Mapping[int, type[Template[Any]]]  # by priority; lower numbers run first
    model: CostModel
    from_profile: Callable[[ProfiledKernel], Op | None] = lambda kernel: None
    """None for another kind's row; raises InputError, the reason to skip, for an unusable one."""

    def constants(self, target: Target) -> Constants:
        """The shipped constants for this chip, under the user's calibration if it fits."""
        shipped = self.model.shipped.get(target.chip.npu_arch, {})
        calibration = target.calibration
        if calibration is None or calibration.npu_arch != target.chip.npu_arch:
            return shipped
        own = calibration.values.get(self.record.kind, {})
        return {name: own.get(name, value) for name, value in shipped.items()}

    def attempt(self, priority: int, op: Op, target: Target) -> Attempt:
        try:
            template = self.templates[priority](op, target, self.constants(target))
        except InputError as error:
            return Attempt(Status.FAILED, error=error)
        if reason := template.declines():
            return Attempt(Status.PARAM_INVALID, error=InputError(reason))
        return Attempt(Status.SUCCESS, template)

    def select(self, op: Op, target: Target) -> Attempt:
        """The first attempt that is not PARAM_INVALID; FAILED if every template declines."""
        reasons = []
        for priority in sorted(self.templates):
            attempt = self.attempt(priority, op, target)
            if attempt.status is not Status.PARAM_INVALID:
                return attempt
            reasons.append(str(attempt.error))
        problem = f"no {op.kind} template fits this op on {target.chip.name}"
        return Attempt(Status.FAILED, error=InputError(problem, "; ".join(reasons)))


@cache
def kind_named(name: str) -> OpKind:
    if name not in KIND_PACKAGES:
        raise InputError(f"unknown kind {name[:60]!r}", suggest(name, KIND_PACKAGES), "kind")
    kind: OpKind = import_module(KIND_PACKAGES[name]).KIND
    return kind


def parse_op(fields: Mapping[str, Any]) -> Op:
    """An op from the fields of a workload file, `kind` among them."""
    if "kind" not in fields:
        raise InputError("the op has no kind", f"add one of {', '.join(KIND_PACKAGES)}")
    own = {key: value for key, value in fields.items() if key != "kind"}
    return kind_named(str(fields["kind"])).record.parse(own)


def op_from_profile(kernel: ProfiledKernel) -> Op:
    """The op behind a profiler row. The InputError says why there is none."""
    for name in KIND_PACKAGES:
        if (op := kind_named(name).from_profile(kernel)) is not None:
            return op
    raise InputError("no tiling template for this op type")


def template_for(op: Op, target: Target) -> Template[Any]:
    attempt = kind_named(op.kind).select(op, target)
    if attempt.template is None:
        raise attempt.error or AssertionError("a failed attempt carries its error")
    return attempt.template
