"""The inputs of an attention row, told apart by dtype and rank; omitted ones may leave no slot."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from math import prod
from typing import NamedTuple

from tilefwk.base.errors import InputError
from tilefwk.kinds.profiled import ProfiledKernel, Slot

Shape = tuple[int, ...]
COMPRESSED_MASK = (2048, 2048)  # stands for a causal mask of any size
_MASK_DTYPES = ("bool", "int8", "uint8")
_PREFIX_LENGTH = Slot((1,), "int64")  # follows the prefix, where a list of lengths precedes it
_TRAINING_MASK = 6  # its position, in old profiles that give it Q's dtype


class Inputs(NamedTuple):
    query: Shape
    key: Shape
    value: Shape
    dtype: str | None
    mask: Shape
    table: Shape  # of pages
    lengths: tuple[int, ...]  # how many each list holds: of the queries, the keys, or both
    query_rope: Shape
    key_prefix: Shape
    others: tuple[Slot, ...]


def sort_inputs(kernel: ProfiledKernel, is_backward: bool = False) -> Inputs:
    tensors = kernel.inputs[:3]
    if len(tensors) < 3 or any(len(each.shape) < 3 or 0 in each.shape for each in tensors):
        raise InputError("the row lacks the shapes of Q, K and V")
    if len({each.dtype for each in tensors}) > 1:
        raise InputError("attention over a quantised KV cache is not modelled")
    query, key, value = tensors
    rest = [slot for slot in kernel.inputs[3:] if slot.elements]
    if is_backward and rest:  # the output's gradient, the output and the softmax statistics
        rest = [slot for slot in rest if slot != rest[0] and slot.dtype != "fp32"]

    def take(fits: Callable[[Slot], bool]) -> Shape:
        found = next((at for at, slot in enumerate(rest) if fits(slot)), None)
        return () if found is None else rest.pop(found).shape

    def take_pair(fit: Callable[[Shape, Shape], bool]) -> Shape:
        for at, (first, second) in enumerate(pairwise(rest)):
            if first.dtype == second.dtype == query.dtype and fit(first.shape, second.shape):
                del rest[at : at + 2]
                return first.shape
        return ()

    mask = take(lambda slot: slot.dtype in _MASK_DTYPES and len(slot.shape) >= 2)
    placed = kernel.inputs[_TRAINING_MASK - 1 : _TRAINING_MASK + 1]
    if not mask and len(placed) == 2 and not placed[0].shape and len(placed[1].shape) >= 2:
        mask = take(lambda slot: slot is placed[1] and slot.dtype == query.dtype)
    table = take(lambda slot: slot.dtype == "int32" and len(slot.shape) == 2)
    rope = take_pair(lambda q, k: _is_rotary(q, query.shape) and _is_rotary(k, key.shape))
    prefix = take_pair(lambda k, v: len(k) >= 3 and k[0] == 1 and k[:-1] == v[:-1])
    if prefix and _PREFIX_LENGTH in kernel.inputs[max(_positions(kernel, prefix)) :]:
        rest.remove(_PREFIX_LENGTH)
    lists = [take(lambda s: s.dtype in ("int64", "int32") and len(s.shape) == 1) for _ in "qk"]
    lengths = tuple(shape[0] for shape in lists if shape)
    shapes = query.shape, key.shape, value.shape
    return Inputs(*shapes, query.dtype, mask, table, lengths, rope, prefix, tuple(rest))


def _positions(kernel: ProfiledKernel, shape: Shape) -> list[int]:
    return [at for at, slot in enumerate(kernel.inputs) if slot.shape == shape]


def _is_rotary(part: Shape, whole: Shape) -> bool:
    """A rotary part is its tensor with a narrower head, which FRACTAL_NZ puts on another axis."""
    differing = sum(a != b for a, b in zip(part, whole, strict=False))
    is_alike = len(part) == len(whole) and part[0] == whole[0] and differing <= 1
    return is_alike and prod(part) <= prod(whole) and (len(part) == 5 or part[:-1] == whole[:-1])


def from_atb(kernel: ProfiledKernel) -> ProfiledKernel | None:
    """A row of ATB's attention, as FusedInferAttentionScore would record it; else None."""
    found = re.fullmatch(
        r"(?i)(Paged(?:MultiLatent)?Attention|MLA|RINGMLA|(?:Unpad)?FlashAttention)\w*Kernel",
        kernel.op_type,
    )
    if not found:
        return None
    slots = [slot for slot in kernel.inputs if slot.elements]
    tensors = [slot for slot in slots if len(slot.shape) >= 3]
    ropes = []
    if found[1].upper().endswith("MLA") and len(tensors) >= 4:  # each is followed by its own
        ropes, tensors = tensors[1:4:2], [*tensors[0:3:2], *tensors[4:]]
    if len(tensors) < 2 or len(tensors[0].shape) != 3:
        raise InputError("the row lacks the shapes of Q and K, with an axis of heads")
    query, key = tensors[:2]
    has_value = len(tensors) > 2 and tensors[2].shape[:-1] == key.shape[:-1]
    data = [query, key, tensors[2] if has_value else key]  # MLA's values are its keys
    rest = [slot for slot in slots if not any(slot is each for each in (*data, *ropes))]
    masks = [slot for slot in rest if len(slot.shape) >= 2 and slot.dtype != "int32"][:1]
    rest = [Slot(COMPRESSED_MASK, "bool") if slot in masks else slot for slot in rest]
    if len(key.shape) == 4:  # pools of (pages, page, heads, dim)
        data[1:], ropes[1:] = map(_with_joined_heads, data[1:]), map(_with_joined_heads, ropes[1:])
        if not any(slot.dtype == "int32" and len(slot.shape) == 2 for slot in rest):
            rest.append(Slot((query.shape[0], key.shape[0]), "int32"))
    attributes = {**kernel.attributes, "input_layout": "TND"}
    return replace(kernel, inputs=(*data, *rest, *ropes), attributes=attributes)


def _with_joined_heads(pool: Slot) -> Slot:
    return replace(pool, shape=(*pool.shape[:2], prod(pool.shape[2:])))
