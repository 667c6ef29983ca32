from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import split_reference as reference
from tilefwk.base.errors import InputError
from tilefwk.split import (
    BlockTimes,
    SplitProblem,
    TileParams,
    end_point_faults,
    flash_decode_records,
    split,
)

TILES = TileParams(512, 512)


def even_rows(problem, ticks):
    return reference.timed_rows(reference.row_arrays(problem, TILES), ticks, ticks, ticks)


def checked_shares(problem, params, cores, result):
    """Each core's blocks, once the plan is seen to cover them and to record its cuts."""
    blocks = reference.weighed_blocks(problem, params)
    shares = reference.blocks_by_core(blocks, result.ends)
    assert [block for share in shares for block in share] == list(blocks)
    assert len(shares) == result.used_core_num <= cores
    assert end_point_faults(problem, params, result.ends) == []
    parts = Counter(row for share in shares for row in {block[:2] for block in share})
    fd = result.fd_res
    tasks = zip(fd.bn2_idx_of_fd_head, fd.gs1_idx_of_fd_head, strict=True)
    recorded = dict(zip(tasks, fd.s2_split_num_of_fd_head, strict=True))
    assert recorded == {row: count for row, count in parts.items() if count > 1}
    return shares


@settings(max_examples=200)
@given(reference.small_cases())
def test_the_vendor_policy_deals_as_a_block_by_block_walk_does(case):
    problem, params, cores = case
    result = split(problem, params, cores, 2)
    blocks = reference.weighed_blocks(problem, params)
    loads = [sum(map(blocks.get, share)) for share in checked_shares(*case, result)]
    assert loads == (reference.vendor_loads(list(blocks.values()), cores) if blocks else [0])
    assert result.max_cost == max(loads)


@settings(max_examples=100)
@given(reference.small_cases())
def test_no_contiguous_partition_beats_the_optimal_policy(case):
    problem, params, cores = case
    result = split(problem, params, cores, 2, "optimal")
    blocks = reference.weighed_blocks(problem, params)
    loads = [sum(map(blocks.get, share)) for share in checked_shares(*case, result)]
    assert result.max_cost == max(loads) == reference.least_max_load(blocks.values(), cores)
    assert result.ends[-1] == (problem.head_count, 0, 0)


@settings(max_examples=150)
@given(reference.small_cases())
def test_the_grid_knows_each_rows_columns_and_which_the_mask_crosses(case):
    problem, params, _ = case
    grid, s = reference.row_arrays(problem, params), params.s2_base_size
    for request, (first, beyond) in enumerate(pairwise(grid.first_row)):
        _, keys, back, ahead = reference.band(problem, request)
        rows = reference.rows_of(problem, params, request)
        for at, (tokens, columns) in zip(range(first, beyond), rows, strict=True):
            assert (grid.request[at], grid.row[at]) == (request, at - first)
            assert grid.height[at] == len(tokens)
            assert list(range(grid.lo[at], grid.hi[at])) == columns
            assert grid.tail_width[at] == (min(s, keys - columns[-1] * s) if columns else 0)
            assert list(range(grid.clear_lo[at], grid.clear_hi[at])) == [
                column
                for column in columns
                if max(tokens) - back <= column * s
                and min(keys, column * s + s) - 1 <= min(tokens) + ahead
            ]


