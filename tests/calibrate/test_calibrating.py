"""Calibrating on made-up chips, whose true constants are known."""

import numpy as np
import pytest

import tilefwk
from support.cli import ADD, GRAPH, MATMUL, run, run_json, write_ops
from tilefwk.base.hardware import ARCH_950, ARCH_A2
from tilefwk.search.settings import SearchSettings
from tilefwk.serving.targets import resolve_setup
from tilefwk.sim.calibrations import load_calibration, save_calibration, saved_calibration_names
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.tuning.pending import find_pending_work

SLOW_CHIP = {
    "vector": {"launch_us": 3.5, "hbm_share": 0.5},
    "matmul": {"hbm_efficiency": 0.5, "cube_factor": 1.4},
    "attention": {"hbm_efficiency": 0.4, "launch_us": 40},
}


def adds(sizes):
    return [{**ADD, "inputs": [[size], [size]]} for size in sizes]


def matmuls(heights):
    return [{**MATMUL, "m": m, "n": 4096, "k": 2048 + 256 * (m % 5)} for m in heights]


def decodes(lengths):
    heads = {"q_heads": 32, "kv_heads": 8, "head_dim": 128}
    fixed = {"kind": "attention", "dtype": "bf16", "layout": "BSND", "batch": 8, "q_lens": 1}
    return [{**fixed, **heads, "kv_lens": length} for length in lengths]


ADDS = adds(3**power for power in range(6, 18))
MATMULS = matmuls([1, 8, 16, 32, 64, 129, 512, 1024, 2048, 4096, 6000, 8192])


def times_us(folder, ops, calibration=None):
    workload = tilefwk.load(write_ops(folder, ops, name="unmeasured.json"))
    report = tilefwk.estimate(workload, calibration=calibration)
    return np.array([kernel.time_us for kernel in report.kernels])


def slow_times_us(folder, ops):
    path = save_calibration(Calibration("truth", ARCH_A2, SLOW_CHIP))
    times = times_us(folder, ops, "truth")
    path.unlink()
    return times


def measured(folder, ops, times, name="measured.json"):
    pairs = zip(ops, times, strict=True)
    return write_ops(folder, [op | {"measured_us": time} for op, time in pairs], name=name)


def fit(path, name="lab"):
    return tilefwk.fit_calibration(tilefwk.load(path), name=name)


def noise(count, spread, seed=0):
    return np.random.default_rng(seed).lognormal(0, spread, count)


@pytest.mark.parametrize(
    ("ops", "unseen"),
    [
        (ADDS, adds([5000, 700_000, 30_000_000])),
        (MATMULS, matmuls([4, 300, 3000])),
        (decodes(2**power for power in range(7, 17)), decodes([300, 5000, 40_000])),
    ],
    ids=["vector", "matmul", "attention"],
)
def test_a_slower_chip_is_recovered_and_estimate_then_predicts_it(tmp_path, ops, unseen):
    times = slow_times_us(tmp_path, ops) * noise(len(ops), 0.01)
    (result,) = fit(measured(tmp_path, ops, times)).kinds
    assert result.verdict == "better"
    assert result.before_percent > 20 > 5 > result.after_percent
    assert times_us(tmp_path, unseen, "lab") == pytest.approx(
        slow_times_us(tmp_path, unseen), rel=0.06
    )


def test_the_constants_themselves_are_recovered(tmp_path):
    ops = [*ADDS, *({**ADD, "op": "ReduceSum", "inputs": [[n, 4096]]} for n in (900, 9000, 30_000))]
    fit(measured(tmp_path, ops, slow_times_us(tmp_path, ops)))
    fitted = load_calibration("lab").values["vector"]
    assert {name: fitted[name] for name in SLOW_CHIP["vector"]} == pytest.approx(
        SLOW_CHIP["vector"], rel=0.1
    )


@pytest.mark.parametrize(("spread", "seed"), [(0, 0), (0.03, 1), (0.2, 2)])
def test_noise_saves_nothing(tmp_path, spread, seed):
    ops = ADDS + MATMULS
    report = fit(measured(tmp_path, ops, times_us(tmp_path, ops) * noise(len(ops), spread, seed)))
    assert [each.verdict for each in report.kinds] == ["no better", "no better"]
    assert report.path is None
    assert saved_calibration_names() == []


