"""After a tune with a check, the served tiling passes that check as it is now."""

from functools import partial

import pytest

import tilefwk
from support.cli import MATMUL
from support.devices import CUSTOM, FakeDevice, script, tune, workload_of

TWO = {"kind": "custom", "name": "k", "parameters": {"block": [1, 2]}, "default": {"block": 1}}


def halved_us(run):
    return 100 if run["is_default"] else 50


def served(op):
    report = tilefwk.replay(workload_of(op))
    return (*report.kernels, *report.untimed)[0].tiling


def test_a_tighter_tolerance_unseats_the_winner():
    def check(run, tolerance):
        return {1: 0, 2: 0.01}[run["tiling"]["block"]] <= tolerance

    reports = [
        tune(TWO, measure=halved_us, check=partial(check, tolerance=tolerance))
        for tolerance in (0.1, 0.1, 0.001)
    ]
    assert [each.kernels[0].tiling["block"] for each in reports] == [2, 2, 1]
    assert (reports[1].device.runs, reports[1].kernels[0].source) == (1, "cache")
    assert served(TWO) == {"block": 1}


def test_the_next_best_that_passes_takes_over_though_all_passed_before():
    limit = {"block": 512}
    options = {
        "measure": FakeDevice(),
        "check": lambda run: run["tiling"]["block"] <= limit["block"],
    }
    tune(CUSTOM, **options)
    limit["block"] = 32
    assert tune(CUSTOM, **options).kernels[0].tiling == {"block": 32, "unroll": 2}


def test_an_edited_script_unseats_the_winner_and_a_mended_one_seats_it_again(tmp_path):
    blocks = [
        tune(TWO, measure=halved_us, check=script(tmp_path, body)).kernels[0].tiling["block"]
        for body in ("true", 'grep -q "is_default.: true" "$1"', "true # mended")
    ]
    assert blocks == [2, 1, 2]


@pytest.mark.parametrize("verdict", [False, "false", "mismatch", (False, "why")], ids=str)
def test_a_check_that_rejects_everything_leaves_the_default_and_a_warning(verdict):
    now = [True]
    options = {"measure": halved_us, "check": lambda run: now[0]}
    tune(TWO, **options)
    now[0] = verdict
    assert tune(TWO, **options).warnings == ("k: the tiling that is served gave a wrong result.",)
    assert served(TWO) == {"block": 1}
    now[0] = True
    assert tune(TWO, **options).kernels[0].tiling == {"block": 2}


def test_a_winner_is_checked_though_the_budget_does_not_reach_its_kernel():
    tune(TWO, measure=halved_us)
    hot, cheap = CUSTOM | {"measured_us": 900}, TWO | {"measured_us": 1}
    check = lambda run: run["name"] != "k" or run["is_default"]  # noqa: E731
    report = tune(hot, cheap, measure=lambda run: 50, check=check, measure_budget=20)
    assert "k" in report.device.unmeasured
    assert served(TWO) == {"block": 1}


def test_a_modelled_winner_is_checked_again_too():
    wrong = []
    options = {"measure": halved_us, "check": lambda run: run["tiling"] not in wrong, "trials": 0}
    for _ in range(3):
        (kernel,) = tune(MATMUL, **options).kernels
        assert (kernel.time_us, kernel.tiling in wrong) == (50, False)
        wrong.append(kernel.tiling)
