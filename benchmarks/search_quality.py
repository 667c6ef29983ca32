"""The default search beside exhaustive search of the same grid, and what a candidate costs."""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product
from statistics import median
from typing import Any

import numpy as np

from benchmarks.comparing import Row, kernel_tuner_adapter, ratio
from benchmarks.kernels import KERNELS, indexer
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.registry import parse_op, template_for
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Template
from tilefwk.search.evaluator import BatchCost, Evaluator
from tilefwk.search.grid import Grid
from tilefwk.search.kernel import SearchResult, search_tilings
from tilefwk.search.legality import BATCH_ROWS
from tilefwk.search.settings import SearchSettings
from tilefwk.split import compile_splitter

CHIPS = ("910B2", "910B4", "950PR")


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


def quality(seed: int = 0) -> Iterator[Row]:
    close: dict[str, list[bool]] = defaultdict(list)
    searched = legal = 0
    for kind, template in varied_templates(seed):
        found = search(template, SearchSettings())
        best_us, timed = exhaustive(template)
        close[kind].append(found.times_us.min() <= 1.01 * best_us)
        searched, legal = searched + found.evaluations, legal + timed
    every = [each for flags in close.values() for each in flags]
    kinds = ", ".join(f"{sum(flags)} of {len(flags)} {kind}" for kind, flags in close.items())
    yield Row(
        f"Default search: share of {len(every)} kernels within 1% of exhaustive search",
        f"{kinds}; it times {searched / legal:.1%} as many candidates",
        float(np.mean(every)),
        at_least=0.99,
    )


def whole_grid(template: Template[Any]) -> int:
    grid = Grid(template)
    evaluator = Evaluator(template, cost_of(template), grid.size, math.inf)
    evaluator.evaluate(evaluator.untimed(grid.every_point()), "refine")
    return evaluator.evaluations


def pruning_search(template: Template[Any]) -> int:
    return search(template, SearchSettings("pruning", step_max=2, trials=0)).evaluations


def speed(seed: int = 0) -> Iterator[Row]:
    """Listing, checking, memoising and timing; only the legal candidates count as work done."""
    templates = list(varied_templates(seed))
    ways = {whole_grid: 10, pruning_search: 10}
    for kind, (way, target) in product(("vector", "matmul"), ways.items()):
        chosen = [template for name, template in templates if name == kind][::3]
        for template in chosen:
            template.default_tiling()
        peer_seconds = peer_seconds_per_evaluation()
        started = time.process_time()
        timed = sum(map(way, chosen))
        seconds = (time.process_time() - started) / timed
        label = way.__name__.replace("_", " ")
        what = f"Kernel Tuner's overhead an evaluation / a {kind} candidate, {label}"
        yield ratio(what, peer_seconds, seconds, at_least=target)


def default_speed(seed: int = 0) -> Iterator[Row]:
    """All stages of the default search. The peer is timed in turn with it."""
    seconds: Counter[str] = Counter()
    timed: Counter[str] = Counter()
    for _, template in list(varied_templates(seed + 1))[::10]:
        search(template, SearchSettings())  # imports Optuna
    compile_splitter()  # else that would happen once, in the middle of a timed search
    peer = []
    for number, (kind, template) in enumerate(varied_templates(seed)):
        if number % 40 == 0:
            peer.append(peer_seconds_per_evaluation())
        template.default_tiling()
        started = time.process_time()
        evaluations = search(template, SearchSettings()).evaluations
        seconds.update(dict.fromkeys((kind, "all"), time.process_time() - started))
        timed.update(dict.fromkeys((kind, "all"), evaluations))
    for kind in ("all", "vector", "matmul"):
        what = (
            f"Kernel Tuner's overhead an evaluation / a candidate, default search: {kind} kernels"
        )
        yield ratio(what, median(peer), seconds[kind] / timed[kind], at_least=5)


def peer_seconds_per_evaluation() -> float:
    """Its cheapest strategy, on a free cost function."""
    adapter = kernel_tuner_adapter()
    space = adapter["make_space"]({name: list(range(10)) for name in "abcde"})
    started = time.process_time()
    runs = [adapter["search"](space, lambda _: 1.0, "random_sample", 200, n) for n in range(50)]
    return (time.process_time() - started) / sum(map(len, runs))
