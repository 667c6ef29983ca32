"""Made-up custom kernels of 176 tilings, whose true times are known at every size.

Each gives a tiling's time over the best's, for the size's number (0 to 5) and a seed.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Point = dict[str, Any]

SIZES = [round(4096 * 1.5**step) for step in range(6)]
TILES = {
    "tile": [16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768],
    "unroll": [1, 2, 4, 8],
    "stages": [1, 2, 3, 4],
}
BLOCKS = {
    "rows": [16 * count for count in range(1, 12)],
    "columns": [8 * 2**power for power in range(8)],
    "order": ["row", "column"],
}


@dataclass(frozen=True)
class KernelFamily:
    parameters: dict[str, list[Any]]
    slowdown: Callable[[Point, int, int], float | None]  # None: that tiling crashes


def _octaves(value: float, best: float) -> float:
    return abs(math.log2(value / best))


def _bowl(point: Point, tile: float, unroll: float, stages: float) -> float:
    return (
        1
        + 0.12 * _octaves(point["tile"], tile) ** 2
        + 0.05 * _octaves(point["unroll"], unroll)
        + 0.04 * abs(point["stages"] - stages)
    )


def _first_tile(seed: int) -> float:
    return random.Random(seed).uniform(32, 80)


def _drifting(point: Point, step: int, seed: int) -> float:
    return _bowl(point, _first_tile(seed) * 1.5**step, 4, 2)


def _all_drifting(point: Point, step: int, seed: int) -> float:
    return _bowl(point, _first_tile(seed) * 1.3**step, 2 ** (step / 2), 1 + step // 2)


def _at_a_limit(point: Point, step: int, seed: int) -> float | None:
    """The best tile grows until two stages of it overflow a buffer, which only a run shows."""
    is_too_large = point["tile"] * point["stages"] > 512
    return None if is_too_large else _bowl(point, _first_tile(seed) * 1.7**step, 2, 2)


def _ridge(point: Point, step: int, seed: int) -> float:
    area = _octaves(point["rows"] * point["columns"], 40 * _first_tile(seed) * 1.5**step)
    shape = _octaves(point["rows"], point["columns"])
    return 1 + 0.15 * area**2 + 0.02 * shape**2 + 0.06 * (point["order"] == "row")


def _bumpy(point: Point, step: int, seed: int) -> float:
    """Each tiling has a cost of its own of up to 8%, the same at every size."""
    return _drifting(point, step, seed) * random.Random(f"{seed} {point}").uniform(1, 1.08)


def _jumping(point: Point, step: int, seed: int) -> float:
    chance = random.Random(f"{seed} {step}")
    return _bowl(point, *(chance.choice(values) for values in TILES.values()))


def _decoy(point: Point, step: int, seed: int) -> float:
    """Two valleys swap depths at each size, so the last winner is still a local best."""
    valleys = _bowl(point, _first_tile(seed) / 1.5, 1, 3), _bowl(point, 384, 4, 2)
    return min(valleys[step % 2], 1.2 * valleys[1 - step % 2])


def _unrelated(point: Point, step: int, seed: int) -> float:
    """A bowl that jumps, with bumps of up to 30% that are new at every size."""
    return _jumping(point, step, seed) * random.Random(f"{seed} {step} {point}").uniform(1, 1.3)


HELPFUL = {
    "the best tile drifts": KernelFamily(TILES, _drifting),
    "every parameter drifts": KernelFamily(TILES, _all_drifting),
    "large tiles crash": KernelFamily(TILES, _at_a_limit),
    "two tiles trade off": KernelFamily(BLOCKS, _ridge),
    "a bumpy bowl drifts": KernelFamily(TILES, _bumpy),
}
MISLEADING = {
    "the best tiling jumps": KernelFamily(TILES, _jumping),
    "two valleys swap": KernelFamily(TILES, _decoy),
    "sizes are unrelated": KernelFamily(TILES, _unrelated),
}
