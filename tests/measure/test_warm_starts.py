"""A measured search starts from the same kernel at other shapes."""

import math
from collections import Counter
from statistics import mean

import pytest

from support.cli import MATMUL
from support.devices import FakeDevice, tune

TILES = [16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768]
SIZES = [4096, 6144, 9216, 13824]
COLD_RUNS = 53


def shaped(n):
    parameters = {"tile": TILES, "unroll": [1, 2, 4, 8], "stages": [1, 2, 3, 4]}
    fields = {"parameters": parameters, "default": {"tile": 16, "unroll": 1, "stages": 1}}
    return {"kind": "custom", "name": "scan", "shape": {"n": n}} | fields


def bowl_us(tiling, tile, unroll=4):
    octaves = math.log2(tiling["tile"] / tile) ** 2 + abs(math.log2(tiling["unroll"] / unroll))
    return 100 + 12 * octaves + 4 * abs(tiling["stages"] - 2)


def drifting_us(run):
    return bowl_us(run["tiling"], run["op"]["shape"]["n"] / 64)


def test_later_shapes_take_half_the_runs_and_only_under_the_same_toolchain():
    device = FakeDevice(drifting_us, noise=0.004)
    reports = [tune(shaped(n), measure=device) for n in SIZES]
    assert reports[0].device.runs == COLD_RUNS
    assert mean(each.device.runs for each in reports[1:]) <= 25
    winners = [each.kernels[0].tiling for each in reports]
    assert winners == [{"stages": 2, "tile": tile, "unroll": 4} for tile in (64, 96, 128, 192)]
    assert tune(*map(shaped, SIZES), measure=device).evaluations == 0
    assert tune(shaped(SIZES[1]), measure=device, toolchain="other").device.runs == COLD_RUNS
    assert tune(shaped(SIZES[1]), measure=device, measure_candidates=40).device.runs > 20


@pytest.mark.parametrize("sampler", ["tpe", "nsgaii", "bruteforce"])
def test_another_sampler_drives_cold_and_warm_searches(sampler):
    def tried(n, **options):
        tilings = []

        def time_us(run):
            tilings.append(tuple(run["tiling"].values()))
            return drifting_us(run)

        (kernel,) = tune(shaped(n), measure=time_us, measure_candidates=12, **options).kernels
        assert not tilings or kernel.time_us < kernel.default_us
        return set(tilings)

    cold = tried(SIZES[0], sampler=sampler)
    assert len(cold) == 13  # with the baseline
    assert cold != tried(SIZES[0], toolchain="other")
    assert not tried(SIZES[0], sampler=sampler)
    assert len(tried(SIZES[0], sampler="random" if sampler == "tpe" else "tpe") - cold) == 12
    assert tried(SIZES[1], sampler=sampler)


def test_a_last_winner_that_is_only_a_local_best_does_not_end_the_search():
    def time_us(run):
        valleys = [bowl_us(run["tiling"], 32, 1), bowl_us(run["tiling"], 384, 8)]
        deep, shallow = valleys if run["op"]["shape"]["n"] == SIZES[0] else reversed(valleys)
        return min(deep, 1.2 * shallow)

    report = tune(*map(shaped, SIZES[:2]), measure=time_us)
    assert [kernel.tiling["tile"] for kernel in report.kernels] == [32, 384]


def test_what_has_failed_at_two_shapes_is_not_run_again():
    device = FakeDevice(lambda run: run["tiling"]["tile"] <= 64 and bowl_us(run["tiling"], 128))
    failures = Counter(
        str(each.tiling) for n in SIZES for each in tune(shaped(n), measure=device).device.failures
    )
    assert max(failures.values()) == 2


def test_a_borrowed_winner_is_checked_like_any_other():
    def time_us(run):
        return bowl_us(run["tiling"], 64)

    (first,) = tune(shaped(SIZES[0]), measure=time_us).kernels
    report = tune(
        shaped(SIZES[1]), measure=time_us, check=lambda run: run["tiling"] != first.tiling
    )
    assert [each.tiling for each in report.device.failures] == [first.tiling]
    assert 100 < report.kernels[0].time_us <= 104


def test_a_modelled_kernel_runs_the_winner_of_its_neighbour():
    seen = []

    def time_us(run):
        tiles = {name: value for name, value in run["tiling"].items() if name.startswith("base")}
        seen.append(tiles)
        return 50 if seen[6:] and tiles == seen[6] else 80

    own = MATMUL | {"operator": "own"}  # whose default at the second size has other tiles
    (first,) = tune(own, measure=time_us, trials=0).kernels
    wider = own | {"k": 2 * MATMUL["k"]}
    second = tune(wider, measure=time_us, trials=0, measure_candidates=2)
    assert (first.time_us, second.time_us, second.device.runs) == (50, 50, 3 + 10)
