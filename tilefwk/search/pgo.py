"""The candidates of AutoFuse's two PGO algorithms, `core_select` and `pruning`."""

import math

import numpy as np

from tilefwk.base.arithmetic import Integers, ceil_div, round_up
from tilefwk.search.grid import product, share_out, spread, thin
from tilefwk.search.settings import DEFAULT_STEP_MAX
from tilefwk.space import Candidates, TileAxis, TilingSpace

OVERSAMPLING = 4  # combinations listed for each evaluation, as many do not fit
USUAL_TILINGS = 16  # for a row of tile sizes, at most; where the budget allows that, none is probed
PROBE_ROWS = 64  # rows of tile sizes completed to learn how many legal tilings each gives


def core_select(space: TilingSpace) -> Candidates:
    """What the default rule picks under each limit on cores."""
    return space.tilings_for_cores(np.arange(1, space.core_count + 1))


def pruning(space: TilingSpace, step_max: int, budget: int) -> Candidates:
    """The tilings of all tile sizes that fit together, thinned evenly where they abound."""
    if not space.tile_axes:
        return core_select(space)
    limit = OVERSAMPLING * budget
    axes = _without_overflow(space)
    sizes = [tile_sizes(axis, step_max, limit) for axis in axes]
    if math.prod(map(len, sizes)) > limit:
        counts = share_out([len(each) for each in sizes], limit)
        sizes = [tile_sizes(axis, step_max, n) for axis, n in zip(axes, counts, strict=True)]
    tiles = product(sizes)
    tiles = tiles.compress(space.tiles_fit(tiles), axis=0)
    if not len(tiles):
        return np.empty((0, len(space.parameters)), np.int64)
    if len(tiles) * USUAL_TILINGS <= budget:
        return space.tilings_for_tiles(tiles)
    probe = thin(tiles, PROBE_ROWS)
    legal = np.count_nonzero(space.legal(space.tilings_for_tiles(probe)))
    return space.tilings_for_tiles(thin(tiles, ceil_div(budget * len(probe), max(int(legal), 1))))


def tile_sizes(axis: TileAxis, step_max: int, limit: int) -> Integers:
    """Tile sizes that double up to the stride and then rise by it; `limit` of them at most.

    As in AutoFuse, an odd step max counts as 16. The stride is a whole number of alignments.
    """
    stride = round_up(DEFAULT_STEP_MAX if step_max % 2 else step_max, axis.alignment)
    top = round_up(max(axis.length, 1), axis.alignment)
    head = _doublings(axis.alignment, min(stride, top))
    # Thinning spares the doublings: small tiles differ most from their neighbours.
    multiples = spread(ceil_div(top, stride), max(2, limit - len(head))) + 1
    return thin(np.concatenate([head, np.minimum(multiples * stride, top)]), limit)


def _doublings(start: int, stop: int) -> Integers:
    """start, 2 start, 4 start, ... below `stop`."""
    return start << np.arange((ceil_div(stop, start) - 1).bit_length())


def _without_overflow(space: TilingSpace) -> list[TileAxis]:
    """Each axis, cut short at a size that overflows even beside the smallest other tiles."""
    axes = list(space.tile_axes)
    sizes = [_doublings(axis.alignment, max(axis.length, 2 * axis.alignment)) for axis in axes]
    columns = np.repeat(np.arange(len(axes)), [len(each) for each in sizes])
    tiles = np.tile([axis.alignment for axis in axes], (len(columns), 1))
    tiles[np.arange(len(columns)), columns] = np.concatenate(sizes)
    for row in np.flatnonzero(~space.tiles_fit(tiles))[::-1]:  # the smallest size comes last
        axes[columns[row]] = axes[columns[row]]._replace(length=int(tiles[row, columns[row]]))
    return axes
