"""Golden: the cheapest of all integer points, by the vendor's cost.

At one block dim the fewest tiles per core are cheapest, and the cost never falls as either grows.
So a range of block dims has a lower bound for each tile, and most tiles are dropped unpriced.
"""

from functools import lru_cache

import numpy as np

from tilefwk.base.arithmetic import Integers, ceil_div
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_GOLDEN_TILES
from tilefwk.kinds.vector.att.model import CaseModel, Point


@lru_cache(maxsize=512)  # no threshold changes the answer, and a study tries many
def golden(model: CaseModel) -> Point:
    best = model.exact_point(model.smallest, model.core_count)
    pending = [(*_fitting_tiles(model), 1, model.core_count)]
    while pending:
        rows, cols, fewest, most = pending.pop()
        cost = model.cost.of_tile(rows, cols, ceilings=True)
        count = model.tile_count((rows, cols)) + np.zeros_like(rows)
        tiles_per_core = ceil_div(count, most)
        blocks = ceil_div(count, tiles_per_core)
        index = np.argmin(cost.cycles(tiles_per_core, blocks))
        best = min(best, model.exact_point((int(rows[index]), int(cols[index])), most))
        hopeful = (blocks >= fewest) & (cost.cycles(tiles_per_core, fewest) < best.cycles)
        if fewest < most and hopeful.any():
            rows, cols, middle = rows[hopeful], cols[hopeful], (fewest + most) // 2
            pending += [(rows, cols, fewest, middle), (rows, cols, middle + 1, most)]
    return best


def _fitting_tiles(model: CaseModel) -> tuple[Integers, Integers]:
    """Every tile of the case that fits the UB."""
    problem, first = model.problem, model.variables[0]
    longest = model.sweep(model.smallest, first).largest_within(model.ub_limit)
    _check_count(longest)
    sizes = np.arange(1, longest + 1)
    if first.cut == "both":
        return np.minimum(sizes, problem.rows), np.minimum(sizes, problem.cols)
    order = 1 if first.cut == "rows" else -1
    others = np.full_like(sizes, model.smallest[::order][1])
    if len(model.variables) == 2:
        # Bisect the second variable for all sizes of the first at once.
        high = np.full_like(sizes, model.variables[1].length)
        while (others < high).any():
            middle = (others + high + 1) // 2
            fits = problem.ub_use(*(sizes, middle)[::order]) <= model.ub_limit
            others, high = np.where(fits, middle, others), np.where(fits, high, middle - 1)
            _check_count(int(others.sum()))  # the sum only grows
        starts = np.repeat(np.cumsum(others) - others, others)
        sizes, others = np.repeat(sizes, others), np.arange(len(starts)) - starts + 1
    return (sizes, others) if first.cut == "rows" else (others, sizes)


def _check_count(tiles: int) -> None:
    if tiles > MAX_GOLDEN_TILES:
        raise InputError(
            f"Golden would try {tiles:,} tiles or more, and the limit is {MAX_GOLDEN_TILES:,}",
            "use AxesReorder or HighPerf",
            "autofuse_att_algorithm",
        )
