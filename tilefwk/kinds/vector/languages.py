"""A vector tiling as PyPTO and Triton take it."""

from collections.abc import Iterator
from math import prod
from typing import Any

from tilefwk.base.arithmetic import ceil_div, round_up
from tilefwk.base.hardware import Chip
from tilefwk.kinds.languages import (
    NO_PYPTO_FIT,
    PYPTO_ADJUSTED,
    TRITON_ADJUSTED,
    TileSetting,
    aligned_sizes,
    pypto_call,
    triton_block,
    triton_config,
)
from tilefwk.kinds.vector.baseline import ub_limit
from tilefwk.kinds.vector.buffers import ub_use
from tilefwk.kinds.vector.layout import FULL, PlaneLayout
from tilefwk.kinds.vector.plan import plane
from tilefwk.space import Tiling

_MOST_PYPTO_AXES = 4
# Both compilers keep two fp32 copies of a tile that is reduced, beside its queues: PyPTO needs 12
# bytes an element for an fp32 sum, and Triton on the 950 up to 8 beyond a softmax's queues.
_REDUCTION_BYTES = 8
_WHOLE_ROWS = "its kernel needs the whole reduced axis in one block, which does not fit the UB"
_STEPS = "a block does not cover the {}, so the kernel must step along them"
_SPREAD = "the tuned kernel shares each reduction among cores, which this config does not do"


def for_pypto(layout: PlaneLayout, chip: Chip, tiling: Tiling) -> TileSetting:
    """PyPTO wants a size for each axis of the tensor."""
    _, rows, cols, buffers, _ = tiling
    space = list(layout.space) or [1]
    if len(space) > _MOST_PYPTO_AXES:
        return TileSetting(None, f"PyPTO tiles at most {_MOST_PYPTO_AXES} axes; merge some first")
    tile, details = [1] * len(space), _view(layout, rows)
    col_axes = details.get("col_axes", range(len(space)))
    row_axes = [axis for axis in range(len(space)) if axis not in col_axes]
    for axes, elements in ((row_axes, rows), (col_axes, cols)):
        for axis in reversed(axes):
            tile[axis] = max(min(space[axis], elements), 1)
            elements //= tile[axis]
    for *outer, last in _smaller_tiles(tile, layout.aligned_cols):
        if _fits(layout, chip, prod(outer), last, buffers):
            call = f"set_vec_tile_shapes({', '.join(map(str, [*outer, last]))})"
            notes = {PYPTO_ADJUSTED: prod(outer) * last != rows * cols}
            return pypto_call(call, notes, view=space, col_axes=list(col_axes))
    return NO_PYPTO_FIT


def for_triton(layout: PlaneLayout, chip: Chip, tiling: Tiling) -> TileSetting:
    """The usual kernel holds a whole reduced axis in one block, and is wrong with a shorter one."""
    block_dim, *tuned, buffers, spread = tiling
    lengths = [int(each) for each in plane(layout, tuned[0])]
    blocks = _triton_blocks(layout, tuned, lengths, buffers)
    if found := next((each for each in blocks if _fits(layout, chip, *each)), None):
        rows, cols, fitted_buffers = found
    else:
        return TileSetting(None, _WHOLE_ROWS if layout.is_row_wise else "no block fits the UB")
    is_line = layout.is_flat and tuned[0] == 1
    config = {"BLOCK_SIZE": cols} if is_line else {"BLOCK_ROWS": rows, "BLOCK_COLS": cols}
    down, across = ceil_div(lengths[0], rows), ceil_div(lengths[1], cols)
    tiles = {"cols": down, "rows": across, None: down * across}[layout.reduced]
    notes = {
        TRITON_ADJUSTED: [*found] != [*tuned, buffers],
        _STEPS.format("cols"): across > 1 and not is_line,
        _STEPS.format("rows"): down > 1 and layout.reduced == "rows",
        _SPREAD: bool(spread),
    }
    details = {"block_dim": min(block_dim, tiles), "spread": spread} | _view(layout, tuned[0])
    return triton_config(config | {"multibuffer": fitted_buffers == 2}, notes, **details)


def _triton_blocks(
    layout: PlaneLayout, tuned: list[int], lengths: list[int], buffers: int
) -> Iterator[tuple[int, int, int]]:
    """Rows, cols and buffers, the most wanted first."""
    rows, cols = map(triton_block, tuned, lengths)
    if layout.reduced == "cols" or layout.is_row_wise:
        is_down = layout.reduced == "rows"
        whole = triton_block(*[lengths[not is_down]] * 2)
        kept = max(min(cols if is_down else rows, rows * cols // whole), 1)
        for count in range(buffers, 0, -1):
            for size in _halves(kept):
                yield (whole, size, count) if is_down else (size, whole, count)
    if not layout.is_row_wise:
        yield from ((size, cols, buffers) for size in _halves(rows))
        yield from ((1, size, buffers) for size in _halves(cols))


def _smaller_tiles(tile: list[int], unit: int) -> Iterator[list[int]]:
    """Yield ever smaller tiles.

    The first has the last axis aligned; then come those with one axis after another halved, the
    outermost first.
    """
    tile = list(tile)
    for axis, whole in enumerate(tuple(tile)):
        for size in _halves(whole):
            tile[axis] = size
            yield from ([*tile[:-1], last] for last in aligned_sizes(tile[-1], unit))


def _halves(size: int) -> Iterator[int]:
    return (size >> shift for shift in range(size.bit_length()))


def _fits(layout: PlaneLayout, chip: Chip, rows: int, cols: int, buffers: int) -> bool:
    """Tell whether a tile fits by our count and by the compilers': either may be the larger."""
    streams = (each for each in (*layout.loads, *layout.stores) if each.extent == FULL)
    element_bytes = buffers * sum(each.element_bytes for each in streams)
    element_bytes += _REDUCTION_BYTES * bool(layout.reduced)
    theirs = rows * round_up(cols, layout.aligned_cols) * element_bytes
    return bool(max(theirs, ub_use(layout.kernel)(rows, cols, buffers)) <= ub_limit(chip))


def _view(layout: PlaneLayout, tile_rows: int) -> dict[str, Any]:
    """The line or plane that the tiles cut, and the op's axes that make up the plane's cols."""
    if layout.is_flat and tile_rows == 1:
        return {"view": [layout.cols]}
    last_axis = list(range(len(layout.space)))[-1:]
    col_axes = last_axis if layout.is_flat else list(layout.col_axes)
    return {"view": list(map(int, plane(layout, tile_rows))), "col_axes": col_axes}
