"""Seeded kernels of all kinds, as the fields of a workload file."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

Fields = dict[str, Any]
WIDTHS = (128, 768, 1024, 1536, 2560, 4096, 5120, 7168, 11008, 18432)


def size(draw: random.Random, highest: int) -> int:
    """Log-uniform; a power of two half of the time."""
    exponent = draw.uniform(0, np.log2(highest))
    return 2 ** round(exponent) if draw.random() < 0.5 else round(2**exponent)


def vector(draw: random.Random) -> Fields:
    shape = [size(draw, 32768), draw.choice([*WIDTHS, size(draw, 65536)])]
    forms: dict[str, Fields] = {
        "Add": {"inputs": [shape, shape]},
        "Mul": {"inputs": [shape, shape[1:]]},
        "Gelu": {"inputs": [shape]},
        "ReduceSum": {"inputs": [shape], "axis": draw.choice([0, 1])},
        "ReduceMax": {"inputs": [shape], "axis": draw.choice([0, 1])},
        "Softmax": {"inputs": [shape], "axis": -1},
        "RmsNorm": {"inputs": [shape, shape[1:]]},
        "SwiGlu": {"inputs": [[shape[0], 2 * shape[1]]], "axis": -1},
    }
    name = draw.choice(list(forms))
    return {"kind": "vector", "op": name, "dtype": draw.choice(["fp16", "fp32"]), **forms[name]}


def matmul(draw: random.Random) -> Fields:
    sides = {"m": size(draw, 16384), "n": draw.choice(WIDTHS), "k": draw.choice(WIDTHS)}
    dtype = draw.choice(["bf16", "fp16", "int8"])
    return {"kind": "matmul", "dtype": dtype, **sides, "trans_b": draw.random() < 0.5}


def attention(draw: random.Random) -> Fields:
    keys = [127 + size(draw, 8192) for _ in range(size(draw, 16))]
    prefill_share = draw.choice([0, 0.3, 1])
    queries = [min(each, 1024) if draw.random() < prefill_share else 1 for each in keys]
    q_heads, kv_heads = draw.choice([(32, 8), (8, 1), (16, 16), (28, 4), (16, 2)])
    heads = {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": draw.choice([64, 128])}
    if draw.random() < 0.15:
        heads = {"q_heads": 16, "kv_heads": 1, "head_dim": 576, "head_dim_v": 512}
    return {
        "kind": "attention",
        "dtype": "bf16",
        "q_lens": queries,
        "kv_lens": keys,
        "sparse_mode": 3 if prefill_share else 0,
        "page_size": draw.choice([0, 128]),
        **heads,
    }


def indexer(draw: random.Random) -> Fields:
    lengths = [63 + size(draw, 8192) for _ in range(size(draw, 4))]
    sizes = {"q_lens": lengths, "kv_lens": lengths, "topk": draw.choice([1024, 2048])}
    return {"kind": "sparse_indexer_grad", "layout": "TND", "q_heads": 64, **sizes}


# Of 200 kernels
KERNELS: dict[Callable[[random.Random], Fields], int] = {
    vector: 90,
    matmul: 60,
    attention: 40,
    indexer: 10,
}


def distinct_kernels(count: int, seed: int = 0) -> list[Fields]:
    """The kinds are mixed evenly, so that a longer list is more of the same."""
    draw, found = random.Random(seed), {}
    kinds = [kind for kind, share in KERNELS.items() for _ in range(share // 10)]
    draw.shuffle(kinds)
    while len(found) < count:
        fields = kinds[len(found) % len(kinds)](draw)
        found[str(fields)] = fields
    return list(found.values())
