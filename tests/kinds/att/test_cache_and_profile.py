from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from support.att_problems import V1, V2, add
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.autofuse.profiling import take_profile
from tilefwk.kinds.vector.att.solver import solve

PROFILED = AutoFuseConfig(att_profiling=True)
CACHED = replace(PROFILED, autofuse_enable_tiling_cache=True)


def solver_runs(lengths, config, op_name):
    take_profile()
    for length in lengths:
        solve(add(length), V1, config, op_name)
    return sum(stage.runs for stage in take_profile() if stage.stage == "AxesReorder")


def test_the_cache_keeps_an_ops_first_twenty_shapes_for_good():
    lengths = range(1000, 1030)
    assert solver_runs(lengths, CACHED, "first") == 30
    assert solver_runs(lengths[:20], CACHED, "first") == 0
    assert solver_runs([*lengths[20:]] * 2, CACHED, "first") == 20
    assert solver_runs(lengths[:20], PROFILED, "first") == 20
    assert solver_runs(lengths[:20], CACHED, "second") == 20
    with ThreadPoolExecutor(1) as other_thread:
        assert other_thread.submit(solver_runs, lengths[:20], CACHED, "first").result() == 20


@pytest.mark.parametrize(
    ("problem", "chip", "changes"),
    [
        (add(512, 128, "fp16"), V1, {}),
        (add(512, 128), V2, {}),
        (add(512, 128), V1, {"att_accuracy_level": 0}),
        (add(512, 128), V1, {"att_enable_multicore_ub_tradeoff": True}),
        (add(512, 128), V1, {"autofuse_att_algorithm": "Golden"}),
        (add(512, 128), V1, {"force_tiling_case": "1"}),
    ],
)
def test_the_cache_never_serves_a_stale_tiling(problem, chip, changes):
    stored = solve(add(512, 128), V1, CACHED, "stale")
    fresh = solve(problem, chip, AutoFuseConfig(**changes))
    assert solve(problem, chip, replace(CACHED, **changes), "stale") == fresh != stored


def test_profiling_times_each_stage_and_changes_no_result():
    take_profile()
    plain = solve(add(512, 128), V1, AutoFuseConfig())
    assert take_profile() == []
    assert [solve(add(512, 128), V1, PROFILED) for _ in range(3)] == [plain] * 3
    stages = take_profile()
    assert {stage.stage: stage.runs for stage in stages} == {"AxesReorder": 6, "tiling": 3}
    for stage in stages:
        assert 0 < stage.min_us <= stage.average_us <= stage.max_us < stage.total_us
        assert str(stage).startswith(f"{stage.stage}: count {stage.runs}, total")
