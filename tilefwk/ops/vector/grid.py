"""The values that searches try for each parameter."""

from bisect import bisect_right
from collections.abc import Callable

from tilefwk.arithmetic import ceil_div, round_up
from tilefwk.hardware import Chip
from tilefwk.ops.vector.baseline import ub_limit
from tilefwk.ops.vector.buffers import ub_use
from tilefwk.ops.vector.layout import BLOCK_BYTES, Layout
from tilefwk.space import Parameter

NAMES = ("block_dim", "tile_rows", "tile_cols", "buffers", "spread")
_EVEN_SPLITS = (1, 2, 3, 4, 6, 8)


def parameters(layout: Layout, chip: Chip) -> tuple[Parameter, ...]:
    use, cores = ub_use(layout), chip.vector_cores
    rows, cols = max(layout.rows, 1), max(layout.cols, 1)
    line = layout.aligned_cols * chip.gm_align_bytes // BLOCK_BYTES
    per_doubling = 8 if 1 in (rows, cols) else 3
    tile_rows = _ladder(rows, 1, per_doubling) | _splits(rows, 1, cores)
    tile_cols = _ladder(min(cols, line), layout.aligned_cols, 2) | _ladder(cols, line, per_doubling)
    tile_cols |= _splits(cols, layout.aligned_cols, cores) | _splits(cols, line, cores)
    values = (
        tuple(range(1, cores + 1)),
        _fitting(tile_rows, lambda size: use(size, 1, 1), chip),
        _fitting(tile_cols, lambda size: use(1, size, 1), chip),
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


def _fitting(sizes: set[int], ub_bytes: Callable[[int], int], chip: Chip) -> tuple[int, ...]:
    ordered = sorted(sizes)
    return tuple(ordered[: bisect_right(ordered, ub_limit(chip), key=ub_bytes)]) or (1,)
