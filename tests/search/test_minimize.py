import math
import time
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefwk.base.errors import InputError
from tilefwk.search.discrete import minimize

VALUES = {"x": range(40), "y": range(40), "mode": ["plain", None, ("fused", 2)]}


def bowl(point):
    return (point["x"] - 29) ** 2 + (point["y"] - 7) ** 2 + 30 * (point["mode"] is not None)


def recording(cost):
    calls = []
    return calls, lambda point: calls.append(dict(point)) or cost(point)


def test_it_finds_the_bottom_of_a_bowl_in_a_fiftieth_of_its_points():
    result = minimize(VALUES, bowl)
    assert (result.point, result.cost) == ({"x": 29, "y": 7, "mode": None}, 0)
    assert result.evaluations == 100


@settings(max_examples=25)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(1, 30), st.integers(0, 9))
def test_only_distinct_legal_points_are_charged(lengths, budget, seed):
    values = {f"p{index}": range(length) for index, length in enumerate(lengths)}
    legal = [point for point in product(*values.values()) if sum(point) % 3 != 1]
    calls, cost = recording(lambda point: -sum(point.values()))
    rule = [lambda point: sum(point.values()) % 3 != 1]
    result = minimize(values, cost, constraints=rule, evaluations=budget, seed=seed)
    tried = {tuple(point.values()) for point in calls}
    assert len(tried) == len(calls) == min(budget, len(legal))
    assert tried <= set(legal)
    assert [trial.point for trial in result.trials] == calls
    assert result.cost == -max(map(sum, tried))


def test_a_huge_space_with_tight_constraints_is_not_listed():
    """About one point in ten million is legal."""
    constraints = [
        lambda p: p["a"] == p["b"],
        lambda p: p["c"] + p["d"] == 100,
        lambda p: p["e"] * p["f"] == 360,
    ]
    values = {name: range(1, 101) for name in "abcdef"}
    result = minimize(values, lambda p: sum(p.values()), constraints=constraints, evaluations=40)
    assert result.evaluations == 40
    assert all(holds(trial.point) for trial in result.trials for holds in constraints)
    assert result.cost < 160  # the optimum is 140, and the mean of the legal points 254


def test_rules_that_no_single_walk_would_meet_together_are_met():
    constraints = [lambda p, pair=pair: p[pair[0]] == p[pair[1]] for pair in ("ab", "cd", "ef")]
    values = dict.fromkeys("abcdef", range(3000))
    result = minimize(values, lambda p: p["a"], constraints=constraints, evaluations=3)
    assert all(holds(result.point) for holds in constraints)


@pytest.mark.parametrize("failure", [None, math.nan, -math.inf])
def test_failures_are_charged_and_never_win(failure):
    result = minimize(VALUES, lambda p: failure if p["x"] > 15 else bowl(p), evaluations=30)
    assert result.point["x"] <= 15
    assert any(trial.cost is None for trial in result.trials)
    assert all((trial.cost is None) == (trial.point["x"] > 15) for trial in result.trials)


def test_known_results_are_free_and_not_timed_again():
    values = {"x": range(12)}
    first = minimize(values, lambda p: p["x"] or None, evaluations=8)
    known = [(trial.point, trial.cost) for trial in first.trials]
    calls, cost = recording(lambda p: p["x"] or None)
    assert minimize(values, cost, evaluations=0, known=known).point == first.point
    assert minimize(values, cost, evaluations=8, known=known).point == {"x": 1}
    assert sorted(p["x"] for p in calls + [point for point, _ in known]) == list(range(12))


def test_known_results_that_the_space_no_longer_holds_cannot_win():
    known = [({"x": 99}, -1.0), ({"x": 0}, -1.0), ({"z": 1}, -1.0)]
    result = minimize(
        {"x": range(4)}, lambda p: p["x"], constraints=[lambda p: p["x"]], known=known
    )
    assert (result.point, result.cost) == ({"x": 1}, 1)


def test_starts_come_first_and_win_ties():
    start = {"x": 30, "y": 3, "mode": ("fused", 2)}
    result = minimize(VALUES, lambda _: 1, evaluations=15, starts=[start, start])
    assert [trial.origin for trial in result.trials] == ["start"] + ["optuna"] * 14
    assert result.point == start


def test_a_start_outside_the_values_gets_a_warning(caplog):
    result = minimize({"x": [1, 2]}, lambda p: p["x"], starts=[{"x": 0}, {"x": [1]}])
    assert result.point == {"x": 1}
    assert caplog.text.count("passed over") == 2


def test_the_seed_decides_the_trials():
    runs = [minimize(VALUES, bowl, evaluations=15, seed=seed).trials for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]


def test_the_time_limit_ends_the_search():
    assert minimize(VALUES, lambda _: time.sleep(0.05) or 1, seconds=0.04).evaluations == 1


def test_a_division_by_zero_in_a_constraint_rules_the_point_out():
    result = minimize({"t": range(7)}, lambda p: p["t"], constraints=[lambda p: 12 % p["t"] == 0])
    assert sorted(trial.cost for trial in result.trials) == [1, 2, 3, 4, 6]


@pytest.mark.parametrize("length", [5, 10**4])
def test_an_empty_space_names_its_constraints(length):
    constraints = {"low": lambda p: p["a"] < 2, "never": lambda p: False}
    with pytest.raises(InputError, match=r"never: \d+, low: \d+.*closest miss.*never: does not"):
        minimize(dict.fromkeys("abc", range(length)), bowl, constraints=constraints)


def test_a_search_whose_every_point_fails_says_so():
    with pytest.raises(InputError, match="all 3 points that were tried failed"):
        minimize({"x": range(3)}, lambda _: None)


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({}, {}, "no parameters"),
        ({"x": []}, {}, "x: no values"),
        ({"x": [[1]]}, {}, "hashable"),
        ({"x": 3}, {}, "list"),
        ({"x": {"a", "b"}}, {}, "a set is not a list"),
        ({"x": range(10**12)}, {}, "values"),
        ({"x": [1]}, {"constraints": ["x > 0"]}, "not callable"),
        ({"x": [1]}, {"evaluations": -1}, "evaluations"),
        ({"x": [1]}, {"evaluations": 0}, "evaluations"),
        ({"x": [1]}, {"seconds": 0}, "seconds"),
        ({"x": ["fast"]}, {}, "'fast' is not a cost"),
    ],
)
def test_bad_input_is_refused(values, options, message):
    with pytest.raises(InputError, match=message):
        minimize(values, lambda point: point["x"], **options)
