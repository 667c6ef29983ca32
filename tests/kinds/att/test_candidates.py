from collections import defaultdict
from dataclasses import replace
from math import ceil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.att_problems import V1, add, total
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.kinds.vector.att import block_choices
from tilefwk.kinds.vector.att.solver import core_select, solve


def tiling(solution):
    return solution.tile_rows, solution.tile_cols, solution.tiles_per_core, solution.block_dim


@pytest.mark.parametrize(("problem", "cases"), [(add(65536), "0"), (add(700, 300), "01")])
def test_core_select_is_the_solver_under_each_pair_limit_and_case(problem, cases):
    expected = {
        tiling(
            solve(
                problem,
                replace(V1, vector_cores=cores),
                AutoFuseConfig(
                    att_enable_multicore_ub_tradeoff=True,
                    att_ub_threshold=ub,
                    att_corenum_threshold=busy,
                    force_tiling_case=case,
                ),
            )
        )
        for ub, busy in [(20, 40), (10, 40), (0, 100), (5, 100), (10, 80)]
        for cores in range(1, 49)
        for case in cases
    }
    found = core_select(problem, V1, AutoFuseConfig(), np.arange(1, 49))
    assert sorted(map(tiling, found)) == sorted(expected)


def test_core_select_keeps_to_the_forced_result():
    problem, config = total(5000, 5000, "cols", may_spread=True), AutoFuseConfig()
    assert {s.schedule_result for s in core_select(problem, V1, config, [48])} == {0, 1}
    config = replace(config, force_schedule_result=1)
    assert {s.schedule_result for s in core_select(problem, V1, config, [48])} == {1}


@given(st.lists(st.integers(1, 400), max_size=4), st.integers(1, 64))
def test_five_block_choices_are_kept_for_each_block_dim(counts, cores):
    groups = defaultdict(list)
    for index, count in enumerate(counts):
        for per_core in range(ceil(count / cores), count + 1):
            groups[index, ceil(count / per_core)].append(per_core)
    expected = {(i, size, blocks) for (i, blocks), sizes in groups.items() for size in sizes[:5]}
    found = np.column_stack(block_choices(np.array(counts, dtype=np.int64), cores))
    assert sorted(map(tuple, found.tolist())) == sorted(expected)


@pytest.mark.parametrize(
    ("step_max", "candidates"), [(2, 81100), (16, 10944), (128, 2585), (1024, 1715)]
)
def test_pruning_counts_match_the_reference(step_max, candidates):
    doubling = [2**power for power in range(step_max.bit_length() - 1)]
    sizes = np.array([*doubling, *range(step_max, 8177, step_max)])
    assert len(block_choices(-(-65536 // sizes), 48)[0]) == candidates
