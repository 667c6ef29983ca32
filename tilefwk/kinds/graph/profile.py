"""MLA's prologue: one stock kernel that holds four matmuls, two norms and two rotations."""

import re
from math import prod
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.kinds.graph.record import Graph
from tilefwk.kinds.profiled import ProfiledKernel, Slot, left_out

_WEIGHTS = ("q_down", "q_up", "k_up", "kv_down")  # the inputs after x, which none may omit
_REQUIRED_INPUTS = 9  # x, the weights, two gammas and two rotary tables
_QUANTISED = ("int8", "fp8")


def from_profile(kernel: ProfiledKernel) -> Graph | None:
    if not re.fullmatch(r"(?i)(aclnn)?MlaProlog(V\d+)?(WeightNz)?", kernel.op_type):
        return None
    slots = [slot for slot in kernel.inputs if slot.elements]
    if len(slots) < _REQUIRED_INPUTS or len(slots[3].shape) != 3:
        raise InputError("the row lacks the weights, gammas or rotary tables of MLA's prologue")
    x, q_gamma, kv_gamma, table = slots[0], *slots[5:8]
    weights = dict(zip(_WEIGHTS, slots[1:5], strict=True))
    hidden, q_rank, rope = x.shape[-1], q_gamma.elements, table.shape[-1]
    tokens, (heads, nope, latent) = x.elements // hidden, weights["k_up"].shape
    shapes = {
        "q_down": (hidden, q_rank),
        "q_up": (q_rank, heads * (nope + rope)),
        "k_up": (heads, nope, latent),
        "kv_down": (hidden, latent + rope),
    }
    if kv_gamma.elements != latent or any(weights[n].elements != prod(shapes[n]) for n in shapes):
        raise InputError("the shapes of the weights and the gammas contradict each other")

    dtype = q_gamma.dtype
    inputs = {name: {"shape": shapes[name], "dtype": weights[name].dtype} for name in shapes}
    inputs |= {
        "x": {"shape": (tokens, hidden), "dtype": x.dtype},
        "q_gamma": {"shape": (q_rank,), "dtype": dtype},
        "kv_gamma": {"shape": (latent,), "dtype": dtype},
        **{name: {"shape": (tokens, 1, rope), "dtype": table.dtype} for name in ("cos", "sin")},
    }

    def product(name: str, rows: str, weight: str) -> dict[str, Any]:
        operands = [rows, weight]
        if weights[weight].dtype in _QUANTISED:
            operands.append(f"{weight}_scale")
            inputs[operands[-1]] = {"shape": shapes[weight][-1:], "dtype": "fp32"}
        return _node(
            name, "MatMul", *operands, weight_format=weights[weight].format, out_dtype=dtype
        )

    q_norm = "RmsNormDynamicQuant" if weights["q_up"].dtype == "int8" else "RmsNorm"
    q_dtype = weights["q_up"].dtype
    nodes = [
        product("q_latent", "x", "q_down"),
        _node("q_norm", q_norm, "q_latent", "q_gamma", out_dtype=q_dtype),
        product("q", "q_norm", "q_up"),
        _node("q_heads", "Reshape", "q", shape=(heads, tokens, nope + rope)),
        _node("q_plain", "Slice", "q_heads", shape=(heads, tokens, nope)),
        product("q_out", "q_plain", "k_up"),
        _node("q_tokens", "Reshape", "q", shape=(tokens, heads, nope + rope)),
        _node("q_part", "Slice", "q_tokens", shape=(tokens, heads, rope), offsets=(0, 0, nope)),
        _node("q_rope", "RotaryPositionEmbedding", "q_part", "cos", "sin"),
        product("kv", "x", "kv_down"),
        _node("kv_tokens", "Reshape", "kv", shape=(tokens, 1, latent + rope)),
        _node("kv_plain", "Slice", "kv_tokens", shape=(tokens, 1, latent)),
        _node("kv_norm", "RmsNorm", "kv_plain", "kv_gamma"),
        _node("k_part", "Slice", "kv_tokens", shape=(tokens, 1, rope), offsets=(0, 0, latent)),
        _node("k_rope", "RotaryPositionEmbedding", "k_part", "cos", "sin"),
    ]
    assumed = [
        "the one stock kernel is timed as its steps, and the last ones write to the pools",
        *left_out(_unused(slots[_REQUIRED_INPUTS:], weights)),
    ]
    return Graph.parse(
        {
            "name": f"MlaProlog {weights['q_up'].dtype} {tokens}x{hidden}, {heads} heads",
            "inputs": inputs,
            "nodes": nodes,
            "outputs": ["q_out", "q_rope", "kv_norm", "k_rope"],
            "operator": "MlaProlog",
            "assumed": assumed,
        }
    )


def _node(name: str, op: str, *inputs: str, **attributes: Any) -> dict[str, Any]:
    return {"name": name, "op": op, "inputs": inputs, **attributes}


def _unused(optional: list[Slot], weights: dict[str, Slot]) -> list[Slot]:
    """All but the pools, their indices and the scales of quantised weights."""
    has_scales = any(weight.dtype in _QUANTISED for weight in weights.values())
    return [
        slot
        for slot in optional
        if len(slot.shape) < 3 and slot.dtype not in ("int32", "int64") and not has_scales
    ]
