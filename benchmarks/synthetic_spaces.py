"""Seeded families of made-up tuning spaces, on which the sampler is developed.

A family gives each parameter's values, and a function of their columns: the time of each point,
NaN where it is illegal and infinity where it fails.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from statistics import geometric_mean

import numpy as np

from benchmarks.comparing import Row
from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.search.discrete import Point, minimize

Random = np.random.Generator
Family = tuple[dict[str, list[int]], Callable[..., Floats]]
SWITCH = [0, 1]
FRESH_SEEDS = range(100, 106)  # the sampler was developed on seeds 0 to 3


def powers(lowest: int, highest: int) -> list[int]:
    return [2**n for n in range(lowest.bit_length() - 1, highest.bit_length())]


def effects(random: Random, columns: list[Integers], alone: float, paired: float) -> Floats:
    """A factor from a random effect of each value, and of the values of some pairs."""
    codes = [np.searchsorted(np.unique(column), column) for column in columns]
    total = sum(random.normal(0, alone * random.exponential(), 64)[code] for code in codes)
    for first, second in combinations(codes, 2):
        if random.random() < 2 / len(codes):
            total += random.normal(0, paired * random.exponential(), (64, 64))[first, second]
    return np.exp(total + random.normal(0, 0.01, len(codes[0])))


def occupancy(random: Random, threads: Integers, registers: Floats, shared: Floats) -> Floats:
    """A factor for too few resident threads, idle lanes and spilled registers."""
    most = np.minimum(65536 // (threads * np.minimum(registers, 255)), 100_000 // (shared + 1))
    resident = np.clip(most, 1, 16) * threads
    lanes = np.ceil(threads / 32) * 32 / threads
    spills = 1 + np.maximum(registers - 255, 0) / 60
    return (1 + random.uniform(60, 250) / np.minimum(resident, 1536)) * lanes * spills


def gemm(random: Random) -> Family:
    values = {"m": powers(16, 128), "n": powers(16, 128), "k": [16, 32]}
    values |= dict.fromkeys(("threads_m", "threads_n", "loaders_a", "loaders_b"), powers(8, 32))
    values |= dict.fromkeys(("vector_m", "vector_n"), powers(1, 8))
    values |= dict.fromkeys(("stride_m", "stride_n", "share_a", "share_b"), SWITCH)

    def times(*columns: Integers) -> Floats:
        m, n, k, tm, tn, la, lb, vm, vn, _, _, sa, sb = columns
        threads, own_m, own_n = tm * tn, m / tm, n / tn
        broken = m % (tm * vm) + n % (tn * vn) + m % (la * vm) + n % (lb * vn)
        broken += k % (threads // la) + k % (threads // lb)
        far, best_vector = random.uniform(1.5, 4), random.choice([2, 4, 4])
        loads = sum(
            np.where(shared, 1 / own + 12 / tile, far / own)
            * (1 + 0.3 * np.abs(np.log2(vector / best_vector)))
            for shared, own, tile, vector in ((sa, own_n, n, vm), (sb, own_m, m, vn))
        )
        registers = 24 + own_m * own_n * random.uniform(1, 2) + 2 * (own_m + own_n)
        busy = occupancy(random, threads, registers, 4.0 * k * (sa * m + sb * n))
        total = (1 + loads) * busy * effects(random, list(columns), 0.02, 0.03)
        return np.where(broken, np.nan, total)

    return values, times


def stencil(random: Random) -> Family:
    values = {"block_x": [1, 2, 4, 8, 16, *range(32, 513, 32)], "block_y": powers(1, 32)}
    values |= {name: list(range(1, 9)) for name in ("tile_x", "tile_y", "steps", "unroll")}
    values["share"] = SWITCH

    def times(*columns: Integers) -> Floats:
        bx, by, tx, ty, steps, unroll, share = columns
        width, height = bx * tx, by * ty
        area = (width + 2 * steps) * (height + 2 * steps)
        shared = 4.0 * area * (2 + share)
        work = area / (width * height) * (1 + random.uniform(2, 6) / steps) * (1 + 8 / bx)
        edges = np.ceil(4096 / width) * width * np.ceil(4096 / height) * height / 4096**2
        busy = occupancy(random, bx * by, 24.0 + 2 * tx * ty + 4 * unroll, shared)
        total = work * edges * busy * (1 + 0.4 / (tx * ty) + 0.1 / unroll)
        total *= effects(random, list(columns), 0.03, 0.04)
        is_legal = (bx * by >= 32) & (bx * by <= 1024) & (steps % unroll == 0) & (shared < 49152)
        return np.where(is_legal, total, np.nan)

    return values, times


def reduction(random: Random) -> Family:
    values = {"block": list(range(32, 1025, 32)), "tile": list(range(1, 13))}
    values |= {"unroll": [0, 1, 2, 4, 8], "method": [0, 1, 2, 3], "share": SWITCH}

    def times(*columns: Integers) -> Floats:
        block, tile, unroll, method, share = columns
        registers = 20 + tile * random.uniform(3, 9, 4)[method] + 3 * unroll
        waves = random.uniform(2e6, 8e6) / (block * tile * 80)
        busy = occupancy(random, block, registers, 8.0 * share * block * tile)
        total = busy * np.ceil(waves) / waves * (1 + (2 - share) / tile)
        total *= effects(random, list(columns), 0.04, 0.04)
        return np.where(block * registers > 65536, np.inf, total)

    return values, times


def bowl(random: Random, columns: list[Integers], depth: float) -> Floats:
    """A smooth valley that runs across the axes."""
    places = np.array([np.log(column + 1.0) / np.log(column.max() + 1.0) for column in columns]).T
    mixing = np.eye(len(columns)) + random.normal(0, 0.35, (len(columns),) * 2)
    offsets = (places - random.uniform(0.3, 1, len(columns))) @ mixing
    return 1 + depth * offsets**2 @ random.exponential(size=len(columns))


def rugged(random: Random) -> Family:
    def times(*columns: Integers) -> Floats:
        return bowl(random, list(columns), 1) * effects(random, list(columns), 0.08, 0.08)

    return {f"p{n}": list(range(1, length)) for n, length in enumerate((13, 9, 7, 5, 5, 3))}, times


def failing(random: Random) -> Family:
    def times(*columns: Integers) -> Floats:
        a, b, c, d, e = columns
        total = (1 + 6 / a + 6 / b + 1 / c) * effects(random, list(columns), 0.04, 0.03)
        fails = (a * b * c > random.uniform(800, 4000)) | (random.random(len(a)) < 0.2)
        return np.where(fails | ((d == 3) & (e == 1)), np.inf, total)

    sizes = [4, 8, 12, 16, 24, 32, 48, 64, 96, 128]
    return {"a": sizes, "b": sizes, "c": powers(1, 16), "d": [1, 2, 3, 4], "e": [0, 1, 2]}, times


def tied(random: Random) -> Family:
    def times(*columns: Integers) -> Floats:
        a, b, c, d, e, f, _ = columns
        total = bowl(random, list(columns), 2) * effects(random, list(columns), 0.04, 0.03)
        return np.where((a == b) & (c % d == 0) & (e * f == 64), total, np.nan)

    values = {name: list(range(1, 9)) for name in "abcd"} | dict.fromkeys("ef", powers(1, 64))
    return values | {"g": [1, 2, 3, 4, 5]}, times


def many(random: Random) -> Family:
    def times(*columns: Integers) -> Floats:
        return bowl(random, list(columns[:5]), 2) * effects(random, list(columns), 0.04, 0.04)

    lengths = (5, 5, 4, 4, 3, 3, 2, 2, 2, 2, 2, 2)
    return {f"p{n}": powers(1, 2 ** (length - 1)) for n, length in enumerate(lengths)}, times


FAMILIES = (gemm, stencil, reduction, rugged, failing, tied, many)


def tabulate(family: Callable[[Random], Family], seed: int) -> tuple[dict[str, list[int]], Floats]:
    """The values, and the times in an array with an axis for each parameter."""
    values, times = family(np.random.default_rng([seed, FAMILIES.index(family)]))
    columns = np.meshgrid(*values.values(), indexing="ij")
    return values, times(*(column.ravel() for column in columns)).reshape(columns[0].shape)


def best_found(family: Callable[[Random], Family], seed: int) -> float:
    """Over the optimum, by `minimize` with its defaults."""
    values, times = tabulate(family, seed)

    def time_at(point: Point) -> float:
        return float(times[tuple(axis.index(point[name]) for name, axis in values.items())])

    found = minimize(values, time_at, constraints=[lambda point: not math.isnan(time_at(point))])
    return found.cost / float(np.nanmin(times))


def run() -> Iterator[Row]:
    means = {
        family.__name__: geometric_mean(best_found(family, seed) for seed in FRESH_SEEDS)
        for family in FAMILIES
    }
    measured = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
    what = "Budgeted search: best found / optimum on synthetic spaces"
    yield Row(what, measured, geometric_mean(means.values()))
