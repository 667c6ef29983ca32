"""An args format applied to an operator: what each slot holds, and the size of the block."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

from tilefwk.base.errors import DamagedEntryError, InputError, located
from tilefwk.cache.args_format import ALL, NARROW, AddrType, ArgDesc, parse_body, tokens
from tilefwk.cache.launch import LaunchRecord

_ADDRESS_BYTES = 8
_WORKSPACE_SLOTS = 16  # the room that `{ws*}` takes
_UNKNOWN_RANK = 25  # the dimensions set aside for a tensor of unknown rank

_INPUTS = (AddrType.INPUT, AddrType.INPUT_DESC, AddrType.INPUT_INSTANCE)
_OUTPUTS = (AddrType.OUTPUT, AddrType.OUTPUT_DESC, AddrType.OUTPUT_INSTANCE)
_DESCRIBED = (AddrType.INPUT_DESC, AddrType.OUTPUT_DESC)
_INSTANCES = (AddrType.INPUT_INSTANCE, AddrType.OUTPUT_INSTANCE)
_ROLES = {
    **dict.fromkeys(_INPUTS, "input"),
    **dict.fromkeys(_OUTPUTS, "output"),
    AddrType.TILING_FFTS: "tiling",
}


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Operand:
    """A declared input or output. A dynamic one is a list of tensors."""

    ranks: tuple[int | None, ...]  # one for each tensor; None where unknown
    dynamic: bool = False


@dataclass(frozen=True)
class Operator:
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    sub_operators: Mapping[int, "Operator"] = field(default_factory=dict)  # of a super kernel

    def operands(self, kind: AddrType) -> tuple[Operand, ...]:
        return self.inputs if kind in _INPUTS else self.outputs


@dataclass(frozen=True)
class Slot:
    holds: str  # input, output, workspace, tiling, or another address type in lower case
    index: int | None  # which input, output or workspace
    offset_bytes: int
    size_bytes: int


@dataclass(frozen=True)
class Binding:
    slots: tuple[Slot, ...]
    size_bytes: int


def bind(args_format: str, inputs: Sequence[Shaped], outputs: Sequence[Shaped]) -> Binding:
    """Lay out the argument block. Raises InputError if a tensor is out of range or has no slot."""
    input_ranks = tuple(len(tensor.shape) for tensor in inputs)
    return _bind(args_format, input_ranks, tuple(len(tensor.shape) for tensor in outputs))


def bind_launch(
    launch: LaunchRecord, inputs: Sequence[Shaped], outputs: Sequence[Shaped]
) -> Binding:
    """Bind a stored launch, whose tiling and workspace need slots too, or it is damaged."""
    try:
        binding = bind(launch.args_format, inputs, outputs)
    except InputError as error:
        raise DamagedEntryError(f"the stored launch cannot be bound: {error}") from error
    for holds, needed in (("tiling", launch.tiling_data), ("workspace", launch.workspace_bytes)):
        if needed and not any(slot.holds == holds for slot in binding.slots):
            raise DamagedEntryError(f"the stored args format has no slot for the {holds}")
    return binding


def parse_for_operator(text: str, operator: Operator) -> list[ArgDesc]:
    """Read a format with `{i*}` and its like expanded, and each index checked."""
    descs = []
    for place, body in tokens(text):
        with located(place=place):
            descs += _resolve_body(body, operator)
    return descs


def slot_bytes(desc: ArgDesc, operator: Operator) -> int:
    """The size of a slot from `parse_for_operator`. The block is their sum, with no alignment."""
    kind = desc.addr_type
    if desc.inner:
        return slot_bytes(desc.inner, operator.sub_operators[desc.ir_idx])
    if kind in _DESCRIBED:
        ranks = operator.operands(kind)[desc.ir_idx].ranks
        dimensions = (_UNKNOWN_RANK if rank is None else max(rank, 1) for rank in ranks)
        return _ADDRESS_BYTES * (1 + desc.folded + sum(2 + count for count in dimensions))
    if kind in (AddrType.INPUT, AddrType.OUTPUT):
        operand = operator.operands(kind)[desc.ir_idx]
        return _ADDRESS_BYTES * (len(operand.ranks) + desc.folded if operand.dynamic else 1)
    if kind is AddrType.WORKSPACE and desc.ir_idx == ALL:
        return _ADDRESS_BYTES * _WORKSPACE_SLOTS
    return _ADDRESS_BYTES // 2 if desc.ir_idx == NARROW else _ADDRESS_BYTES


@lru_cache(maxsize=1024)
def _bind(text: str, input_ranks: tuple[int, ...], output_ranks: tuple[int, ...]) -> Binding:
    operator = Operator(
        tuple(Operand((rank,)) for rank in input_ranks),
        tuple(Operand((rank,)) for rank in output_ranks),
    )
    slots, offset = [], 0
    for desc in parse_for_operator(text, operator):
        holds = _ROLES.get(desc.addr_type, desc.addr_type.name.lower())
        size = slot_bytes(desc, operator)
        slots.append(Slot(holds, desc.ir_idx if desc.ir_idx >= 0 else None, offset, size))
        offset += size
    bound = {(slot.holds, slot.index) for slot in slots}
    for holds, ranks in (("input", input_ranks), ("output", output_ranks)):
        for index in range(len(ranks)):
            if (holds, index) not in bound:
                fix = f"add {{{holds[0]}{index}*}}"
                raise InputError(f"{holds} {index} has no slot", fix, "args format")
    return Binding(tuple(slots), offset)


def _resolve_body(body: str, operator: Operator) -> list[ArgDesc]:
    nested = re.fullmatch(r"skn([0-9]{1,9})(.*)", body)
    if nested is None:
        return _resolve(parse_body(body), operator)
    sub_id = int(nested[1])
    if sub_id not in operator.sub_operators:
        raise InputError(f"there is no sub-operator {sub_id}")
    inner = _resolve(parse_body(nested[2]), operator.sub_operators[sub_id])
    if len(inner) != 1:
        raise InputError(f"a super-kernel slot must name one argument, not {len(inner)}")
    return [ArgDesc(AddrType.SUPER_KERNEL_SUB_NODE, sub_id, inner=inner[0])]


def _resolve(desc: ArgDesc, operator: Operator) -> list[ArgDesc]:
    kind, index = desc.addr_type, desc.ir_idx
    if kind is AddrType.WORKSPACE:
        return [ArgDesc(kind, index)]
    if kind not in _INPUTS + _OUTPUTS:
        return [desc]
    operands = operator.operands(kind)
    count = sum(len(each.ranks) for each in operands) if kind in _INSTANCES else len(operands)
    if index >= count:
        raise InputError(f"there is no {_ROLES[kind]} {index}", f"the kernel has {count}")
    if kind in _DESCRIBED:
        if index == ALL:
            raise InputError("a description slot needs an index", "write it like {i_desc0}")
        return [desc]
    indices = range(count) if index == ALL else [index]
    if kind in _INSTANCES:
        return [ArgDesc(kind, each) for each in indices]
    may_fold = desc.folded or index == ALL
    return [ArgDesc(kind, each, may_fold and operands[each].dynamic) for each in indices]
