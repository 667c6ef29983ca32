"""`measure=` for the kinds that have a cost model."""

import itertools

import pytest

import tilefwk
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, run, run_json, write_ops
from support.devices import SOC, FakeDevice, tune, workload_of
from tilefwk.storage.database import Database
from tilefwk.upkeep.verification import verify_store

QUICK = {"trials": 1, "evaluations": 300}


def against_the_model():
    """A device on which the third tiling that it meets is the only fast one."""
    seen = []

    def time_us(run):
        if run["tiling"] not in seen:
            seen.append(run["tiling"])
        return 50 if seen.index(run["tiling"]) == 2 else 80

    return FakeDevice(time_us), seen


def test_a_measured_entry_outranks_the_simulated_one_for_its_toolchain(database_url):
    simulated = tune(MATMUL, **QUICK).kernels[0]
    device, seen = against_the_model()
    (kernel,) = tune(MATMUL, measure=device, toolchain="cann-9", **QUICK).kernels
    assert (kernel.timing, kernel.default_us, kernel.time_us) == ("measured", 80, 50)
    assert kernel.tiling == seen[2] != simulated.tiling
    assert simulated.tiling in seen[:2]
    op = tilefwk.make_op(**MATMUL)
    for toolchain, wanted in (("cann-9", kernel), ("cann-10", simulated)):
        with tilefwk.open_cache(toolchain=toolchain) as cache:
            plan = cache.lookup(op, SOC)
        (replayed,) = tilefwk.replay(workload_of(MATMUL), toolchain=toolchain).kernels
        for served in (plan, replayed):
            assert (served.tiling, served.timing) == (wanted.tiling, wanted.timing)
            assert served.time_us == wanted.time_us


@pytest.mark.parametrize("op", [ADD, MATMUL, ATTENTION], ids=lambda op: op["kind"])
def test_the_baseline_and_a_few_distinct_launches_take_turns(op):
    device = FakeDevice(lambda run: 80)
    (kernel,) = tune(op, measure=device, measure_candidates=3, **QUICK).kernels
    order = [str(run["launch"]) for run in device.runs]
    assert len(set(order[:4])) == 4
    assert [sorted(order[at : at + 4]) for at in range(0, len(order), 4)] == [sorted(order[:4])] * 3
    assert device.runs[0]["is_default"]
    assert device.runs[0]["chip"]["name"] == "Ascend910B2"
    assert (kernel.tiling, kernel.apply) == (device.runs[0]["tiling"], "none")


def test_finalists_are_not_one_idea_repeated():
    device = FakeDevice(lambda run: 80)
    tune(MATMUL, measure=device, measure_repeats=1, trials=1, evaluations=3000)
    assert len(device.tilings) == 7
    for ours, theirs in itertools.combinations(sorted(device.tilings), 2):
        assert sum(a != b for a, b in zip(ours, theirs, strict=True)) >= 2


def test_a_second_run_is_free_and_a_wider_one_pays_only_for_new_points():
    device, _ = against_the_model()
    first = tune(MATMUL, measure=device, measure_candidates=3, **QUICK)
    assert tune(MATMUL, measure=device, measure_candidates=3, **QUICK).evaluations == 0
    wider = tune(MATMUL, measure=device, measure_candidates=5, **QUICK)
    assert wider.evaluations == 2 * 3
    assert wider.kernels[0].tiling == first.kernels[0].tiling


def test_the_budget_goes_to_the_costliest_kernel_and_totals_stay_apart():
    device, _ = against_the_model()
    ops = (ADD | {"name": "rare"}, MATMUL | {"name": "hot", "count": 100})
    report = tune(*ops, measure=device, measure_budget=20, **QUICK)
    assert 0 < len(device.runs) <= 20
    assert [kernel.timing for kernel in report.kernels] == ["simulated", "measured"]
    assert "--measure-budget" in report.device.unmeasured["rare"]
    assert report.timing == "mixed"
    gains = {"gain": 1.6, "stock_gain": 1}
    assert report.totals["measured"] == {"default_us": 8000, "time_us": 5000} | gains
    assert tune(*ops, measure=device, measure_budget=20, **QUICK).evaluations == 0


