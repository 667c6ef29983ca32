import numpy as np
import pytest

from support.devices import BEST, CUSTOM, FakeDevice, tune
from tilefwk.measure.confirmation import beats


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
