"""Tuning and serving the user's own kernels."""

import subprocess
import sys
from pathlib import Path

import pytest

import tilefwk
from support.cli import ADD, MATMUL, run, run_json, write_ops
from support.devices import BEST, CUSTOM, SOC, FakeDevice, bowl_us, tune, workload_of
from tilefwk.dashboard.kernel import read_kernel
from tilefwk.report.explanation import explain_kernel
from tilefwk.storage.database import Database
from tilefwk.upkeep.verification import verify_store


def lookup(fields, **options):
    with tilefwk.open_cache(**options) as cache:
        return cache.lookup(tilefwk.make_op(**fields), SOC)


def shaped(n, **more):
    return CUSTOM | {"shape": {"n": n, "dtype": "fp16"} | more}


def test_it_is_tuned_once_and_then_served(database_url):
    device = FakeDevice()
    (kernel,) = tune(CUSTOM, measure=device).kernels
    assert (kernel.tiling, kernel.time_us, kernel.default_us) == (BEST, 100, 200)
    assert (kernel.timing, kernel.baseline, kernel.source) == ("measured", "user", "tuned")
    again = tune(CUSTOM, measure=device)
    assert (again.evaluations, again.kernels[0].source) == (0, "cache")
    plan = lookup(CUSTOM)
    assert (plan.tiling, plan.time_us, plan.has_simulation) == (BEST, 100, False)


def test_lookup_borrows_only_a_legal_neighbour_and_invents_no_time():
    tune(CUSTOM, measure=FakeDevice())
    near, indivisible = lookup(shaped(8192)), lookup(shaped(4096 + 16))
    assert (near.source, near.tiling, near.timing) == ("neighbor", BEST, "untimed")
    assert (indivisible.source, indivisible.tiling) == ("default", CUSTOM["default"])
    with pytest.raises(tilefwk.InputError, match="cannot simulate"):
        _ = near.time_us
    report = tilefwk.replay(workload_of(shaped(8192)))
    assert (report.kernels, report.untimed[0].tiling) == ((), BEST)
    with pytest.raises(tilefwk.MissError, match="1 of 1"):
        tilefwk.replay(workload_of(shaped(8192)), strict=True)


def test_another_source_kernel_dtype_or_toolchain_gets_nothing_stale():
    tune(CUSTOM, measure=FakeDevice())
    for other in (CUSTOM | {"source": "v2"}, CUSTOM | {"name": "sort"}, shaped(4096, dtype="fp32")):
        assert lookup(other).source == "default"
    assert lookup(CUSTOM, toolchain="newer").source == "default"


def test_without_a_device_it_is_skipped_with_the_reason_and_the_fix():
    for report in (tune(CUSTOM, ADD, trials=0), tilefwk.estimate(workload_of(CUSTOM, ADD))):
        (skipped,) = report.skipped
        assert (skipped.op, [kernel.kind for kernel in report.kernels]) == ("scan", ["vector"])
        assert "no cost model" in skipped.reason
        assert "--measure" in skipped.reason


def test_a_wider_space_pays_only_for_new_points():
    tune(CUSTOM, measure=FakeDevice())
    wider = CUSTOM | {"parameters": CUSTOM["parameters"] | {"block": [8, 16, 128, 256, 512]}}
    device = FakeDevice()
    assert tune(wider, measure=device).kernels[0].tiling == BEST
    assert {block for block, _ in device.tilings} - {128, 256, 512} == {8}
    assert len(device.runs) <= 3 + 2  # and the repeats of a point that is new among the finalists


def test_the_budget_counts_points_across_an_interruption():
    def interrupted(run):
        if len(first.runs) == 5:
            raise KeyboardInterrupt
        return bowl_us(run)

    first, second = FakeDevice(interrupted), FakeDevice()
    with pytest.raises(KeyboardInterrupt):
        tune(CUSTOM, measure=first, evaluations=7)
    report = tune(CUSTOM, measure=second, evaluations=7)
    assert len(first.tilings | second.tilings) == 1 + 7
    assert len(second.runs) == 7 + 5 * 2 + 3 + 10 - 4
    assert report.device.failures == ()


@pytest.mark.parametrize("checks_from_the_start", [True, False])
def test_a_wrong_result_disqualifies_even_the_fastest(checks_from_the_start):
    def measure(run):
        Path(run["output_folder"], "result").write_text(str(run["tiling"]["block"] < 128))
        return bowl_us(run)

    def check(run):
        return Path(run["output_folder"], "result").read_text() == "True"

    if not checks_from_the_start:
        tune(CUSTOM, measure=measure)
    report = tune(CUSTOM, measure=measure, check=check)
    assert report.kernels[0].tiling == {"block": 64, "unroll": 2}
    assert BEST in [each.tiling for each in report.device.failures if "wrong" in each.reason]
    unchecked = tune(CUSTOM, measure=FakeDevice(), retry_failed=True)
    assert unchecked.kernels[0].tiling == report.kernels[0].tiling


def test_failures_are_measured_again_on_request():
    device = FakeDevice(lambda run: 1 / 0 if run["tiling"] == BEST else bowl_us(run))
    assert tune(CUSTOM, measure=device).kernels[0].tiling != BEST
    device.time_us = bowl_us
    assert tune(CUSTOM, measure=device).evaluations == 0
    report = tune(CUSTOM, measure=device, retry_failed=True)
    assert (report.kernels[0].tiling, report.device.failures) == (BEST, ())


