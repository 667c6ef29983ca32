import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.reference import ROOT
from support.template_contract import make_template
from support.toy_space import ToySpace
from tilefwk.base.errors import InputError
from tilefwk.search.grid import Grid
from tilefwk.search.kernel import search_tilings
from tilefwk.search.settings import ALGORITHMS, SearchSettings


def search(space, cost=None, starts=None, **options):
    starts = [space.start] if starts is None else starts
    return search_tilings(space, cost or space.recording_cost, SearchSettings(**options), starts)


def exhaustive_us(space, cost):
    points = Grid(space).every_point()
    return cost(points[space.legal(points)]).min()


@settings(max_examples=30)
@given(
    st.builds(ToySpace, st.integers(1, 5000), st.integers(8, 5000), st.integers(8, 50_000)),
    st.sampled_from(ALGORITHMS),
    st.integers(1, 3000),
    st.integers(0, 4),
)
def test_only_distinct_legal_tilings_are_timed_within_the_budget(space, algo, budget, trials):
    result = search(space, algo=algo, evaluations=budget, trials=trials)
    assert result.evaluations == len(space.timed) == len(set(space.timed)) <= budget
    assert space.legal(np.array(space.timed)).all()
    by_time = sorted(zip(space.time_us(np.array(space.timed)), space.timed, strict=True))
    assert result.best(5) == [tiling for _, tiling in by_time[:5]]


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize(
    "fields",
    [
        {"kind": "vector", "op": "ReduceSum", "dtype": "fp32", "inputs": [[999, 8192]], "axis": 0},
        {"kind": "matmul", "dtype": "bf16", "m": 700, "n": 4096, "k": 7168},
    ],
)
def test_the_default_search_comes_within_a_percent_of_exhaustive(fields, algo):
    template = make_template(fields)

    def cost(rows):
        return template.batch_time_us(rows, template.constants)

    result = search(template, cost, [template.default_tiling()], algo=algo)
    assert result.times_us.min() <= 1.01 * exhaustive_us(template, cost)


def test_a_small_space_is_timed_whole():
    space = ToySpace(rows=10, cols=64, buffer=300)
    result = search(space)
    points = Grid(space).every_point()
    assert result.evaluations == space.legal(points).sum()
    assert result.rejections == {"buffer": len(points) - result.evaluations}


def test_without_trials_only_the_starts_and_pgo_candidates_are_timed():
    space = ToySpace()
    search(space, trials=0)
    assert space.timed == [space.start, *((cores, 4, 64, 0) for cores in range(1, 9))]


def test_a_larger_step_max_gives_fewer_candidates():
    counts = [
        search(ToySpace(), algo="pruning", step_max=step_max, trials=0).evaluations
        for step_max in (2, 16, 128)
    ]
    assert counts[0] > counts[1] > counts[2]


def test_trials_are_json_and_hold_the_study_and_the_winner():
    space = ToySpace()
    result = search(space, algo="pruning", trials=5)
    trials = json.loads(json.dumps(result.trials))
    assert [trial["origin"] for trial in trials].count("optuna") == 5
    assert trials[0]["origin"] == "start"
    assert trials[0]["tiling"] == {"cores": 1, "tile_rows": 1, "tile_cols": 8, "order": "rows"}
    assert min(trial["time_us"] for trial in trials) == result.times_us.min()
    assert len(trials) < 60 < result.evaluations
    for trial in trials:
        assert space.describe(space.timed[trial["number"] - 1]) == trial["tiling"]


def test_a_start_off_the_grid_can_win_and_an_illegal_one_is_never_timed():
    space = ToySpace()
    odd, illegal = (8, 3, 1027, 0), (8, 200, 1024, 0)
    result = search(space, lambda rows: np.where((rows == odd).all(1), 1, 2), [illegal, odd])
    assert result.best(1) == [odd]
    assert list(illegal) not in result.tilings.tolist()


@pytest.mark.parametrize("failure", [np.inf, np.nan])
def test_late_failures_are_counted_and_never_win(failure):
    space = ToySpace()
    result = search(space, lambda rows: np.where(rows[:, 0] % 7 == 1, failure, space.time_us(rows)))
    assert {tiling[0] for tiling in result.best(10**6)} == set(range(2, 8))
    assert result.rejections["late failure"] == np.isin(result.tilings[:, 0], (1, 8)).sum()
    assert result.trials[0]["time_us"] is None


@pytest.mark.parametrize("algo", ALGORITHMS)
@pytest.mark.parametrize("trials", [0, 3])
def test_an_empty_space_names_its_constraints_and_the_closest_miss(algo, trials):
    with pytest.raises(InputError, match=r"buffer: 1[23]\d\).*'tile_cols': 8.*8 elements exceed 7"):
        search(ToySpace(rows=2, cols=32, buffer=7), algo=algo, trials=trials)


def test_the_time_limit_ends_a_search_with_a_result():
    space = ToySpace()

    def slow(rows):
        time.sleep(0.02)
        return space.time_us(rows)

    assert search(space, slow, seconds=0.01).best(9) == [space.start]


def test_the_seed_decides_the_result_in_any_process():
    code = (
        "import sys; from tilefwk.search.settings import SearchSettings;"
        "from tilefwk.search.kernel import search_tilings; from support.toy_space import ToySpace;"
        "s = ToySpace(); search_tilings(s, s.time_us, SearchSettings(trials=0), []);"
        "assert 'optuna' not in sys.modules;"
        "print(search_tilings(s, s.time_us, SearchSettings(seed=3), [s.start]).trials)"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTHONHASHSEED": "7"}
    other = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True
    )
    assert other.stdout.strip() == str(search(ToySpace(), seed=3).trials)
    assert other.stdout.strip() != str(search(ToySpace(), seed=4).trials)
    assert not other.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "prune"},
        {"step_max": 0},
        {"step_max": 1025},
        {"trials": -1},
        {"trials": 1.5},
        {"seed": -1},
        {"evaluations": 0},
        {"evaluations": True},
        {"seconds": 0},
        {"seconds": float("nan")},
        {"seconds": float("inf")},
    ],
)
def test_a_bad_setting_is_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SearchSettings(**options)


def test_timing_the_first_batches_together_changes_no_result():
    together, apart = (search(ToySpace(), seconds=seconds) for seconds in (1800, 59))
    assert {trial["origin"] for trial in together.trials} == {"start", "pgo", "refine"}
    assert together.trials == apart.trials
    assert np.array_equal(together.tilings, apart.tilings)
