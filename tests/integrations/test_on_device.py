"""`tune --on-device`: the real harness, with CPU torch and a stand-in for torch_npu."""

import json
import logging

import pytest
from typer.testing import CliRunner

import tilefwk
from support.cli import only_line, run, write_ops
from support.devices import CUSTOM
from support.formats import FIXTURES, restore_store
from tilefwk.cli.main import build_app
from tilefwk.dashboard.kernel import read_kernel
from tilefwk.kinds.bank_file import bank_path, read_bank
from tilefwk.kinds.target import Target
from tilefwk.storage.database import Database
from tilefwk.tuning.calibrate.observations import _in_store

SOC, TAG = "910B3", "stand-in+cann-unknown+torch_npu-0.0"
PRODUCT = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 1024, "l2": "warm"}
PRODUCT |= {"name": "router", "operator": "MatMulV3"}
BATCH = {"kind": "attention", "layout": "TND", "q_heads": 8, "kv_heads": 4, "head_dim": 16}
BATCH |= {"page_size": 128, "sparse_mode": 3, "q_lens": [1] * 14 + [20], "name": "batch"}
BATCH |= {"kv_lens": [4000, 130, 100, 100, 100] * 3}
ADD = {"kind": "vector", "op": "Add", "dtype": "fp16", "inputs": [[96, 700], [96, 700]]}
NORM = {"kind": "vector", "op": "RmsNorm", "dtype": "bf16", "inputs": [[8, 512], [512]]}


def workload_of(*ops, soc=SOC):
    return tilefwk.make_workload([tilefwk.make_op(**fields) for fields in ops], soc)


def tune(*ops, soc=SOC, **options):
    usual = {"direct": True, "trials": 0, "on_device": True}
    usual |= {"measure_candidates": 1, "measure_repeats": 1}
    return tilefwk.tune(workload_of(*ops, soc=soc), **usual | options)


def command(*arguments):
    """In this process, where the harness is the forking one."""
    return CliRunner().invoke(build_app(arguments[0]), list(map(str, arguments)))


def exported(folder, *options):
    path = write_ops(folder, [PRODUCT], SOC)
    said = command("export", path, "--format", "bank", "-o", folder / "bank", *options).stdout
    return said, read_bank(bank_path(folder / "bank", workload_of(PRODUCT).chip))


def proof(folder, *options):
    done = command("prove-bank", folder / "bank", "--json", "--measure-repeats", 1, *options)
    return done.exit_code, json.loads(done.stdout)["records"]


def test_a_product_goes_from_a_tune_to_a_proven_bank(npu, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TUNE_BANK_PATH", "/the/users/own")
    report = tune(PRODUCT)
    (kernel,), runs = report.kernels, npu.runs
    assert (kernel.timing, kernel.route) == ("measured", "bank")
    assert (kernel.default_us, kernel.time_us) == pytest.approx((1000, 800))
    assert [(each["records"], each["is_canary"]) for each in runs[:3]] == [(0, 0), (1, 1), (1, 0)]
    assert runs[2]["knowledge"] == kernel.knowledge
    assert len({each["pid"] for each in runs}) == len(runs) == report.device.runs == 13
    assert all(each["least"] < 0 for each in runs)
    assert report.device.toolchain == TAG
    assert all("no time is an NPU's" in each for each in (report.warnings[-1], kernel.apply_note))
    assert tune(PRODUCT).evaluations == 0

    with caplog.at_level(logging.WARNING):
        exported(tmp_path)
    assert f"under the toolchain tag {TAG!r} are not served" in caplog.text
    said, (record,) = exported(tmp_path, "--toolchain", TAG)
    assert "1.25x, measured" in said and "tilefwk prove-bank" in said
    assert record.knowledge == kernel.knowledge
    code, (proven,) = proof(tmp_path, tmp_path / "workload.json")
    assert (code, proven["name"], proven["verdict"]) == (0, "router", "faster")
    assert (proven["took_effect"], proven["is_right"]) == (True, True)
    assert proven["gain"] == pytest.approx(1.25)


def test_an_ignored_bank_costs_two_runs_and_the_route(npu, tmp_path):
    assert tilefwk.tune(workload_of(PRODUCT), direct=True, trials=0).kernels[0].route == "bank"
    npu.behaves(bank="ignored")
    report = tune(PRODUCT, measure_candidates=6, measure_repeats=3)
    assert report.device.runs == 2
    assert "the bank is not read" in report.device.failures[0].reason
    assert tune(PRODUCT, measure_candidates=6, measure_repeats=3).evaluations == 0
    for tag in (TAG, "", "another"):
        (kernel,) = tilefwk.replay(workload_of(PRODUCT), toolchain=tag, strict=True).kernels
        assert (kernel.apply, kernel.gain) == ("none", 1)
        assert kernel.apply_note.startswith("No bank reaches it")
        said, records = exported(tmp_path, "--toolchain", tag)
        assert not records and "the bank is not read" in said
    with Database() as database:
        assert len([*_in_store(database, Target(workload_of(PRODUCT).chip, toolchain=TAG))]) == 1

    npu.behaves()
    assert tune(PRODUCT, retry_failed=True).kernels[0].route == "bank"
    assert tilefwk.replay(workload_of(PRODUCT)).kernels[0].route == "bank"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "wrong result (1 of 122,880 elements differ"),
        ("unwritten", "wrong result (40 of 122,880 elements were not written"),
    ],
)
def test_a_record_with_wrong_numbers_is_never_exported(npu, tmp_path, fault, reason):
    npu.behaves(fault=fault)
    report = tune(PRODUCT)
    (failure,) = report.device.failures
    assert failure.reason.startswith(reason)
    assert report.kernels[0].route == "none"
    assert not exported(tmp_path, "--toolchain", TAG)[1]
    assert tilefwk.replay(workload_of(PRODUCT)).kernels[0].tiling != failure.tiling


