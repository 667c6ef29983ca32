import itertools
import math
import random

import numpy as np
import pytest

from support.devices import BEST, CUSTOM, FakeDevice, tune
from tilefwk.base.significance import beats
from tilefwk.tuning.device.loop import Finalists, find_winner
from tilefwk.tuning.device.runs import Runs


def test_equal_tilings_rarely_win_by_luck_and_a_clear_gain_nearly_always_does():
    draws = np.random.default_rng(0).lognormal(0, 0.05, (200, 2, 5))
    assert sum(beats(list(ours), list(theirs)) for ours, theirs in draws) <= 3
    assert sum(beats(list(ours / 1.3), list(theirs)) for ours, theirs in draws) >= 195


def test_a_steady_but_tiny_gain_is_no_win():
    assert not beats([99.9] * 10, [100.0] * 10)


@pytest.mark.parametrize("seed", range(4))
def test_the_default_stays_when_only_noise_differs(seed):
    device = FakeDevice(lambda run: 100, noise=0.2, seed=seed)
    (kernel,) = tune(CUSTOM, measure=device, measure_candidates=10).kernels
    assert (kernel.tiling, kernel.time_us) == (CUSTOM["default"], kernel.default_us)


def test_the_reported_gain_comes_from_fresh_runs_not_from_the_lucky_ones():
    def time_us(run):
        if run["tiling"] != BEST:
            return 100
        return 10 if sum(each["tiling"] == BEST for each in device.runs) <= 3 else 80

    device = FakeDevice(time_us)
    (kernel,) = tune(CUSTOM, measure=device).kernels
    assert (kernel.tiling, kernel.default_us, kernel.time_us) == (BEST, 100, 80)


def test_a_device_that_warms_up_favours_no_tiling():
    device = FakeDevice(lambda run: 100 * 0.98 ** len(device.runs))
    assert tune(CUSTOM, measure=device).kernels[0].tiling == CUSTOM["default"]


def test_one_stray_slow_run_does_not_hide_a_real_gain():
    def time_us(run):
        if run["tiling"] != BEST:
            return 100
        return 900 if sum(each["tiling"] == BEST for each in device.runs) == 5 else 50

    device = FakeDevice(time_us, noise=0.02)
    assert tune(CUSTOM, measure=device).kernels[0].tiling == BEST


class DriftingRunner:
    """Stands in for the store alone, so that a thousand confirmations take a second."""

    take_turns, overturned = Runs.take_turns, 0

    def __init__(self, seed, drift):
        chance = random.Random(seed)
        clock = itertools.count(chance.randrange(840))
        self.time_us = lambda: 100 * chance.gauss(1, 0.01) * drift(next(clock))
        self._seed, self._stored_under, self.series = seed, "", {}
        self.has_failed = self._is_unchecked = self._recheck_baseline = lambda tiling: False
        self.candidate_hash = str
        self.start_with, self.passes_check = min, lambda tiling: True

    def samples_us(self, tiling, series):
        return self.series.setdefault((tiling, series), [])

    def _run(self, tiling, series):
        self.samples_us(tiling, series).append(self.time_us())


@pytest.mark.parametrize(
    "drift",
    [
        lambda run: 1.1 if run % 4 < 2 else 1,
        lambda run: 1.1 if run % 2 else 1,
        lambda run: 1.3 if run % 10 < 5 else 1,
        lambda run: 1 + 0.2 * math.sin(run),
        lambda run: 0.98**run,
    ],
    ids=["pairs", "alternating", "fives", "wave", "ramp"],
)
def test_no_drift_makes_more_than_one_false_winner_in_a_hundred(drift):
    finalists = Finalists([(block,) for block in range(1, 6)])
    verdicts = [
        find_winner(DriftingRunner(seed, drift), [(0,)], lambda _: finalists) for seed in range(600)
    ]
    assert sum(verdict.winner.tiling != (0,) for verdict in verdicts) <= 8


def test_the_order_of_runs_is_drawn_from_the_seed(tmp_path):
    def order(seed, store):
        device, op = FakeDevice(), CUSTOM | {"parameters": {"block": [16, 256], "unroll": [1]}}
        tune(op, measure=device, seed=seed, url=f"sqlite:///{tmp_path}/{store}.db")
        return [run["is_default"] for run in device.runs]

    assert order(0, "first") == order(0, "second") != order(1, "third")
