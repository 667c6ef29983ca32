"""A vector tiling as PyPTO and Triton take it."""

from typing import Any

from tilefwk.hardware import Chip
from tilefwk.kinds.languages import (
    NO_PYPTO_FIT,
    TileSetting,
    aligned_sizes,
    pypto_call,
    triton_config,
)
from tilefwk.kinds.vector.baseline import ub_limit
from tilefwk.kinds.vector.buffers import ub_use
from tilefwk.kinds.vector.layout import Layout
from tilefwk.kinds.vector.plan import plane
from tilefwk.space import Tiling


def for_pypto(layout: Layout, chip: Chip, tiling: Tiling) -> TileSetting:
    _, rows, cols, buffers, _ = tiling
    for aligned in aligned_sizes(cols, layout.aligned_cols):
        if ub_use(layout)(rows, aligned, buffers) <= ub_limit(chip):
            view = _view(layout, rows)
            shape = ", ".join(map(str, (rows, aligned)[-len(view["view"]) :]))
            return pypto_call(f"set_vec_tile_shapes({shape})", is_rounded=aligned != cols, **view)
    return NO_PYPTO_FIT


def for_triton(layout: Layout, tiling: Tiling) -> TileSetting:
    block_dim, rows, cols, buffers, _ = tiling
    is_line = layout.is_flat and rows == 1
    blocks = {"BLOCK_SIZE": cols} if is_line else {"BLOCK_ROWS": rows, "BLOCK_COLS": cols}
    blocks["multibuffer"] = buffers == 2
    return triton_config(blocks, block_dim=block_dim, **_view(layout, rows))


def _view(layout: Layout, tile_rows: int) -> dict[str, Any]:
    """The line or plane that the tiles cut, and the op's axes that make up the plane's cols."""
    if layout.is_flat and tile_rows == 1:
        return {"view": [layout.cols]}
    last_axis = list(range(len(layout.kernel.space)))[-1:]
    col_axes = last_axis if layout.is_flat else list(layout.col_axes)
    return {"view": list(map(int, plane(layout, tile_rows))), "col_axes": col_axes}