def test_the_dashboard_shows_no_route_for_an_ignored_bank(npu):
    assumed = PRODUCT | {"operator": "", "k": 16384}
    (simulated,) = tilefwk.tune(workload_of(assumed), direct=True, trials=0).kernels
    with Database() as database:
        assert read_kernel(database, simulated.hash, None).result.route == "bank"
        npu.behaves(bank="ignored")
        tune(assumed)
        assert read_kernel(database, simulated.hash, None).result.route == "none"


def test_a_canary_that_could_not_show_condemns_no_bank(npu):
    npu.behaves(bank="ignored")
    report = tune(PRODUCT | {"m": 15, "n": 13, "k": 32})
    assert not report.device.failures
    assert report.kernels[0].apply_note.startswith("A bank reaches it")


def test_a_crash_costs_only_that_record(npu_in_new_processes, tmp_path):
    npu_in_new_processes.behaves(fault="crash")
    options = ["--direct", "--trials", 0, "--measure-candidates", 1, "--measure-repeats", 1]
    said = run("tune", write_ops(tmp_path, [PRODUCT], SOC), "--on-device", *options).stdout
    assert "3 new runs" in said and "died (Killed)" in said
    assert f"--toolchain {TAG}" in said.partition("Next:")[2]


def test_a_hang_ends_at_the_time_limit(npu):
    npu.behaves(fault="hang")
    report = tune(PRODUCT, measure_timeout=8)
    assert [each.reason for each in report.device.failures] == ["timed out after 8 s"]
    assert (report.kernels[0].timing, report.kernels[0].route) == ("measured", "none")


@pytest.mark.parametrize(
    "fields",
    [
        {"trans_a": True, "dtype": "fp32", "k": 1000},
        {"trans_b": True, "weight_format": "FRACTAL_NZ", "dtype": "bf16", "m": 3070},
        {"bias": True, "l2": "cold"},
    ],
)
def test_operands_have_the_types_and_strides_of_the_records_key(npu, fields):
    npu.behaves(fault="wrong")
    report = tune(PRODUCT | fields)
    assert [each["is_canary"] for each in npu.runs] == [False, True, False]
    assert report.device.failures[0].reason.startswith("wrong result (1 of")


def test_attention_is_timed_in_both_orders(npu):
    report = tune(BATCH, measure_candidates=None)
    (kernel,) = report.kernels
    assert (kernel.timing, kernel.route, report.device.runs) == ("measured", "order", 12)
    lengths = [BATCH["kv_lens"][each] for each in kernel.order]
    assert kernel.default_us == pytest.approx(12_000)
    assert kernel.time_us == pytest.approx(max(sum(lengths[seat::5]) for seat in range(5)))
    assert tilefwk.replay(workload_of(BATCH), toolchain=TAG).kernels[0].order == kernel.order


@pytest.mark.parametrize(("behaviour", "failures"), [("balances", 0), ("mixes", 1)])
def test_an_order_that_gains_nothing_or_changes_the_output_is_dropped(npu, behaviour, failures):
    npu.behaves(attention=behaviour)
    report = tune(BATCH)
    assert (report.kernels[0].timing, report.kernels[0].order) == ("measured", None)
    assert ["given order" in each.reason for each in report.device.failures] == [True] * failures


