"""Args formats such as `{i0*}{o0*}{ws*}{t}`: the slots of a kernel's argument block, in order.

This is the vendor's inner layer, which loses nothing. Only the spellings that it writes are read:
its own parser ignores stray text, so that `{#0x10}` silently means 0 and `{i1abc}` input 1.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from tilefwk.base.errors import InputError, located


class AddrType(IntEnum):
    INPUT = 0
    OUTPUT = 1
    WORKSPACE = 2
    TILING = 3
    INPUT_DESC = 4
    OUTPUT_DESC = 5
    FFTS_ADDR = 6
    OVERFLOW_ADDR = 7
    TILING_FFTS = 8
    HIDDEN_INPUT = 9
    TILING_CONTEXT = 10
    OP_TYPE = 11
    PLACEHOLDER = 12
    CUSTOM_VALUE = 13
    INPUT_INSTANCE = 14
    OUTPUT_INSTANCE = 15
    SUPER_KERNEL_SUB_NODE = 16
    EVENT_ADDR = 17
    MAX = 18


ALL = -1  # the index of `{i*}`, and of types that have none
NARROW = -2  # the index of a placeholder or value that is 32 bits wide
HIDDEN_KINDS = ("hcom", "tilefwk", "hcclsk")  # by payload


@dataclass(frozen=True)
class ArgDesc:
    addr_type: AddrType
    ir_idx: int = ALL
    folded: bool = False  # a list passed as one pointer to its addresses; written without a star
    payload: int = 0  # a custom value, or the kind of a hidden input
    inner: "ArgDesc | None" = None  # the slot of sub-operator `ir_idx` of a super kernel


_INDEXED = {
    AddrType.INPUT: "i",
    AddrType.OUTPUT: "o",
    AddrType.WORKSPACE: "ws",
    AddrType.INPUT_DESC: "i_desc",
    AddrType.OUTPUT_DESC: "o_desc",
    AddrType.INPUT_INSTANCE: "i_instance",
    AddrType.OUTPUT_INSTANCE: "o_instance",
}
_INDEXED_BY_KEYWORD = {keyword: kind for kind, keyword in _INDEXED.items()}
_FIXED_BODIES = {
    ArgDesc(AddrType.TILING): "t",
    ArgDesc(AddrType.FFTS_ADDR): "ffts_addr",
    ArgDesc(AddrType.OVERFLOW_ADDR): "overflow_addr",
    ArgDesc(AddrType.OP_TYPE): "*op_type",
    ArgDesc(AddrType.TILING_FFTS): "t_ffts.tail",
    ArgDesc(AddrType.TILING_FFTS, 0): "t_ffts.non_tail",
    ArgDesc(AddrType.TILING_CONTEXT): "tiling_context",
    ArgDesc(AddrType.TILING_CONTEXT, 0): "tiling_context.tiling_data",
    ArgDesc(AddrType.TILING_CONTEXT, 1): "tiling_context.tiling_key",
    ArgDesc(AddrType.TILING_CONTEXT, 2): "tiling_context.block_dim",
    ArgDesc(AddrType.PLACEHOLDER): "",
    ArgDesc(AddrType.PLACEHOLDER, NARROW): ".32b",
}
_FIXED_DESCS = {body: desc for desc, body in _FIXED_BODIES.items()}
_FIXED_DESCS["t_ffts.non_tail"] = ArgDesc(AddrType.TILING_FFTS)  # the vendor reads it as the tail

_TOKEN = re.compile(r"\{([^}]*)\}")
_NUMBER = "(0|[1-9][0-9]{0,19})"
_FIX = "write slots such as {i0*}{o0*}{ws*}{t}, with nothing between them"


def parse_args(text: str) -> list[ArgDesc]:
    """Read a format with no operator at hand: `{i*}` stays one slot, and no index is checked."""
    descs = []
    for place, body in tokens(text):
        with located(place=place):
            descs.append(parse_body(body))
    return descs


def serialize_args(descs: Iterable[ArgDesc]) -> str:
    """Write descriptors as text. This never fails: a descriptor with no spelling is left out."""
    return "".join(f"{{{body}}}" for desc in descs if (body := _body(desc)) is not None)


def tokens(text: str) -> Iterator[tuple[str, str]]:
    """The text between each pair of braces, after its place in words. Characters count from 1."""
    position = 0
    while position < len(text):
        place = f"args format, character {position + 1}"
        token = _TOKEN.match(text, position)
        if token is None:
            found = text[position]
            problem = "this { is never closed" if found == "{" else f"{found!r} is outside braces"
            raise InputError(problem, _FIX, place)
        yield place, token[1]
        position = token.end()


def parse_body(body: str) -> ArgDesc:
    if body in _FIXED_DESCS:
        return _FIXED_DESCS[body]
    if body.endswith("*") and body[:-1] in _INDEXED_BY_KEYWORD:
        return ArgDesc(_INDEXED_BY_KEYWORD[body[:-1]])
    if found := re.fullmatch(rf"({'|'.join(_INDEXED_BY_KEYWORD)}){_NUMBER}(\*?)", body):
        return ArgDesc(_INDEXED_BY_KEYWORD[found[1]], _number(found[2], 31), folded=not found[3])
    if found := re.fullmatch(rf"hi\.({'|'.join(HIDDEN_KINDS)}){_NUMBER}\*", body):
        kind = HIDDEN_KINDS.index(found[1])
        return ArgDesc(AddrType.HIDDEN_INPUT, _number(found[2], 31), payload=kind)
    if found := re.fullmatch(rf"#(\.32b)?{_NUMBER}", body):
        index, bits = (NARROW, 32) if found[1] else (ALL, 64)
        return ArgDesc(AddrType.CUSTOM_VALUE, index, payload=_number(found[2], bits))
    if found := re.fullmatch(rf"event_addr{_NUMBER}\*", body):
        return ArgDesc(AddrType.EVENT_ADDR, _number(found[1], 31))
    if body.startswith("skn"):
        raise InputError("a super-kernel slot needs its sub-operator, and cannot nest")
    raise InputError(f"unknown slot {'{' + body[:40] + '}'!r}", _FIX)


def _number(digits: str, bits: int) -> int:
    if int(digits) >= 2**bits:
        raise InputError(f"{digits} is too large", f"give a number below 2^{bits}")
    return int(digits)


def _body(desc: ArgDesc) -> str | None:
    kind, index = desc.addr_type, desc.ir_idx
    if kind in _INDEXED:
        return _INDEXED[kind] + ("*" if index < 0 else f"{index}{'' if desc.folded else '*'}")
    if kind is AddrType.HIDDEN_INPUT:
        known = 0 <= desc.payload < len(HIDDEN_KINDS)
        return f"hi.{HIDDEN_KINDS[desc.payload]}{index}*" if known else ""
    if kind is AddrType.CUSTOM_VALUE:
        return f"#{'.32b' if index == NARROW else ''}{desc.payload}"
    if kind is AddrType.EVENT_ADDR:
        return f"event_addr{index}*"
    if kind is AddrType.SUPER_KERNEL_SUB_NODE and desc.inner:
        return f"skn{index}{_body(desc.inner)}"
    return _FIXED_BODIES.get(ArgDesc(kind, index), _FIXED_BODIES.get(ArgDesc(kind)))