def test_a_device_that_dies_halfway_gets_no_candidate_blamed():
    device = FakeDevice(lambda run: bowl_us(run) if len(device.runs) < 5 else 1 / 0)
    report = tune(CUSTOM, measure=device)
    assert [failure.tiling for failure in report.device.failures] == [CUSTOM["default"]]
    device.time_us = bowl_us
    assert tune(CUSTOM, measure=device).kernels[0].tiling == BEST


def test_a_callable_that_takes_the_process_down_costs_one_candidate():
    program = f"""
import os
from support.devices import CUSTOM, bowl_us, tune
report = tune(CUSTOM, measure=lambda run: os._exit(9) if run["tiling"] == {BEST} else bowl_us(run))
print(report.device.failures[0].reason)
"""
    options = {"cwd": Path(__file__).parents[1], "capture_output": True, "text": True}
    crashed, resumed = (subprocess.run([sys.executable, "-c", program], **options) for _ in "12")
    assert (crashed.returncode, resumed.returncode) == (9, 0)
    assert "process died" in resumed.stdout


def test_without_a_default_the_first_middle_tiling_that_runs_is_the_baseline():
    middle = {"block": 64, "unroll": 2}
    device = FakeDevice(lambda run: 1 / 0 if run["tiling"] == middle else bowl_us(run))
    (kernel,) = tune(CUSTOM | {"default": {}}, measure=device).kernels
    assert device.runs[0]["tiling"] == middle
    assert (kernel.baseline, kernel.tiling) == ("stand-in", BEST)
    assert kernel.default_us == bowl_us(device.runs[1])
    explained = explain_kernel(lookup(CUSTOM | {"default": {}}), kernel)
    assert explained.default.tiling == device.runs[1]["tiling"]


def test_no_tiling_that_overflows_a_buffer_reaches_the_device():
    device = FakeDevice()
    tune(CUSTOM | {"buffers": {"ub": "block * unroll * 1024"}}, measure=device)
    assert max(block * unroll for block, unroll in device.tilings) == 128


def test_choices_keep_their_types_from_the_device_to_lookup():
    choices = {"order": ["row", "col"], "scale": [0.5, 1.5], "pingpong": [False, True]}
    wanted = {"order": "col", "pingpong": True, "scale": 1.5}
    op = {"kind": "custom", "name": "mixed", "parameters": choices}
    tune(op, measure=lambda run: 1 if run["tiling"] == wanted else 2)
    assert repr(lookup(op).tiling) == repr(wanted)


def test_callables_work_with_workers_and_their_entries_verify():
    op = CUSTOM | {"constraints": {"small": lambda point: point["block"] * 32 <= point["n"]}}
    report = tune(
        op,
        MATMUL,
        measure=lambda run: 9 if "block" not in run["tiling"] else bowl_us(run),
        workers=2,
        trials=0,
    )
    assert report.kernels[0].tiling == lookup(op).tiling == {"block": 128, "unroll": 2}
    with Database() as database:
        assert verify_store(database).problems == ()


@pytest.mark.parametrize("constraint", ["block > 0", lambda point: True], ids=["text", "callable"])
def test_the_dashboard_has_its_runs_and_failures(constraint):
    device = FakeDevice(lambda run: 1 / 0 if run["tiling"] == BEST else bowl_us(run))
    (tuned,) = tune(CUSTOM | {"constraints": [constraint]}, measure=device).kernels
    with Database() as database:
        shown = read_kernel(database, tuned.hash, None)
    assert (shown.damage, len(shown.measurements)) == (None, 18)
    assert [each.tiling for each in shown.measurements if each.failure] == [BEST]


def test_the_other_commands_take_a_custom_entry(tmp_path):
    tune(CUSTOM, measure=FakeDevice())
    path, bundle = write_ops(tmp_path, [CUSTOM, shaped(8192)]), tmp_path / "tilings.bundle"
    run("cache", "export", bundle)
    elsewhere = {"TILEFWK_HOME": str(tmp_path / "elsewhere")}
    run("cache", "import", bundle, env=elsewhere)
    shown = run("replay", path, "--strict", code=3, env=elsewhere).stdout
    assert "scan (cache): block=256, unroll=2" in shown
    assert "scan (neighbor, untimed): block=256, unroll=2" in shown
    assert run_json("cache", "why", path)["misses"][0]["differences"][0]["field"] == "shape"


def test_cache_show_gives_each_rule_as_it_was_written():
    rules = {"constraints": ["n % block == 0"], "buffers": {"ub": "4 * block"}}
    (kernel,) = tune(CUSTOM | rules, measure=FakeDevice()).kernels
    shown = run("cache", "show", kernel.hash).stdout
    assert "constraints: n % block == 0\n" in shown
    assert "buffers: ub=(total=4 * block)\n" in shown


def test_an_unmeasured_kernel_is_told_to_be_measured_next(tmp_path):
    following = run("tune", write_ops(tmp_path, [CUSTOM]), "--direct").stdout.partition("Next:")[2]
    assert following.strip().splitlines()[0].endswith("--measure COMMAND")
