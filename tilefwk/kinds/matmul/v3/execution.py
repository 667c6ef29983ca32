"""MatMulV3's kernels in NumPy, from the record alone and as trusting as the real ones."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import lcm

import numpy as np

from tilefwk.base.arithmetic import ceil_div
from tilefwk.kinds.matmul.v3.knowledge import BASE, Knowledge, Shape, splits_k_over_cores
from tilefwk.kinds.protocols import Array


def tiled_product(shape: Shape, record: Knowledge, inputs: Sequence[Array]) -> Array:
    """Output that is never written stays NaN, and a write past its end spoils all of it."""
    a, b = inputs[0].T if shape.trans_a else inputs[0], inputs[1].T if shape.trans_b else inputs[1]
    output = np.full((shape.m, shape.n), np.nan)
    is_base = record.tilingEnable == BASE
    down, across = ceil_div(shape.m, record.singleCoreM), ceil_div(shape.n, record.singleCoreN)
    tasks = _walk_tiles(record, down, across) if is_base else product(range(down), range(across))
    height, width = (record.baseM, record.baseN) if is_base else record[1:3]
    for row, column in tasks:
        if row >= down or column >= across:
            return np.full_like(output, np.nan)
        top, left = row * record.singleCoreM, column * record.singleCoreN
        rows, columns = slice(top, top + height), slice(left, left + width)
        sums = sum(
            sum(a[rows, depth] @ b[depth, columns] for depth in run) for run in _runs(shape, record)
        )
        output[rows, columns] = sums + (inputs[2][columns] if shape.bias else 0.0)
    return output


def _runs(shape: Shape, record: Knowledge) -> list[list[slice]]:
    """The pieces of K that are summed into each buffer."""
    step, end = record.singleCoreK, shape.k
    if record.tilingEnable == BASE:
        step, end = record.baseK, record.singleCoreK
    pieces = [slice(start, min(start + step, end)) for start in range(0, end, step)]
    buffers = record.usedCoreNum if splits_k_over_cores(record.tilingEnable) else 1
    ends = [ceil_div(len(pieces) * index, buffers) for index in range(buffers + 1)]
    return [pieces[ends[index] : ends[index + 1]] for index in range(buffers)]


def _walk_tiles(record: Knowledge, down: int, across: int) -> Iterator[tuple[int, int]]:
    """Along N, turning at each row of tiles; the last tile on an axis takes what remains."""
    tile_rows, tile_columns = record.l2MTileBlock, record.l2NTileBlock
    for band in range(record.l2MTileCnt):
        for tile in range(record.l2NTileCnt)[:: -1 if band % 2 else 1]:
            top, left = band * tile_rows, tile * tile_columns
            rows = down - top if band == record.l2MTileCnt - 1 else tile_rows
            columns = across - left if tile == record.l2NTileCnt - 1 else tile_columns
            if min(rows, columns) < 1:
                yield top, left
                return
            for task in range(rows * columns):
                row, column = task % rows, (task + task // lcm(rows, columns)) % columns
                if record.l2IterateOrder == 1:
                    row, column = divmod(task, columns)
                elif record.l2IterateOrder == 2:
                    column, row = divmod(task, rows)
                yield top + row, left + column