def test_vector_operators_are_timed_as_they_are_and_the_rest_costs_no_run(npu):
    unreached = {
        "runs as MatMulV2": PRODUCT | {"operator": "MatMulV2", "name": "old"},
        "only single": PRODUCT | {"dtype": "int8", "name": "quantised"},
        "only in TND": BATCH | {"layout": "BSND", "name": "padded"},
        "no order": BATCH | {"kv_lens": 100, "q_lens": 1, "batch": 30, "name": "even"},
        "mask of sparse_mode 1": BATCH | {"sparse_mode": 1, "name": "full"},
        "up to 512": BATCH | {"page_size": 1024, "name": "long pages"},
        "multiple of 16": BATCH | {"page_size": 24, "name": "odd pages"},
        "65,535": BATCH | {"q_heads": 128, "kv_heads": 128, "head_dim": 512, "name": "wide"},
        "ApplyMomentum": ADD | {"op": "ApplyMomentum", "inputs": [[9]] * 3, "name": "step"},
        "custom kernel": CUSTOM,
    }
    report = tune(ADD, NORM, *unreached.values(), measure_repeats=2, toolchain="mine")
    assert sorted(each["function"] for each in npu.runs) == ["add"] * 2 + ["npu_rms_norm"] * 2
    for reason, op in unreached.items():
        assert reason in report.device.unmeasured[op["name"]]
    for kernel in report.kernels[:2]:
        assert (kernel.timing, kernel.gain, kernel.time_us) == ("measured", 1, pytest.approx(50))
        assert "as it is" in kernel.apply_note
    with Database() as database:
        assert len([*_in_store(database, Target(workload_of(ADD).chip, toolchain="mine"))]) == 2


@pytest.mark.parametrize("l2", ["cold", "warm"])
@pytest.mark.parametrize("host_us", [90, 700])
def test_a_slow_host_does_not_count_in_the_time(npu, l2, host_us):
    npu.behaves(host_us=host_us)
    assert tune(NORM | {"l2": l2}).kernels[0].time_us == pytest.approx(50)


def test_a_host_too_slow_to_hide_gives_no_time(npu):
    npu.behaves(host_us=20_000)
    report = tune(NORM)
    assert report.timing == "simulated"
    assert "host launches too slowly" in report.device.failures[0].reason


def test_a_winner_of_the_users_own_command_stays(npu):
    def own_us(request):
        return 100 if request["is_default"] else 50

    tune(ADD, on_device=False, measure=own_us, toolchain="mine")
    report = tune(ADD, toolchain="mine")
    assert (report.kernels[0].gain, report.device.runs) == (2, 0)
    assert "keeps the winner" in report.device.unmeasured[report.kernels[0].name]


def test_a_broken_device_hands_its_kernels_over(npu):
    npu.behaves(broken=[0])
    report = tune(ADD, NORM, device=[0, 1])
    assert report.timing == "measured"
    assert [each["device"] for each in npu.runs] == [1, 1]


@pytest.mark.parametrize(
    ("device", "options", "message"),
    [
        ({"devices": 0}, {}, "torch_npu finds no device"),
        ({}, {"device": "0,2"}, "there is no device 2"),
        ({}, {"device": "npu:0"}, "no device's number"),
        ({}, {"soc": "910B2"}, "give --soc Ascend910B3"),
        ({}, {"measure": "true"}, "times and checks by itself"),
        ({}, {"measure_budget": 12}, "give at least 13"),
    ],
)
def test_what_is_amiss_is_said_before_any_work(npu, device, options, message):
    npu.behaves(**device)
    with pytest.raises(tilefwk.InputError, match=message):
        tune(PRODUCT, **options)
    assert tilefwk.replay(workload_of(PRODUCT, soc=options.get("soc", SOC))).missed


def test_without_torch_npu_it_says_so(tmp_path):
    done = run("tune", write_ops(tmp_path, [PRODUCT], SOC), "--on-device", code=2)
    assert "it needs torch_npu" in only_line(done.stderr)


def test_the_tag_has_the_version_of_cann(npu, tmp_path, monkeypatch):
    (tmp_path / "aarch64-linux").mkdir()
    info = "package_name=Ascend-cann-toolkit\nversion=8.3.RC1\ninnerversion=V100\n"
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text(info)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert tune(ADD).device.toolchain == "stand-in+cann-8.3.RC1+torch_npu-0.0"


