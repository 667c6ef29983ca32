import numpy as np
import pytest

from support.att_problems import V1, add, total
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError
from tilefwk.kinds.vector.att import baseline_settings, forced_cases, hashed_settings
from tilefwk.kinds.vector.att.solver import solve

PLAIN = add(1024, 4096)
COLUMN_SUM = total(100_000, 256, "rows", may_spread=True)


def forced(problem, case="", result=-1, only="", name=""):
    config = AutoFuseConfig(
        force_tiling_case=case, force_schedule_result=result, force_template_op_name=only
    )
    return solve(problem, V1, config, name)


def test_a_case_says_which_axis_is_cut():
    by_rows, by_cols = forced(PLAIN, "0"), forced(PLAIN, "g0_1")
    assert (by_rows.tiling_case, by_rows.tile_cols) == (0, 1024) and by_rows.tile_rows > 1
    assert (by_cols.tiling_case, by_cols.tile_rows) == (1, 1)


def test_a_forced_case_admits_only_its_own_tiles():
    (case,) = forced_cases(PLAIN, AutoFuseConfig(force_tiling_case="0"))
    assert case.admits(np.array([4, 4]), np.array([1024, 512])).tolist() == [True, False]


def test_the_cheaper_case_wins_when_costs_are_far_apart():
    first, second = forced(PLAIN, "0"), forced(PLAIN, "1")
    assert second.cycles - first.cycles > 5000
    assert forced(PLAIN) == first


def test_the_fuller_ub_wins_when_costs_are_close():
    problem = add(1024, 96)
    first, second = forced(problem, "0"), forced(problem, "1")
    assert 0 < first.cycles - second.cycles < 5000 and first.tile_rows > second.tile_rows
    assert forced(problem) == first


def test_a_case_that_overflows_the_ub_is_passed_over_unless_forced():
    assert forced(add(100_000, 4)).tiling_case == 1
    with pytest.raises(InputError, match="force another tiling case"):
        forced(add(100_000, 4), "0")


def test_the_cheaper_schedule_result_wins():
    assert forced(COLUMN_SUM).spreads_reduction
    assert forced(COLUMN_SUM, result=0).cycles > forced(COLUMN_SUM).cycles
    many_rows = total(4096, 256, "cols", may_spread=True)
    assert not forced(many_rows).spreads_reduction
    assert forced(many_rows, result=1).spreads_reduction


def test_the_r_variant_fills_the_kept_axis_first():
    plain, variant = forced(COLUMN_SUM, "0", 1), forced(COLUMN_SUM, "g0_0_R,g1_0")
    assert (plain.r_variant, variant.r_variant) == (False, True)
    assert plain.tile_cols < variant.tile_cols and plain.tile_rows > variant.tile_rows


def test_the_tag_is_ignored_where_there_is_no_r_variant():
    assert forced(PLAIN, "1_R") == forced(PLAIN, "1")


@pytest.mark.parametrize(
    ("problem", "flags", "message"),
    [
        (PLAIN, {"case": "2"}, "no tiling case 2; it has 0, 1;"),
        (PLAIN, {"case": "g1_0"}, "no tiling case g1_0; it has g0_0, g0_1;"),
        (PLAIN, {"result": 1}, "no schedule result 1; it has 0;"),
        (COLUMN_SUM, {"case": "g1_1"}, "it has g0_0, g0_0_R, g1_0;"),
        (COLUMN_SUM, {"result": 2}, "it has 0, 1;"),
    ],
)
def test_forcing_what_the_op_lacks_lists_what_it_has(problem, flags, message):
    with pytest.raises(InputError, match=message):
        forced(problem, **flags)


def test_an_op_name_limits_the_forcing():
    assert forced(PLAIN, "1", only="add", name="add").tiling_case == 1
    assert forced(PLAIN, "7", only="add", name="add_1") == forced(PLAIN)


def test_only_forcing_in_effect_is_hashed():
    config = AutoFuseConfig(force_tiling_case="g1_0, g0_0,", force_template_op_name="sum")
    assert hashed_settings(config, "sum") == {"force_tiling_case": "g0_0,g1_0"}
    assert hashed_settings(config, "other") == {}
    assert hashed_settings(AutoFuseConfig(force_schedule_result=0), "") != {}


def test_settings_without_effect_leave_the_baseline_settings_alone():
    default = baseline_settings(AutoFuseConfig())
    idle = AutoFuseConfig(att_ub_threshold=5, max_iter_num=5, att_profiling=True)
    assert baseline_settings(idle) == default
    assert baseline_settings(AutoFuseConfig(att_enable_multicore_ub_tradeoff=True)) != default
