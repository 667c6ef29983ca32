"""The default search beside exhaustive search of the same grid, and what a candidate costs.

Usage: python benchmarks/search_quality.py [SEED]
"""

import math
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from recorded_spaces import kernel_tuner_adapter

from tilefwk.hardware import find_chip
from tilefwk.ops.registry import parse_op, template_for
from tilefwk.ops.target import Target
from tilefwk.ops.template import Template
from tilefwk.search.grid import Grid
from tilefwk.search.kernel import SearchResult, search_tilings
from tilefwk.search.ledger import BATCH_ROWS, BatchCost, Ledger
from tilefwk.search.settings import SearchSettings

Fields = dict[str, Any]
CHIPS = ("910B2", "910B4", "950PR")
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


KERNELS: dict[Callable[[random.Random], Fields], int] = {
    vector: 90,
    matmul: 60,
    attention: 40,
    indexer: 10,
}


def varied_templates(seed: int) -> Iterator[tuple[str, Template[Any]]]:
    for kind, count in KERNELS.items():
        draw = random.Random(f"{kind.__name__} {seed}")
        chips = CHIPS[:2] if kind is indexer else CHIPS  # it has no kernel on the 950
        for _ in range(count):
            target = Target(find_chip(draw.choice(chips)))
            yield kind.__name__, template_for(parse_op(kind(draw)), target)


def cost_of(template: Template[Any]) -> BatchCost:
    return lambda rows: template.batch_time_us(rows, template.constants)


def search(template: Template[Any], settings: SearchSettings) -> SearchResult:
    return search_tilings(template, cost_of(template), settings, [template.default_tiling()])


def exhaustive(template: Template[Any]) -> tuple[float, int]:
    """The best time on the grid, and how many legal candidates it has."""
    points = Grid(template).every_point()
    best_us, timed = np.inf, 0
    for start in range(0, len(points), BATCH_ROWS):
        rows = points[start : start + BATCH_ROWS]
        if len(legal := rows[template.legal(rows)]):
            best_us = min(best_us, template.batch_time_us(legal, template.constants).min())
            timed += len(legal)
    return best_us, timed


def quality(seed: int) -> list[tuple[str, float, str]]:
    close: dict[str, list[bool]] = defaultdict(list)
    searched = legal = 0
    for kind, template in varied_templates(seed):
        found = search(template, SearchSettings())
        best_us, timed = exhaustive(template)
        close[kind].append(found.times_us.min() <= 1.01 * best_us)
        searched, legal = searched + found.evaluations, legal + timed
    every = [each for flags in close.values() for each in flags]
    what = "share within 1% of exhaustive search"
    return [
        *((f"{what}, {len(flags)} {kind}", np.mean(flags), "") for kind, flags in close.items()),
        (f"{what}, all {len(every)} kernels", np.mean(every), "at least 0.95"),
        ("candidates timed, default / exhaustive", searched / legal, ""),
    ]


def whole_grid(template: Template[Any]) -> int:
    grid = Grid(template)
    ledger = Ledger(template, cost_of(template), grid.size, math.inf)
    ledger.evaluate(grid.every_point(), "refine")
    return ledger.evaluations


def pruning_search(template: Template[Any]) -> int:
    return search(template, SearchSettings("pruning", step_max=2, trials=0)).evaluations


def speed(seed: int) -> list[tuple[str, float, str]]:
    """Listing, checking, memoising and timing; only the legal candidates count as work done."""
    peer_seconds, rows = peer_seconds_per_evaluation(), []
    ways = {whole_grid: "at least 10", pruning_search: ""}
    templates = list(varied_templates(seed))
    for kind, (way, target) in product(("vector", "matmul"), ways.items()):
        chosen = [template for name, template in templates if name == kind][::3]
        for template in chosen:
            template.default_tiling()
        started = time.process_time()
        timed = sum(map(way, chosen))
        ratio = peer_seconds * timed / (time.process_time() - started)
        label = way.__name__.replace("_", " ")
        rows.append((f"Kernel Tuner's overhead / a {kind} candidate, {label}", ratio, target))
    return rows


def peer_seconds_per_evaluation() -> float:
    """Its cheapest strategy, on a free cost function."""
    adapter = kernel_tuner_adapter()
    space = adapter["make_space"]({name: list(range(10)) for name in "abcde"})
    started = time.process_time()
    runs = [adapter["search"](space, lambda _: 1.0, "random_sample", 200, n) for n in range(50)]
    return (time.process_time() - started) / sum(map(len, runs))


def run(seed: int = 0) -> list[tuple[str, float, str]]:
    return [(what, float(ratio), target) for what, ratio, target in quality(seed) + speed(seed)]


if __name__ == "__main__":
    for what, ratio, target in run(*map(int, sys.argv[1:])):
        print(f"{what:<62} {ratio:7.3f}  {target}")