def test_schedules_measure_on_the_device(npu, tmp_path):
    from tilefwk.schedules.definitions import read_schedule
    from tilefwk.schedules.jobs import run_schedule

    tilefwk.replay(workload_of(ADD, PRODUCT | {"operator": "MatMulV2"}))
    tilefwk.replay(workload_of(ADD, soc="910B2"))
    options = ["--every", "1h", "--on-device", "--trials", 0, "--measure-repeats", 1]
    assert not command("schedule", "add", "queue", "misses", *options).exit_code
    summary = run_schedule(read_schedule("queue"))
    assert sorted(row["outcome"] for row in summary.rows) == [
        "needs the chip Ascend910B2",
        *["tuned"] * 2,
    ]
    assert "Device runs: 1 of" in summary.headline
    assert tilefwk.replay(workload_of(ADD)).timing == "measured"

    path = write_ops(tmp_path, [NORM], SOC)
    assert not command("schedule", "add", "file", "tune", path, *options).exit_code
    assert run_schedule(read_schedule("file")).rows[0]["timing"] == "measured"
    assert tilefwk.replay(workload_of(NORM), toolchain=TAG).timing == "measured"


@pytest.fixture
def bank_file(tmp_path):
    tilefwk.tune(workload_of(PRODUCT), direct=True, trials=0)
    exported(tmp_path)
    return bank_path(tmp_path / "bank", workload_of(PRODUCT).chip)


@pytest.mark.parametrize(
    ("device", "verdict", "took_effect", "is_right"),
    [
        ({"bank": "ignored"}, "ignored", False, True),
        ({"fault": "unwritten"}, "wrong", True, False),
        ({"broken": [0]}, "not run", None, None),
    ],
)
def test_a_proof_can_fail(npu, tmp_path, bank_file, device, verdict, took_effect, is_right):
    npu.behaves(**device)
    code, (record,) = proof(tmp_path)
    assert (code, record["verdict"], record["gain"]) == (1, verdict, None)
    assert (record["took_effect"], record["is_right"]) == (took_effect, is_right)


@pytest.mark.parametrize(
    ("device", "verdict"),
    [
        ({"record_us": 800}, "faster"),
        ({"record_us": 985}, "tie"),
        ({"record_us": 1300}, "slower"),
        ({"record_us": 900, "noise": 0.5}, "unsteady"),
    ],
)
def test_a_proof_and_a_tune_judge_a_record_alike(npu, tmp_path, bank_file, device, verdict):
    npu.behaves(**device)
    assert proof(tmp_path)[1][0]["verdict"] == verdict
    assert (tune(PRODUCT, toolchain="own").kernels[0].route == "bank") == (verdict == "faster")


@pytest.mark.parametrize("device", [{"fault": "wrong"}, {"record_us": 1300}], ids=str)
def test_what_a_proof_refutes_leaves_the_bank(npu, tmp_path, bank_file, device):
    npu.behaves(**device)
    assert proof(tmp_path)[0] == 1
    said, records = exported(tmp_path)
    assert not records and "is removed" in said
    assert tilefwk.replay(workload_of(PRODUCT)).gain == 1


def test_a_proof_upgrades_an_old_store_keeps_a_copy_and_stores_its_finding(
    npu, tmp_path, bank_file, monkeypatch, caplog
):
    monkeypatch.setenv("TILEFWK_DB", url := f"sqlite:///{tmp_path}/old.db")
    restore_store(FIXTURES / "format-0002-measured", url)
    npu.behaves(fault="wrong")
    assert proof(tmp_path)[0] == 1
    assert "upgraded from format 2 to 3" in caplog.text
    assert (tmp_path / "old.db.format-2.bak").exists()
    assert tilefwk.tune(workload_of(PRODUCT), direct=True, trials=0).kernels[0].is_refuted


def test_a_proof_runs_the_file_as_it_is(npu, tmp_path, bank_file):
    record = json.loads(line := bank_file.read_text())
    record["knowledge"] |= {"singleCoreK": 1008, "tilingEnable": 0}
    bank_file.write_text(json.dumps(record))
    said = command("prove-bank", tmp_path / "bank").stdout
    assert "WRONG" in said and "tilefwk would not write it" in said
    for text, problem in ((line + "\n", "blank line"), (line * 2, "same key"), ("", "no records")):
        bank_file.write_text(text)
        assert problem in str(command("prove-bank", tmp_path / "bank").exception)
