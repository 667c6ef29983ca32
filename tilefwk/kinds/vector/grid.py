"""The values that searches try for each parameter."""

from collections.abc import Iterable
from functools import cache

from tilefwk.base.arithmetic import ceil_div, round_down, round_up
from tilefwk.base.hardware import Chip
from tilefwk.kinds.vector.baseline import ub_limit
from tilefwk.kinds.vector.buffers import most_fitting, ub_use
from tilefwk.kinds.vector.layout import BLOCK_BYTES, PlaneLayout
from tilefwk.space import Parameter

NAMES = ("block_dim", "tile_rows", "tile_cols", "buffers", "spread")
_EVEN_SPLITS = (1, 2, 3, 4, 6, 8)


def parameters(layout: PlaneLayout, chip: Chip) -> tuple[Parameter, ...]:
    use, limit, cores = ub_use(layout.kernel), ub_limit(chip), chip.vector_cores
    rows, cols = max(layout.rows, 1), max(layout.cols, 1)
    aligned = layout.aligned_cols
    line = aligned * chip.gm_align_bytes // BLOCK_BYTES
    per_doubling = 8 if 1 in (rows, cols) else 3
    tile_rows = {*_ladder(rows, 1, per_doubling), *_splits(rows, 1, cores)}
    tile_cols = {*_ladder(min(cols, line), aligned, 3), *_ladder(cols, line, per_doubling)}
    tile_cols |= _splits(cols, aligned, cores) | _splits(cols, line, cores)
    # The largest tiles that hold the other axis whole.
    tile_rows.add(min(most_fitting(use, True, cols, limit), rows))
    tile_cols.add(round_down(min(most_fitting(use, False, rows, limit), cols - 1), aligned))
    values = (
        tuple(range(1, cores + 1)),
        _up_to(tile_rows, most_fitting(use, True, 1, limit, buffering=1)),
        _up_to(tile_cols, most_fitting(use, False, 1, limit, buffering=1)) or (1,),
        (1, 2),
        (0, 1) if layout.may_spread else (0,),
    )
    return tuple(map(Parameter, NAMES, values))


def _ladder(length: int, unit: int, per_doubling: int) -> list[int]:
    rungs = _rungs((length // unit).bit_length(), per_doubling)
    return [unit * rung if unit * rung < length else length for rung in rungs]


@cache
def _rungs(doublings: int, per_doubling: int) -> frozenset[int]:
    steps = range(per_doubling * doublings + 1)
    return frozenset(round(2 ** (step / per_doubling)) for step in steps)


def _splits(length: int, unit: int, cores: int) -> set[int]:
    """Sizes that leave no short tail, on one core or on all."""
    counts = (*_EVEN_SPLITS, *(cores * tiles for tiles in _EVEN_SPLITS))
    return {min(round_up(ceil_div(length, count), unit), length) for count in counts}


def _up_to(sizes: Iterable[int], most: int) -> tuple[int, ...]:
    return tuple(sorted([size for size in sizes if 0 < size <= most]))
