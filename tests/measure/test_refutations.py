"""What a device found wrong or slower is never exported, advised or counted."""

import json
import time

import pytest

import tilefwk
from support.cli import run, run_json, write_ops
from support.stores import cache_command
from tilefwk.base.hardware import find_chip
from tilefwk.dashboard.kernel import read_kernel
from tilefwk.kinds.bank_file import BankRecord, bank_path, read_bank
from tilefwk.report.stored_results import entry_rows_of
from tilefwk.storage.database import Database

SOC = "910B3"
ROUTER = {"name": "router", "kind": "matmul", "dtype": "fp16", "l2": "warm"}
ROUTER |= {"m": 3072, "n": 40, "k": 16384}
OTHER = ROUTER | {"name": "other", "n": 48}
SHARERS = [{"dtype": "bf16"}, {"l2": "cold"}, {"n": 41}, {"operator": "MatMulV3"}]
SCAN = {"kind": "custom", "name": "scan", "parameters": {"block": [1, 2]}, "default": {"block": 1}}
UNCHECKED = "no output was checked"


def slow(request):
    return 100 if request["is_default"] else 200


def fast(request):
    return 200 if request["is_default"] else 100


def only_the_default(request):
    return request["is_default"]


def crashing(request):
    return 100 / request["is_default"]


REFUTING = {
    "slower": {"measure": slow},
    "wrong": {"measure": fast, "check": only_the_default},
    "crashes": {"measure": crashing},
}


def workload_of(*ops):
    return tilefwk.make_workload([tilefwk.make_op(**op) for op in ops], SOC)


def tune(op=ROUTER, **options):
    few = {"measure_candidates": 2, "measure_repeats": 1} if options else {}
    return tilefwk.tune(workload_of(op), direct=True, trials=0, **few | options)


@pytest.fixture
def export(tmp_path):
    def export(op=ROUTER, *options):
        path = write_ops(tmp_path, [op], SOC)
        said = run("export", path, "--format", "bank", "-o", tmp_path / "bank", *options).stdout
        return said, read_bank(bank_path(tmp_path / "bank", find_chip(SOC)))

    return export


def assert_no_claim(export, op=ROUTER, tag=""):
    said, records = export(op, "--toolchain", tag)
    assert not records and "On the device" in said
    report = tilefwk.replay(workload_of(op), toolchain=tag)
    assert (report.gain, report.kernels[0].route, report.kernels[0].is_refuted) == (1, "none", True)
    with tilefwk.open_cache(toolchain=tag) as cache:
        plan = cache.lookup(workload_of(op).ops[0], SOC)
    assert (plan.apply, plan.saved_us) == ("none", 0)


@pytest.mark.parametrize("finding", REFUTING)
def test_a_finding_holds_for_the_other_dtype_under_no_tag(export, finding):
    tune(ROUTER | {"dtype": "bf16"}, toolchain="c8", **REFUTING[finding])
    assert not [each for each in tune().advice if each.topic == "bank"]
    assert_no_claim(export)


@pytest.mark.parametrize("sharer", SHARERS, ids=str)
def test_a_finding_holds_for_every_op_of_its_key_and_outlasts_its_entry(export, sharer):
    tune(ROUTER | sharer, measure=slow)
    cache_command("prune", "--older-than", "0", "--measured")
    tune()
    assert_no_claim(export)
    assert tune(OTHER).kernels[0].route == "bank"


def test_a_tie_on_the_device_leaves_no_simulated_gain(export):
    tune(measure=lambda request: 100, toolchain="c8")
    assert_no_claim(export)


def test_a_gain_under_another_tag_refutes_nothing(export):
    tune(measure=fast, toolchain="c8")
    said, (_,) = export()
    assert "only simulated" in said


def test_a_measured_gain_falls_if_the_other_dtype_was_wrong(export):
    tune(ROUTER | {"dtype": "bf16"}, **REFUTING["wrong"])
    tune(measure=fast, check=lambda request: True)
    assert_no_claim(export)


def test_a_refuted_pin_is_not_exported(export):
    pinned = ROUTER | {"tiling": tune().kernels[0].tiling}
    tune(measure=slow, toolchain="c8")
    assert_no_claim(export, pinned)


@pytest.mark.parametrize("exported", [ROUTER, OTHER], ids=["this input", "another input"])
def test_our_refuted_record_is_removed_and_other_records_stay(export, tmp_path, exported):
    tune()
    tune(OTHER)
    (ours,) = export()[1]
    theirs = BankRecord(ours.info | {"m": 4096}, ours.knowledge)
    with bank_path(tmp_path / "bank", find_chip(SOC)).open("ab") as file:
        file.write(theirs.to_line() + b"\n")
    tune(measure=slow, toolchain="c8")
    said, records = export(exported)
    assert ours not in records and theirs in records
    assert "is removed" in said and "200.0 us" in said


def test_another_tools_record_for_a_refuted_key_stays(export, tmp_path):
    tune()
    (ours,) = export()[1]
    theirs = BankRecord(ours.info, ours.knowledge | {"usedCoreNum": 7})
    bank_path(tmp_path / "bank", find_chip(SOC)).write_bytes(theirs.to_line() + b"\n")
    tune(measure=slow)
    assert export()[1] == [theirs]


