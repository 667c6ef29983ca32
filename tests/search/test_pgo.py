from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.toy_space import ToySpace
from tilefwk.search.pgo import pruning, tile_sizes
from tilefwk.space import TileAxis

BY_SIXTEEN = [1, 2, 4, 8, *range(16, 200, 16), 200]


@pytest.mark.parametrize(
    ("alignment", "step_max", "sizes"),
    [
        (1, 16, BY_SIXTEEN),
        (1, 1, BY_SIXTEEN),
        (1, 7, BY_SIXTEEN),
        (1, 6, [1, 2, 4, *range(6, 200, 6), 200]),
        (1, 64, [1, 2, 4, 8, 16, 32, 64, 128, 192, 200]),
        (8, 64, [8, 16, 32, 64, 128, 192, 200]),
    ],
)
def test_ladders_are_the_vendors(alignment, step_max, sizes):
    assert tile_sizes(TileAxis(200, alignment), step_max, 1000).tolist() == sizes


def test_a_stride_below_the_alignment_keeps_the_alignment():
    assert tile_sizes(TileAxis(200, 64), 16, 1000).tolist() == [64, 128, 192, 256]


@given(st.integers(1, 2**40), st.integers(1, 512), st.integers(1, 1024), st.integers(2, 300))
def test_a_thinned_ladder_rises_in_alignments_to_the_whole_axis(length, unit, step_max, limit):
    sizes = tile_sizes(TileAxis(length, unit), step_max, limit)
    assert len(sizes) <= limit
    assert (np.diff(sizes) > 0).all()
    assert not (sizes % unit).any()
    assert sizes[0] == unit
    assert length <= sizes[-1] < length + unit


def test_pruning_lists_every_pair_of_rungs_that_fits():
    space = ToySpace()
    rungs = product(BY_SIXTEEN, [8, *range(16, 1025, 16)])
    fitting = {tile for tile in rungs if tile[0] * tile[1] <= space.buffer}
    assert set(map(tuple, pruning(space, 16, 10_000)[:, 1:3].tolist())) == fitting


def test_pruning_of_a_huge_space_is_thinned_over_all_that_fits():
    space = ToySpace(rows=2**30, cols=2**30, buffer=2**20)
    tiles = pruning(space, 2, 500)[:, 1:3]
    assert 100 < len(tiles) <= 2000
    assert space.tiles_fit(tiles).all()
    assert (tiles.max(axis=0) > 2**16).all()
