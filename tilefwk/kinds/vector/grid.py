"""The values that searches try for each parameter."""

from bisect import bisect_right
from collections.abc import Callable, Sequence

from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.base.hardware import Chip
from tilefwk.kinds.vector.baseline import ub_limit
from tilefwk.kinds.vector.buffers import ub_use
from tilefwk.kinds.vector.layout import BLOCK_BYTES, PlaneLayout
from tilefwk.space import Parameter

NAMES = ("block_dim", "tile_rows", "tile_cols", "buffers", "spread")
_EVEN_SPLITS = (1, 2, 3, 4, 6, 8)


def parameters(layout: PlaneLayout, chip: Chip) -> tuple[Parameter, ...]:
    use, cores = ub_use(layout.kernel), chip.vector_cores
    rows, cols = max(layout.rows, 1), max(layout.cols, 1)
    aligned = layout.aligned_cols
    line = aligned * chip.gm_align_bytes // BLOCK_BYTES
    per_doubling = 8 if 1 in (rows, cols) else 3
    tile_rows = _ladder(rows, 1, per_doubling) | _splits(rows, 1, cores)
    tile_cols = _ladder(min(cols, line), aligned, 3) | _ladder(cols, line, per_doubling)
    tile_cols |= _splits(cols, aligned, cores) | _splits(cols, line, cores)
    # The largest tiles that hold the other axis whole.
    tile_rows |= {*_fitting(range(1, rows + 1), lambda size: use(size, cols), chip)[-1:]}
    tile_cols |= {*_fitting(range(aligned, cols, aligned), lambda size: use(rows, size), chip)[-1:]}
    values = (
        tuple(range(1, cores + 1)),
        tuple(_fitting(sorted(tile_rows), lambda size: use(size, 1, 1), chip)),
        tuple(_fitting(sorted(tile_cols), lambda size: use(1, size, 1), chip)) or (1,),
        (1, 2),
        (0, 1) if layout.may_spread else (0,),
    )
    return tuple(map(Parameter, NAMES, values))


def _ladder(length: int, unit: int, per_doubling: int) -> set[int]:
    steps = range(per_doubling * (length // unit).bit_length() + 1)
    return {min(unit * round(2 ** (step / per_doubling)), length) for step in steps}


def _splits(length: int, unit: int, cores: int) -> set[int]:
    """Sizes that leave no short tail, on one core or on all."""
    counts = (*_EVEN_SPLITS, *(cores * tiles for tiles in _EVEN_SPLITS))
    return {min(round_up(ceil_div(length, count), unit), length) for count in counts}


def _fitting(sizes: Sequence[int], ub_bytes: Callable[[int], int], chip: Chip) -> Sequence[int]:
    return sizes[: bisect_right(sizes, ub_limit(chip), key=ub_bytes)]