def test_a_faster_chip_never_beats_its_roofline(tmp_path):
    path = measured(tmp_path, ADDS + MATMULS, times_us(tmp_path, ADDS + MATMULS) / 3)
    assert fit(path).path
    kernels = tilefwk.estimate(tilefwk.load(path), calibration="lab").kernels
    assert all(kernel.time_us >= kernel.bound_us for kernel in kernels)


def test_a_name_keeps_the_kinds_that_a_later_fit_does_not_improve(tmp_path):
    vector_path = measured(tmp_path, ADDS, slow_times_us(tmp_path, ADDS))
    fit(vector_path)
    first = load_calibration("lab").values
    assert fit(vector_path).path is None
    fit(measured(tmp_path, MATMULS, slow_times_us(tmp_path, MATMULS)))
    second = load_calibration("lab").values
    assert second.keys() == {"vector", "matmul"}
    assert second["vector"] == first["vector"]


def test_tilings_of_one_shape_are_fitted_as_pinned_and_count_as_one_shape(tmp_path):
    ops = [{**ADD, "tiling": {"block_dim": blocks}} for blocks in range(1, 9)]
    (result,) = fit(measured(tmp_path, ops, 2 * times_us(tmp_path, ops))).kinds
    assert (result.rows, result.shapes, result.verdict) == (8, 1, "too few shapes")
    assert result.before_percent == pytest.approx(50)


def test_entries_of_another_calibration_are_kept_missed_and_used_as_warm_starts(tmp_path):
    workload = tilefwk.load(write_ops(tmp_path, [ADD, MATMUL]))
    first = tilefwk.tune(workload, direct=True, trials=0)
    fit(measured(tmp_path, ADDS, slow_times_us(tmp_path, ADDS)))

    vector, matmul = tilefwk.replay(workload, calibration="lab").kernels
    assert vector.is_miss
    assert matmul.source == "cache"  # its constants are as they were
    target = resolve_setup(calibration="lab").target(workload.chip)
    with Database() as database:
        jobs = find_pending_work(workload, target, SearchSettings(), database).jobs
    assert jobs[0].warm_starts == (first.kernels[0].tiling,)

    second = tilefwk.tune(workload, direct=True, trials=0, calibration="lab")
    assert [kernel.source for kernel in second.kernels] == ["tuned", "cache"]
    kept = tilefwk.replay(workload, strict=True)
    assert [kernel.time_us for kernel in kept.kernels] == [each.time_us for each in first.kernels]


def test_the_command_saves_kind_by_kind_and_says_how_to_use_it(tmp_path):
    few = MATMULS[:2]
    paths = [
        measured(tmp_path, ADDS, slow_times_us(tmp_path, ADDS), "a.json"),
        measured(tmp_path, [*few, GRAPH], [*slow_times_us(tmp_path, few), 50], "b.json"),
    ]
    done = run("calibrate", *paths)
    assert "too few shapes: a fit needs 6" in done.stdout
    assert "--calibration Ascend910B2, or set TILEFWK_CALIBRATION=Ascend910B2" in done.stdout
    assert "1 of 3 ops are left out" in done.stderr
    listed = [{"name": "Ascend910B2", "families": ["A2", "A3"], "kinds": ["vector"]}]
    assert run_json("calibrate", "--list") == listed
    kernels = run_json("estimate", paths[0], env={"TILEFWK_CALIBRATION": "Ascend910B2"})["kernels"]
    assert [each["time_us"] for each in kernels] == pytest.approx(
        [each["measured_us"] for each in kernels], rel=0.05
    )


def test_bad_requests_say_what_to_do(tmp_path):
    workload = tilefwk.load(measured(tmp_path, ADDS, [5.0] * len(ADDS)))
    other_family = tilefwk.load(workload.path, "950PR")
    save_calibration(Calibration("taken", ARCH_950, {}))
    for workloads, name, words in [
        ([], "lab", "nothing to calibrate on"),
        ([tilefwk.load(write_ops(tmp_path))], "lab", "no measured kernel"),
        ([workload, other_family], "lab", "each chip family on its own"),
        ([workload], "../lab", "cannot name a calibration"),
        ([workload], "taken", "choose another name"),
    ]:
        with pytest.raises(tilefwk.InputError, match=words):
            tilefwk.fit_calibration(*workloads, name=name)