def test_a_baseline_that_cannot_be_measured_gives_no_measured_gain():
    device = FakeDevice(lambda run: 1 / 0 if run["is_default"] else 1)
    report = tune(MATMUL, measure=device, **QUICK)
    assert report.timing == "simulated"
    assert "ZeroDivisionError" in "".join(report.device.unmeasured.values())


def test_a_graph_with_measured_kernels_keeps_a_simulated_total():
    simulated = tune(GRAPH, **QUICK).kernels[0]
    device = FakeDevice(lambda run: 9000 if run["is_default"] else 5000)
    (graph,) = tune(GRAPH, measure=device, toolchain="cann-9", **QUICK).kernels
    assert (graph.timing, graph.default_us) == ("simulated", simulated.default_us)
    assert graph.time_us < 100
    assert {(k.timing, k.default_us, k.time_us) for k in graph.children} == {
        ("measured", 9000, 5000)
    }
    tilefwk.replay(workload_of(GRAPH), toolchain="cann-9", strict=True)
    with Database() as database:
        assert verify_store(database).problems == ()


@pytest.mark.parametrize(
    "options",
    [
        {"measure_budget": 100},
        {"check": "true"},
        {"measure": "true", "measure_budget": 3},
        {"measure": "true", "measure_repeats": 0},
        {"measure": "true", "measure_candidates": 0},
        {"measure": "true", "measure_timeout": float("nan")},
        {"measure": "true", "device": "a/b"},
    ],
)
def test_an_option_that_cannot_act_is_refused(options):
    with pytest.raises(tilefwk.InputError, match=list(options)[-1]):
        tune(MATMUL, **options)


def test_a_time_under_the_roofline_is_named_whenever_it_is_served(tmp_path):
    op = {"kind": "matmul", "name": "big", "dtype": "bf16", "m": 4096, "n": 4096, "k": 4096}
    assert tune(op, measure=lambda run: 950, toolchain="sound", **QUICK).warnings == ()
    tuned = tune(op, measure=lambda run: 950 if run["is_default"] else 1, **QUICK)
    (warning,) = tuned.warnings
    assert warning.startswith("big: the measured 1 us is under the roofline of 38")
    path = write_ops(tmp_path, [op])
    assert run_json("replay", path)["warnings"] == [warning]
    assert "Warning: big: the measured" in run("replay", path).stdout


def test_an_impossible_time_is_no_gain_in_any_view(tmp_path):
    op = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384}
    report = tune(op, measure=lambda run: 400 if run["is_default"] else 2, **QUICK)
    assert report.kernels[0].is_refuted
    assert (report.gain, report.stock_gain) == (1, 1)
    assert "bank" not in {each.topic for each in report.advice}
    path, bank = write_ops(tmp_path, [op]), tmp_path / "bank"
    assert "cannot be true" in run("export", path, "--format", "bank", "-o", bank).stdout
    assert not bank.exists()


def test_a_measured_gain_counts_only_over_the_default_that_it_was_measured_against(tmp_path):
    path = write_ops(tmp_path, [ADD])
    tune(ADD, measure=lambda run: 400 if run["is_default"] else 200, **QUICK)
    default = run_json("estimate", path)["kernels"][0]["tiling"]
    tradeoff = ["--set", "att_enable_multicore_ub_tradeoff=true", "--set", "att_ub_threshold=1"]
    gains = {}
    for flags in (
        ["--set", "att_enable_small_shape_strategy=true"],
        [*tradeoff, "--set", "att_corenum_threshold=1", "--set", "att_accuracy_level=0"],
    ):
        is_same = run_json("estimate", path, *flags)["kernels"][0]["tiling"] == default
        gains[is_same] = run_json("replay", path, *flags)["gain"]
    assert gains == {True: 2, False: 1}
