from dataclasses import replace
from itertools import product
from math import ceil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.att_problems import V1, V2, add, problems, total
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError
from tilefwk.kinds.vector.att.cases import all_cases
from tilefwk.kinds.vector.att.golden import golden
from tilefwk.kinds.vector.att.model import CaseModel
from tilefwk.kinds.vector.att.solver import solve

DEFAULT = AutoFuseConfig()
HIGH_PERF = AutoFuseConfig(autofuse_att_algorithm="HighPerf")
GOLDEN = AutoFuseConfig(autofuse_att_algorithm="Golden")
SMALL = AutoFuseConfig(att_enable_small_shape_strategy=True)


def cycles_of_every_point(model):
    problem = model.problem
    tiles = product(range(1, problem.rows + 1), range(1, problem.cols + 1))
    if model.case.cuts == ("both",):
        tiles = ((min(size, problem.rows), min(size, problem.cols)) for size in range(1, 41))
    for tile in tiles:
        if model.case.admits(*tile) and problem.ub_use(*tile) <= model.ub_limit:
            cost, count = model.cost.of_tile(*tile, ceilings=True), model.tile_count(tile)
            for tiles_per_core in range(ceil(count / model.core_count), count + 1):
                yield cost.cycles(tiles_per_core, ceil(count / tiles_per_core))


@settings(max_examples=30)
@given(problems(longest=40), st.sampled_from([V1, V2]))
def test_golden_equals_a_walk_over_every_point(problem, chip):
    for case in all_cases(problem):
        model = CaseModel(problem, case, replace(chip, ub_bytes=8192))
        assert golden(model).cycles == pytest.approx(min(cycles_of_every_point(model)))


@settings(max_examples=15)
@given(problems(longest=3000), st.sampled_from([V1, V2]))
def test_high_perf_is_legal_and_never_beats_golden(problem, chip):
    problem = problem._replace(may_spread=False)
    found = solve(problem, chip, HIGH_PERF)
    assert problem.ub_use(found.tile_rows, found.tile_cols) <= chip.ub_bytes - 256
    assert found.block_dim <= chip.vector_cores
    assert solve(problem, chip, GOLDEN).cycles <= found.cycles


def test_golden_finds_what_the_default_misses():
    problem = add(12288, 4096)
    assert solve(problem, V1, GOLDEN).cycles < 0.9 * solve(problem, V1, DEFAULT).cycles


def test_golden_refuses_a_space_too_large_to_walk():
    with pytest.raises(InputError, match="Golden would try"):
        solve(total(10**6, 10**6, "cols"), replace(V1, ub_bytes=2**24), GOLDEN)


def test_high_perf_improves_with_more_iterations():
    configs = [replace(HIGH_PERF, max_iter_num=count) for count in (1, 1000, 2000)]
    first, settled, last = (solve(add(65536), V1, config).cycles for config in configs)
    assert first > settled == last
    assert settled < 1.05 * solve(add(65536), V1, GOLDEN).cycles


def test_high_perf_ignores_thresholds_and_accuracy():
    other = replace(HIGH_PERF, att_accuracy_level=0, att_enable_multicore_ub_tradeoff=True)
    assert solve(add(65536), V1, other) == solve(add(65536), V1, HIGH_PERF)


def test_a_small_shape_becomes_one_tile_on_one_core():
    solution = solve(add(512, 8), V1, SMALL)
    assert (solution.tile_rows, solution.tile_cols, solution.block_dim) == (8, 512, 1)
    assert solve(add(512, 8), V1, DEFAULT).block_dim > 1


@pytest.mark.parametrize(
    ("problem", "changes"),
    [
        (add(65536), {}),
        (add(512, 4, batch=2), {}),
        (add(4096), {"att_enable_multicore_ub_tradeoff": True}),
        (add(512, 8), {"force_tiling_case": "1"}),
    ],
)
def test_other_shapes_are_still_solved(problem, changes):
    expected = solve(problem, V1, replace(DEFAULT, **changes))
    assert solve(problem, V1, replace(SMALL, **changes)) == expected
