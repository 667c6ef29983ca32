"""The vendor's public view of an args format. It loses detail, so nothing is stored through it."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import count

from tilefwk.base.errors import InputError
from tilefwk.cache.args_format import (
    ALL,
    HIDDEN_KINDS,
    AddrType,
    ArgDesc,
    parse_args,
    serialize_args,
)


class ArgDescType(IntEnum):
    IR_INPUT = 0
    IR_OUTPUT = 1
    WORKSPACE = 2
    TILING = 3
    HIDDEN_INPUT = 4
    CUSTOM_VALUE = 5
    IR_INPUT_DESC = 6
    IR_OUTPUT_DESC = 7
    INPUT_INSTANCE = 8
    OUTPUT_INSTANCE = 9
    END = 10  # any other address type


class HiddenInputSubType(IntEnum):
    HCOM = 0
    END = 1  # any other kind


@dataclass(frozen=True)
class ArgDescInfo:
    type: ArgDescType
    ir_index: int = ALL
    folded: bool = False
    custom_value: int = 0
    hidden_sub_type: HiddenInputSubType = HiddenInputSubType.END
    inner_type: AddrType = AddrType.MAX  # what an END entry was read from

    def __post_init__(self) -> None:
        if self.custom_value and self.type is not ArgDescType.CUSTOM_VALUE:
            raise InputError(f"a slot of type {self.type.name} cannot hold a custom value")
        hidden = self.hidden_sub_type is not HiddenInputSubType.END
        if hidden and self.type is not ArgDescType.HIDDEN_INPUT:
            raise InputError(f"a slot of type {self.type.name} cannot have a hidden sub-type")


_ADDR_TYPES = {
    kind: AddrType[kind.name.removeprefix("IR_")] for kind in ArgDescType if kind.name != "END"
}
_PUBLIC_TYPES = {inner: public for public, inner in _ADDR_TYPES.items()}
_KEEP_INDEX = (AddrType.INPUT, AddrType.OUTPUT, AddrType.INPUT_DESC, AddrType.OUTPUT_DESC)
_NUMBERED_AFRESH = (AddrType.HIDDEN_INPUT, AddrType.INPUT_INSTANCE, AddrType.OUTPUT_INSTANCE)


def deserialize_infos(text: str) -> list[ArgDescInfo]:
    """A bad string raises InputError, where the vendor gives an empty list."""
    return [_public(desc) for desc in parse_args(text)]


def serialize_infos(infos: Iterable[ArgDescInfo]) -> str:
    counters = {kind: count() for kind in _NUMBERED_AFRESH}
    descs = []
    for info in infos:
        kind = _ADDR_TYPES.get(info.type, info.inner_type)
        index = next(counters[kind]) if kind in counters else info.ir_index
        payload = info.custom_value
        if kind is AddrType.HIDDEN_INPUT and info.hidden_sub_type is HiddenInputSubType.END:
            payload = len(HIDDEN_KINDS)  # no known kind: written as a placeholder
        descs.append(ArgDesc(kind, index, info.folded, payload))
    return serialize_args(descs)


def _public(desc: ArgDesc) -> ArgDescInfo:
    kind = desc.addr_type
    is_hcom = kind is AddrType.HIDDEN_INPUT and HIDDEN_KINDS[desc.payload] == "hcom"
    return ArgDescInfo(
        type=_PUBLIC_TYPES.get(kind, ArgDescType.END),
        ir_index=desc.ir_idx if kind in _KEEP_INDEX else ALL,
        folded=desc.folded,
        custom_value=desc.payload if kind is AddrType.CUSTOM_VALUE else 0,
        hidden_sub_type=HiddenInputSubType.HCOM if is_hcom else HiddenInputSubType.END,
        inner_type=kind,
    )