def share_ticks(problem, grid, costs, share):
    (plain, crossed, tail, extra), rows, total = costs, set(), 0
    for head, row, column in share:
        at = grid.first_row[head // problem.kv_heads] + row
        is_clear = grid.clear_lo[at] <= column < grid.clear_hi[at]
        total += (tail if column == grid.hi[at] - 1 else plain if is_clear else crossed)[at]
        total += extra[at] * ((head, row) not in rows)
        rows.add((head, row))
    return total


@settings(max_examples=200)
@given(reference.small_cases(), st.integers(0, 99), st.sampled_from([2, 1, 3, 24]))
def test_the_timed_policy_finds_the_best_partition_under_the_cap_on_parts(case, seed, max_parts):
    problem, params, cores = case
    grid = reference.row_arrays(problem, params)
    costs = np.random.default_rng(seed).integers(1, 9, (4, len(grid.row)))
    times = BlockTimes(reference.timed_rows(grid, *costs), max_parts=max_parts)
    result = split(problem, params, cores, 2, "timed", times)
    slowest = max(
        share_ticks(problem, grid, costs, share) for share in checked_shares(*case, result)
    )
    assert result.max_cost == slowest
    assert result.max_s2_split_num <= max_parts
    blocks = list(reference.weighed_blocks(problem, params))
    if len(blocks) > 10:
        return
    for count in range(min(cores, len(blocks))):
        for cuts in combinations(range(1, len(blocks)), count):
            shares = [blocks[start:end] for start, end in pairwise([0, *cuts, len(blocks)])]
            parts = Counter(row for share in shares for row in {block[:2] for block in share})
            if max(parts.values()) <= max_parts:
                assert slowest <= max(share_ticks(problem, grid, costs, share) for share in shares)


@pytest.mark.parametrize(("ticks_per_part", "parts"), [(0, 24), (2, 12), (500, 0)])
def test_the_timed_policy_cuts_a_row_only_as_far_as_the_merge_pays(ticks_per_part, parts):
    problem = SplitProblem((1,), (24 * 512,))
    times = BlockTimes(even_rows(problem, 10), np.array([0, ticks_per_part, 0]))
    assert split(problem, TILES, 24, 2, "timed", times).max_s2_split_num == parts


def test_a_row_that_would_have_too_many_parts_starts_on_a_fresh_core():
    problem = SplitProblem((1, 1), (2 * 512, 6 * 512))
    times = BlockTimes(even_rows(problem, 1), max_parts=2)
    assert split(problem, TILES, 3, 2, "timed", times).ends == ((1, 0, 0), (1, 0, 3), (2, 0, 0))


def test_a_head_after_a_forced_take_is_charged():
    problem = SplitProblem((1,) * 4, (1, 1, 8192, 8192), kv_heads=3)
    params = TileParams(32, 8192)
    result, blocks = split(problem, params, 24, 2), reference.weighed_blocks(problem, params)
    shares = reference.blocks_by_core(blocks, result.ends)
    assert result.max_cost == max(sum(map(blocks.get, share)) for share in shares) == 1286


def test_only_the_vendor_policy_stops_before_empty_requests():
    problem, params = SplitProblem((1,) * 3, (1, 8192, 0), kv_heads=3), TileParams(32, 8192)
    assert split(problem, params, 24, 2, "vendor").ends[-1] == (6, 0, 0)
    assert split(problem, params, 24, 2, "optimal").ends[-1] == (9, 0, 0)


def test_block_counts_do_not_wrap_at_32_bits():
    result = split(SplitProblem((65536,), (65536,)), TileParams(1, 1), 16, 2)
    assert (result.max_cost, result.ends[-1]) == (2**32, (1, 0, 0))


@pytest.mark.parametrize(
    "ends",
    [[], [(0, 0, 4)], [(0, 1, 0)], [(2, 0, 0)], [(-1, 0, 0)], [(0, 0, 2), (0, 0, 1), (1, 0, 0)]],
)
def test_end_points_that_the_kernel_would_run_past_are_refused(ends):
    with pytest.raises(InputError, match="core"):
        flash_decode_records(SplitProblem((1,), (2048,)), TILES, ends, 2)


@pytest.mark.parametrize("ticks", [-1, 2**59])
def test_unusable_block_times_are_refused(ticks):
    problem = SplitProblem((1, 1), (2048, 9))
    with pytest.raises(InputError, match="weights"):
        split(problem, TILES, 4, 2, "timed", BlockTimes(even_rows(problem, ticks)))


def test_block_times_go_with_the_timed_policy_and_their_own_grid():
    problem = SplitProblem((1,), (2048,))
    times = BlockTimes(even_rows(SplitProblem((600,), (2048,)), 1))
    for policy, weights in [("timed", None), ("vendor", times), ("timed", times)]:
        with pytest.raises(InputError, match="weights"):
            split(problem, TILES, 4, 2, policy, weights)


def test_debug_logging_shows_the_input_and_the_result(caplog):
    caplog.set_level("DEBUG", "tilefwk.split")
    split(SplitProblem((1, 1), (1800, 700), group_size=8), TileParams(32, 512), 4, 2)
    assert "kv_lens=(1800, 700)" in caplog.messages[0]
    assert "s2_end=[1, 2, 0, 0], max_cost=142" in caplog.messages[1]
