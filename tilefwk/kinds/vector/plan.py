"""How a tiling deals tiles to blocks, and the tiling struct that records it.

Tiles are numbered strip by strip. A strip runs along the reduced axis, or else along the cols.
Block b takes the `tiles_per_block` tiles from b times that number on.
"""

import struct
from math import prod
from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, any_of, ceil_div, where
from tilefwk.kinds.vector.layout import PlaneLayout

STRUCT = struct.Struct("<3Q4I")


class Plan(NamedTuple):
    """The fields of the struct, in order. Each may be an array with one value per candidate."""

    rows: Numbers
    cols: Numbers
    tiles_per_block: Numbers
    tile_rows: Numbers
    tile_cols: Numbers
    buffers: Numbers
    spread: Numbers  # 1: blocks may share a strip, and their partial results are merged


def plane(layout: PlaneLayout, tile_rows: Numbers) -> tuple[Numbers, Numbers]:
    """Rows and cols, at least 1. A flat kernel has rows only where its tiles have several."""
    rows, cols = layout.rows or 1, layout.cols or 1
    if not layout.is_flat or (last := prod(layout.space[-1:]) or 1) >= cols:
        return rows, cols
    has_rows = tile_rows > 1
    return 1 + has_rows * (cols // last - 1), cols + has_rows * (last - cols)


def strips(layout: PlaneLayout, plan: Plan) -> tuple[Numbers, Numbers]:
    """How many strips there are, and the tiles in each."""
    down, across = ceil_div(plan.rows, plan.tile_rows), ceil_div(plan.cols, plan.tile_cols)
    return (across, down) if layout.reduced == "rows" else (down, across)


def deal(
    layout: PlaneLayout,
    block_dim: Numbers,
    tile_rows: Numbers,
    tile_cols: Numbers,
    buffers: Numbers,
    spread: Numbers,
) -> Plan:
    """Deal as few tiles to a block as will do; whole strips, unless they may be shared."""
    plan = Plan(*plane(layout, tile_rows), 0, tile_rows, tile_cols, buffers, spread)
    count, length = strips(layout, plan)
    per_block = ceil_div(count * length, block_dim)
    if layout.reduced:
        per_block = where(spread, per_block, ceil_div(count, block_dim) * length)
    return Plan(plan.rows, plan.cols, per_block, tile_rows, tile_cols, buffers, spread)


def partial_bytes(layout: PlaneLayout, plan: Plan, blocks: Numbers) -> Numbers:
    """The partial results, in fp32, that `blocks` busy blocks leave in the workspace."""
    reductions = layout.kernel.reductions
    across = reductions.count("sum_across")
    if layout.reduced is None or not (across or any_of(plan.spread)):
        return 0
    kept, reduced = plan.tile_rows, plan.cols
    if layout.reduced == "rows":
        kept, reduced = plan.tile_cols, plan.rows
    shared = plan.spread * (strips(layout, plan)[0] + blocks - 1) * kept
    return 4 * (blocks > 1) * (shared * (len(reductions) - across) + blocks * reduced * across)
