"""The block variable of the vendor's `pruning` search."""

import numpy as np

from tilefwk.base.arithmetic import Integers, ceil_div

_KEPT_PER_BLOCK_DIM = 5


def block_choices(tile_counts: Integers, core_count: int) -> tuple[Integers, Integers, Integers]:
    """List the five smallest tiles per core that give each block dim, for each tile count.

    Returns indices into `tile_counts`, tiles per core and block dims.
    """
    counts = tile_counts[:, None, None]
    block_dims = np.arange(1, core_count + 1)[:, None]
    tiles_per_core = ceil_div(counts, block_dims) + np.arange(_KEPT_PER_BLOCK_DIM)
    kept = (tiles_per_core <= counts) & (tiles_per_core * (block_dims - 1) < counts)
    index, block_index, _ = np.nonzero(kept)
    return index, tiles_per_core[kept], block_index + 1
