"""A small tiling space with a known cost, for tests of the search alone."""

import numpy as np

from tilefwk.base.arithmetic import ceil_div
from tilefwk.space import Check, Parameter, TileAxis, TilingSpace


class ToySpace(TilingSpace):
    """A matrix cut into tiles that must fit one buffer, shared among cores."""

    core_count = 8
    start = (1, 1, 8, 0)

    def __init__(self, rows=200, cols=1024, buffer=4096):
        self.rows, self.cols, self.buffer = rows, cols, buffer
        self.timed = []

    @property
    def parameters(self):
        return (
            Parameter("cores", tuple(range(1, self.core_count + 1))),
            Parameter("tile_rows", tuple(range(1, min(self.rows, 512) + 1))),
            Parameter("tile_cols", tuple(range(8, min(self.cols, 4096) + 1, 8))),
            Parameter("order", (0, 1), ("rows", "cols")),
        )

    def checks(self, candidates):
        cores, rows, cols, _ = candidates.T
        yield Check("buffer", rows * cols, self.buffer, "{used} elements exceed {limit}")
        yield Check("cores", cores, self.core_count, "{used} cores exceed {limit}")

    @property
    def tile_axes(self):
        return TileAxis(self.rows, 1), TileAxis(self.cols, 8)

    def tilings_for_cores(self, core_limits):
        return np.array([(cores, 4, 64, 0) for cores in core_limits for _ in range(2)])

    def tiles_fit(self, tiles):
        return tiles.prod(axis=1) <= self.buffer

    def tilings_for_tiles(self, tiles):
        return np.array([(cores, *tile, 0) for tile in tiles.tolist() for cores in (4, 8)])

    def time_us(self, candidates):
        cores, rows, cols, order = candidates.T
        tiles = ceil_div(self.rows, rows) * ceil_div(self.cols, cols)
        return ceil_div(tiles, cores) * (1 + rows * (cols + 16 - 8 * order) / 900) + cores / 2

    def recording_cost(self, candidates):
        self.timed += map(tuple, candidates.tolist())
        return self.time_us(candidates)
