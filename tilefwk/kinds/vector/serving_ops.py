"""The fused vector kernels of inference, whose recorded tensors are not their formulas' inputs.

Each reader gives the fields of a table op that moves the same bytes, and says what it leaves out.
"""

import re
from collections.abc import Callable
from math import prod
from typing import Any

from tilefwk.base.dtypes import is_float
from tilefwk.base.errors import InputError
from tilefwk.kinds.profiled import ProfiledKernel, Slot, left_out

Fields = dict[str, Any]
INDEX_DTYPES = ("int32", "int64")


def serving_fields(kernel: ProfiledKernel) -> Fields | None:
    """None for an op type that is none of these."""
    word = re.sub(r"^aclnn|v\d+$", "", kernel.op_type.lower().replace("_", ""))
    for pattern, read in _READERS.items():
        if re.fullmatch(pattern, word):
            slots = [slot for slot in kernel.inputs if slot.elements]
            if not slots:
                raise InputError("the row lacks the shapes of its inputs")
            return read(slots, kernel)
    return None


def _rotary(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    """Q, perhaps K, and then the tables: a cosine and a sine, or one cache of both."""
    tensors = [slot for slot in slots if len(slot.shape) >= 2]
    has_pair = len(tensors) > 2 and tensors[-1].shape == tensors[-2].shape
    data, tables = tensors[: -1 - has_pair], tensors[-1 - has_pair :]
    if not data:
        raise InputError("the row lacks the tables of cosines and sines")
    data = [each for at, each in enumerate(data[:2]) if not at or _joins(data[0], each)]
    shape, table = list(data[0].shape), tables[0].shape
    assumed = ["the halves of the last axis rotate"]
    if len(data) == 2:
        pairs = enumerate(zip(shape, data[1].shape, strict=True))
        unshared = [at for at, size in enumerate(table) if size == 1 and len(table) == len(shape)]
        differing = [at for at, (own, other) in pairs if own != other]
        heads = (differing or unshared or [max(len(shape) - 2, 1)])[-1]
        sizes = shape[heads], data[1].shape[heads]
        shape[heads] = sum(sizes)
        what = "heads" if len(shape) > 2 else "columns"
        assumed.append("Q and K, of {} and {} {}, are timed as one tensor".format(*sizes, what))
    if len(shape) == 2 and shape[1] % table[-1] == 0:  # heads without an axis of their own
        shape[1:] = shape[1] // table[-1], table[-1]
    pairs_of_sizes = zip(table, shape, strict=False)
    if len(table) != len(shape) or any(size not in (1, own) for size, own in pairs_of_sizes):
        table = (*shape[:-2], 1, shape[-1])
        assumed.append("each token has a cosine and a sine as wide as a head")
    dtype = data[0].dtype or ""
    if not is_float(dtype):
        dtype = "bf16"
        assumed.append("the tensors are bf16")
    table_dtype = tables[0].dtype if is_float(tables[0].dtype or "") else dtype
    return {
        "op": "RotaryPositionEmbedding",
        "dtype": [dtype, table_dtype, table_dtype],
        "inputs": [shape, table, table],
        "assumed": assumed + left_out(_others(slots, *data, *tables)),
    }


def _joins(first: Slot, second: Slot) -> bool:
    """Whether they differ along one axis at most, as Q and K do."""
    differing = sum(a != b for a, b in zip(first.shape, second.shape, strict=False))
    return len(first.shape) == len(second.shape) and differing <= 1


def _quantised_gate(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    """Scales are by input column, by token and by output column, in that order."""
    x, *rest = slots
    width = x.shape[-1]
    tokens = x.elements // width
    groups = next((slot for slot in rest if slot.dtype == "int64"), None)
    experts = groups.shape[0] if groups else 1
    rest = _others(rest, groups)

    def take(*counts: int, rank: int = 0) -> Slot | None:
        fitting = [slot for slot in rest if slot.elements in counts]
        found = next((slot for slot in fitting if len(slot.shape) >= rank), None)
        rest[:] = _others(rest, found)
        return found

    by_expert = 1 + (experts > 1)
    is_sum = x.dtype == "int32"  # only a matmul's raw sums need scaling
    found = [
        ((width,), is_sum and take(width, experts * width, rank=by_expert)),
        ((tokens, 1), is_sum and take(tokens)),
        ((width // 2,), take(width // 2, experts * width // 2)),
    ]
    assumed = left_out(rest)
    if groups:
        assumed.append(f"all {tokens} rows hold tokens, which share one expert's scales")
    return {
        "op": "DequantSwigluQuant",
        "dtype": [x.dtype, *(slot.dtype if slot else "fp32" for _, slot in found)],
        "inputs": [(tokens, width), *(shape if slot else () for shape, slot in found)],
        "out_dtype": kernel.outputs[0].dtype if kernel.outputs else None,
        "assumed": assumed,
    }


def _gating(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    scores = slots[0]
    biases = [s for s in slots[1:] if s.shape == scores.shape[-1:] and is_float(s.dtype or "")]
    used = [scores, *biases[:1]]
    return {
        "op": "MoeGatingTopK",
        "dtype": [slot.dtype for slot in used],
        "inputs": [slot.shape for slot in used],
        "assumed": ["the sort is timed as one search", *left_out(_others(slots, *used))],
    }


def _routing(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    x, width = slots[0], slots[0].shape[-1]
    tokens, routed = x.elements // width, _rows_of(kernel, width)
    choices = max(round(routed / tokens), 1)
    scales = (slot for slot in slots[1:] if slot.dtype not in INDEX_DTYPES)
    return {
        "op": "MoeInitRouting",
        "dtype": x.dtype,
        "inputs": [(tokens, 1, width)],
        "shape": (tokens, choices, width),
        "out_dtype": kernel.outputs[0].dtype,
        "assumed": [f"each token is copied {choices} times; the sort is free", *left_out(scales)],
    }


def _combining(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    x, width = slots[0], slots[0].shape[-1]
    tokens = _rows_of(kernel, width)
    choices = max(round(x.elements / width / tokens), 1)
    floats = [slot for slot in slots[1:] if slot.dtype not in INDEX_DTYPES]
    weights = [slot for slot in floats if slot.elements == tokens * choices][:1]
    return {
        "op": "MoeFinalizeRouting",
        "dtype": [slot.dtype for slot in (x, *weights)],
        "inputs": [(tokens, choices, width), (tokens, choices, 1)][: 1 + len(weights)],
        "axis": 1,
        "out_dtype": kernel.outputs[0].dtype,
        "assumed": [
            f"each token's {choices} rows lie together",
            *left_out(_others(floats, *weights)),
        ],
    }


def _rows_of(kernel: ProfiledKernel, width: int) -> int:
    if not kernel.outputs or not kernel.outputs[0].elements:
        raise InputError("the profile does not give its output")
    if kernel.outputs[0].shape[-1] != width:
        raise InputError(f"the shapes contradict each other: rows of {width} change their width")
    return kernel.outputs[0].elements // width


def _cache_write(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    """Each new tensor has a pool, which is larger, whatever their order and ranks."""
    data = sorted((s for s in slots if s.dtype not in INDEX_DTYPES), key=lambda slot: slot.elements)
    if len(data) not in (2, 4):
        raise InputError("the row does not list a pool for each new tensor")
    new = data[: len(data) // 2]
    return {
        "op": "CacheWrite",
        "dtype": new[0].dtype,
        "inputs": [[sum(slot.elements for slot in new)]],
        "assumed": ["the new entries are timed as one copy, wherever in the pools they go"],
    }


def _normed_cache_write(slots: list[Slot], kernel: ProfiledKernel) -> Fields:
    """The latent part of a row is normalised and the rest rotated, at about the same cost."""
    kv = slots[0]
    return {
        "op": "KvRmsNormRopeCache",
        "dtype": kv.dtype,
        "inputs": [(prod(kv.shape[:-1]), kv.shape[-1]), kv.shape[-1:]],
        "assumed": ["the rotary columns are timed as part of the norm, and the pools as one"],
    }


def _others(slots: list[Slot], *used: Slot | None) -> list[Slot]:
    """Equal slots are distinct inputs, so each use takes one."""
    rest = list(slots)
    for slot in used:
        if slot in rest:
            rest.remove(slot)
    return rest


_READERS: dict[str, Callable[[list[Slot], ProfiledKernel], Fields]] = {
    r"applyrotaryposemb|interleaverope|tritonm?rope\w*|ropekernel|ropewithsincoscache": _rotary,
    r"(dequant)?swiglu(dynamic)?quant": _quantised_gate,
    r"moegatingtopk(softmax)?": _gating,
    r"moeinitrouting(quant|custom)?|moetokenpermute": _routing,
    r"moefinalizerouting|moetokenunpermute": _combining,
    r"scatter(pa(kv)?cache|(nd)?update)?|reshapeandcache\w*": _cache_write,
    r"kvrmsnormropecache": _normed_cache_write,
}