def test_the_later_runs_decide_under_the_tag_in_use(export):
    tune(measure=slow, toolchain="broken")
    tune(measure=fast, toolchain="mended")
    assert_no_claim(export)
    assert export(ROUTER, "--toolchain", "mended")[1]
    tune(measure=slow, toolchain="newer")
    assert_no_claim(export, tag="mended")


def test_only_a_checked_run_under_another_tag_clears_a_wrong_result():
    tune(SCAN, toolchain="c8", **REFUTING["wrong"])
    report = tune(SCAN, measure=fast, toolchain="c9")
    assert (report.kernels[0].timing, report.kernels[0].tiling) == ("measured", SCAN["default"])
    assert "no check ran here" in report.device.failures[0].reason
    assert tune(SCAN, measure=fast, check=lambda request: True, toolchain="c9").gain == 2


def test_an_unchecked_winner_falls_when_another_tag_finds_it_wrong():
    assert tune(SCAN, measure=fast, toolchain="c9").gain == 2
    tune(SCAN, toolchain="c8", **REFUTING["wrong"])
    with tilefwk.open_cache(toolchain="c9") as cache:
        assert cache.lookup(workload_of(SCAN).ops[0], SOC).tiling == SCAN["default"]


def test_another_commands_silence_clears_no_wrong_result():
    tune(SCAN, measure=lambda run: {"time_us": fast(run), "correct": run["is_default"]})
    assert tune(SCAN, measure=fast).gain == 1
    assert tune(SCAN, measure=lambda run: {"time_us": fast(run), "correct": True}).gain == 2


def test_a_slower_tiling_of_another_route_is_not_counted():
    op = {"kind": "vector", "op": "ReduceSum", "dtype": "fp32", "inputs": [[4096, 100]], "axis": 1}
    (kernel,) = tune(op).kernels
    assert (kernel.route, kernel.gain > 1.03) == ("flags", True)
    tune(op, measure=slow, toolchain="c8")
    assert tune(op).gain == 1


def test_an_order_that_gained_nothing_is_not_counted_even_on_a_miss():
    op = {"kind": "attention", "layout": "TND", "q_heads": 8, "kv_heads": 4, "head_dim": 128}
    op |= {
        "page_size": 128,
        "sparse_mode": 3,
        "q_lens": 1,
        "kv_lens": [9000, 130, 100, 100, 100] * 3,
    }
    assert tune(op).kernels[0].route == "order"
    tune(op, measure=lambda request: 100, toolchain="c8")
    cache_command("prune", "--older-than", "0", "--measured")
    report = tilefwk.replay(workload_of(op))
    assert (report.gain, report.kernels[0].order, report.missed != []) == (1, None, True)


def test_an_open_cache_stops_counting_it():
    tune()
    (op,) = workload_of(ROUTER).ops
    with tilefwk.open_cache() as cache:
        assert cache.lookup(op, SOC).saved_us > 0
        tune(measure=slow, toolchain="c8")
        deadline = time.monotonic() + 20
        while cache.lookup(op, SOC).saved_us:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_the_dashboard_takes_back_the_gain_of_an_earlier_run():
    (kernel,) = tune().kernels
    tune(ROUTER | {"dtype": "bf16"}, measure=slow, toolchain="c8")
    with Database() as database:
        (row,) = entry_rows_of(database, [kernel.hash])
        results = row.result, read_kernel(database, kernel.hash, None).result
    assert [(each.route, each.saved_us) for each in results] == [("none", 0)] * 2


def test_cache_list_takes_back_the_gain_too():
    (kernel,) = tune().kernels

    def listed():
        (line,) = (each for each in run("cache", "list").stdout.split("\n") if kernel.hash in each)
        entries = {each["hash"]: each for each in run_json("cache", "list")["entries"]}
        return line, entries[kernel.hash]["route"]

    line, route = listed()
    assert f"{kernel.gain:.2f}x" in line and route == "bank"
    tune(ROUTER | {"dtype": "bf16"}, measure=slow, toolchain="c8")
    line, route = listed()
    assert "refuted" in line and f"{kernel.gain:.2f}x" not in line and route == "none"


def test_a_bundle_carries_it(export, tmp_path):
    other = f"sqlite:///{tmp_path}/other.db"
    tune(ROUTER | {"dtype": "bf16"}, measure=slow, toolchain="c8", url=other)
    cache_command("export", tmp_path / "bundle", env={"TILEFWK_DB": other})
    tune()
    cache_command("import", tmp_path / "bundle")
    assert_no_claim(export)


@pytest.mark.parametrize(
    ("options", "is_unchecked"),
    [
        ({"measure": fast}, True),
        ({"measure": fast, "check": lambda request: True}, False),
        ({"measure": lambda request: f"correct: yes\ntime_us: {fast(request)}"}, False),
    ],
)
def test_every_view_says_if_no_output_was_checked(export, tmp_path, options, is_unchecked):
    report = tune(**options)
    said, (_,) = export()
    path = tmp_path / "workload.json"
    views = [said, json.dumps(report.to_json()), run("replay", path).stdout]
    views += [run("explain", report.kernels[0].hash).stdout]
    views += [run("export", path, "--format", form).stdout for form in ("json", "header", "triton")]
    views += [json.dumps(run_json("explain", path))]
    assert [UNCHECKED in " ".join(each.lower().split()) for each in views] == [is_unchecked] * 8
