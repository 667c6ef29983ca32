from dataclasses import replace
from math import ceil, floor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.att_problems import V1, V2, add, problems, total
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError
from tilefwk.kinds.vector.att import RESERVED_UB_BYTES, Instruction
from tilefwk.kinds.vector.att.solver import solve

DEFAULT = AutoFuseConfig()


def traded(ub, cores, level=1):
    return AutoFuseConfig(
        att_enable_multicore_ub_tradeoff=True,
        att_ub_threshold=ub,
        att_corenum_threshold=cores,
        att_accuracy_level=level,
    )


# From the vendor's own solver: tile, tiles per core, block dim and cycles for three lengths.
REFERENCE = {
    AutoFuseConfig(att_accuracy_level=0): [
        (4096, 1, 1, 3406),
        (8176, 1, 9, 7692),
        (8176, 11, 47, 74201),
    ],
    DEFAULT: [(280, 1, 15, 1735), (1368, 1, 48, 3356), (7944, 11, 48, 72318)],
    traded(20, 40, 0): [(1632, 1, 3, 2483), (3640, 1, 19, 5026), (8176, 11, 47, 74201)],
    traded(20, 40): [(1368, 1, 3, 2341), (3456, 1, 19, 4872), (8120, 11, 47, 73747)],
    traded(10, 80): [(688, 1, 6, 1933), (1728, 1, 38, 3546), (8120, 11, 47, 73747)],
    traded(0, 100): [(80, 2, 26, 1853), (1368, 1, 48, 3356), (7944, 11, 48, 72318)],
}


@pytest.mark.parametrize("config", REFERENCE)
def test_matches_the_vendors_solver(config):
    solutions = [solve(add(length), V1, config) for length in (4096, 65536, 4194304)]
    found = [(s.tile_cols, s.tiles_per_core, s.block_dim, round(s.cycles)) for s in solutions]
    assert found == REFERENCE[config]


@given(st.integers(129, 2**21), st.integers(0, 100), st.integers(0, 100))
def test_the_closed_forms_equal_a_scan_of_every_tile_size(length, ub, cores):
    problem, limit, target = add(length), 196352, floor(cores / 100 * 48)

    def blocks(size, per_core=None):
        count = ceil(length / size)
        return ceil(count / (per_core or ceil(count / 48)))

    sizes = [size for size in range(1, min(length, 9000) + 1) if problem.ub_use(1, size) <= limit]
    size, per_core = sizes[-1], ceil(ceil(length / sizes[-1]) / 48)
    lowest = next((s for s in sizes if problem.ub_use(1, s) > ceil(ub / 100 * limit)), size)
    if lowest < size and blocks(size, per_core) < target:
        enough = [s for s in range(lowest, size) if blocks(s, per_core) >= target]
        size = max(enough, default=lowest - 1)
        size = size if size and blocks(size) > blocks(size + 1) else size + 1
    size -= size % 8 if size > 16 else 0
    solution = solve(problem, V1, traded(ub, cores, level=0))
    assert (solution.tile_cols, solution.block_dim) == (size, blocks(size))


def test_thresholds_need_their_switch():
    unswitched = AutoFuseConfig(att_ub_threshold=90, att_corenum_threshold=5)
    assert solve(add(65536), V1, unswitched) == solve(add(65536), V1, DEFAULT)
    assert solve(add(65536), V1, traded(90, 5)) != solve(add(65536), V1, DEFAULT)


def test_a_power_turns_the_built_in_trade_off_on():
    power = add(65536)._replace(instructions=(Instruction("Pow", "fp32"),))
    assert solve(power, V1, DEFAULT) == solve(power, V1, traded(10, 40))
    assert solve(power, V1, DEFAULT).block_dim == 19


def test_the_950_always_trades_for_all_cores():
    assert solve(add(65536), V2, DEFAULT) == solve(add(65536), V2, traded(1, 100))


def test_the_950_keeps_transfers_long_unless_the_user_trades():
    problem = total(640, 512, "cols")
    assert solve(problem, V2, traded(1, 100)).tile_rows < 31
    assert solve(problem, V2, DEFAULT).tile_rows >= 31  # the vendor may step one below its floor


def test_the_950_spreads_a_reduction_by_the_size_of_its_result():
    spread = AutoFuseConfig(force_schedule_result=1)
    quarter = replace(traded(10, 25), force_schedule_result=1)
    narrow, wide = (total(2**17 // n, n, "rows", may_spread=True) for n in (8, 32))
    assert solve(narrow, V2, spread) == solve(narrow, V2, quarter)
    assert solve(narrow, V2, spread).block_dim < solve(wide, V2, spread).block_dim


def test_transposed_axes_grow_together():
    solution = solve(add(4096, 4096, transposed=True), V1, DEFAULT)
    assert solution.tile_rows == solution.tile_cols > 32


def test_a_whole_axis_is_never_cut():
    assert solve(total(512, 5001, "cols", stays_whole=True), V1, DEFAULT).tile_cols == 5001


def test_a_whole_axis_that_overflows_the_ub_is_refused():
    with pytest.raises(InputError, match="smallest tile needs 1,200,000 bytes"):
        solve(total(512, 100_000, "cols", stays_whole=True), V1, DEFAULT)


def test_an_empty_tensor_takes_one_core():
    assert solve(add(0), V1, DEFAULT).block_dim == 1


@given(
    problems(),
    st.sampled_from([V1, V2]),
    st.sampled_from([DEFAULT, AutoFuseConfig(att_accuracy_level=0)])
    | st.builds(traded, st.integers(0, 100), st.integers(0, 100), st.integers(0, 1)),
)
def test_every_solution_fits_and_covers_the_work(problem, chip, config):
    solution = solve(problem, chip, config)
    assert 1 <= solution.tile_rows <= problem.rows and 1 <= solution.tile_cols <= problem.cols
    used = problem.ub_use(solution.tile_rows, solution.tile_cols)
    assert used <= chip.ub_bytes - RESERVED_UB_BYTES
    pieces = {
        "rows": ceil(problem.rows / solution.tile_rows),
        "cols": ceil(problem.cols / solution.tile_cols),
    }
    if problem.reduced_axis and not solution.spreads_reduction:
        pieces[problem.reduced_axis] = 1
    tiles = problem.batch * pieces["rows"] * pieces["cols"]
    assert solution.block_dim == ceil(tiles / solution.tiles_per_core) <= chip.vector_cores
