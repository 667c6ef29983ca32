"""The ranked actions of `explain`."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefwk
from support.cli import ATTENTION, GRAPH, MATMUL, run, run_json, write_ops
from support.profiles import csv_text, row, step
from support.reference import shared
from tilefwk.kinds.target import Target
from tilefwk.report.listing import list_kernels
from tilefwk.report.overview import advice_on
from tilefwk.storage.database import Database

SKINNY = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}
RAGGED = {"kind": "attention", "q_heads": 28, "kv_heads": 4, "head_dim": 128, "page_size": 128}
RAGGED |= {"q_lens": 1, "kv_lens": [24000, *[1500] * 5] * 6, "sparse_mode": 3, "layout": "TND"}


def advice_of(path, soc="910B2"):
    workload = tilefwk.load(path, soc)
    target = Target(workload.chip)
    with Database(read_only=True) as database:
        return advice_on(workload, target, list_kernels(workload, target, database))


def in_a_row(tmp_path, *launches):
    """Each is (type, inputs, outputs, duration, unit, cells), and starts as the last ends."""
    rows, start_us = [], 0.125
    for op_type, inputs, outputs, duration_us, unit, cells in launches:
        rows.append(row(op_type, inputs, outputs, start_us, float(duration_us), unit, **cells))
        start_us += duration_us
    (tmp_path / "profile.csv").write_text(csv_text(rows))
    return tmp_path / "profile.csv"


VECTOR, SHAPE = "AI_VECTOR_CORE", "4096,1024"
CASES = {
    "ai-cpu": [("Cumsum", SHAPE, SHAPE, 900, "AI_CPU", {})],
    "conversions": [("Transpose", f"{SHAPE};2", "1024,4096", 900, VECTOR, {})],
    "fusion": [(name, SHAPE, SHAPE, 12, VECTOR, {}) for name in ("Exp", "Sigmoid", "Sqrt")],
    "idle-cores": [("Sigmoid", SHAPE, SHAPE, 900, VECTOR, {"Block Dim": "2"})],
    "alignment": [("MatMulV2", "4096,1001;1001,512", "4096,512", 900, "AI_CORE", {})],
    "roofline": [("MatMulV2", "4096,1024;1024,512", "4096,512", 900, "AI_CORE", {})],
}


@pytest.mark.parametrize("topic", CASES)
def test_each_cause_is_named_with_its_kernels_as_a_bound(tmp_path, topic):
    first, *_ = advice_of(in_a_row(tmp_path, *CASES[topic]))
    assert (first.topic, first.basis) == (topic, "bound")
    assert first.kernels
    assert first.saves_us > 0.6 * sum(each[3] for each in CASES[topic])


def test_a_kernel_that_runs_beside_a_longer_one_saves_nothing():
    shapes = {"x": [4096, 100], "a": [2048, 4096], "b": [4096, 4096]}
    inputs = {name: {"shape": shape, "dtype": "fp32"} for name, shape in shapes.items()}
    short = {"name": "s", "op": "ReduceSum", "inputs": ["x"], "axis": 1}
    long = {"name": "y", "op": "MatMul", "inputs": ["a", "b"]}

    def advised_and_saved_us(*nodes):
        outputs = [node["name"] for node in nodes]
        graph = tilefwk.make_op(kind="graph", inputs=inputs, nodes=nodes, outputs=outputs)
        report = tilefwk.tune(tilefwk.make_workload([graph], "910B2"), direct=True, trials=0)
        alone = report.kernels[0].children[0]
        assert (alone.route, alone.default_us - alone.time_us > 1) == ("flags", True)
        gains_us = [each.saves_us for each in report.advice if each.basis != "bound"]
        return sum(gains_us), report.default_us - report.time_us

    for nodes in ([short], [short, long]):
        advised_us, saved_us = advised_and_saved_us(*nodes)
        assert advised_us == pytest.approx(saved_us, abs=0.5)


def test_waiting_is_what_the_timeline_shows(tmp_path):
    hidden = row("Cumsum", SHAPE, SHAPE, 100.125, 500.0, "AI_CPU")  # beside the matmul
    (tmp_path / "profile.csv").write_text(csv_text([*step(), hidden]))
    saved = {each.topic: each.saves_us for each in advice_of(tmp_path / "profile.csv")}
    assert (saved["communication"], saved["idle"]) == pytest.approx((100, 100))
    assert "ai-cpu" not in saved


@settings(max_examples=15)
@given(st.lists(st.sampled_from([each for case in CASES.values() for each in case]), min_size=1))
def test_no_time_is_counted_twice(tmp_path, launches):
    advice = advice_of(in_a_row(tmp_path, *launches))
    savings = [each.saves_us for each in advice]
    assert savings == sorted(savings, reverse=True)
    assert sum(savings) <= sum(each[3] for each in launches) + 1e-6


def test_a_real_training_step_starts_with_its_communication():
    p01 = shared("data/profiles/p01_llm_train_cann83_kernel_details.csv")
    explained = run_json("explain", p01, "--soc", "910B4")
    first, *others = explained["advice"]
    assert "communication" in first["action"]
    assert first["saves_us"] == explained["wall_clock"]["exposed_communication_us"]
    assert len(others) >= 3
    assert sum(each["share"] for each in explained["advice"]) < 1


def test_our_own_gains_come_with_commands_that_run(tmp_path):
    path = write_ops(tmp_path, [SKINNY, RAGGED, GRAPH], "910B3", name="two words.json")
    tuned = run_json("tune", path, "--direct")
    by_topic = {each["topic"]: each for each in tuned["advice"]}
    assert tuned["advice"] == run_json("explain", path)["advice"]
    for route, kernel in zip(("bank", "order"), tuned["kernels"], strict=False):
        assert by_topic[route]["basis"] == "simulated"
        assert by_topic[route]["saves_us"] == pytest.approx(
            kernel["default_us"] - kernel["time_us"]
        )
    run(*shlex.split(by_topic["bank"]["command"])[1:], cwd=tmp_path)
    assert list((tmp_path / "bank").rglob("*.json"))
    shown = run("explain", path.name, cwd=tmp_path).stdout
    assert "tilefwk export 'two words.json'" in shown
    assert any("already count" in each["evidence"] for each in tuned["advice"])
    assert all("at most" in line for line in shown.splitlines() if "a bound" in line)


def test_a_borrowed_tiling_is_to_be_tuned_before_it_is_exported(tmp_path):
    tilefwk.tune(tilefwk.load(write_ops(tmp_path, [SKINNY], "910B3")), direct=True, trials=0)
    path = write_ops(tmp_path, [SKINNY | {"m": 3056}], "910B3")
    for wanted in ("tune", "export"):
        (advice,) = (each for each in advice_of(path, "910B3") if each.topic == "bank")
        words = shlex.split(advice.command)[1:]
        assert words[0] == wanted
        run(*words, *["--direct"] * (wanted == "tune"), cwd=tmp_path)
    assert list((tmp_path / "bank").rglob("*.json"))


def test_a_measured_gain_is_kept_apart_from_simulated_ones(tmp_path):
    workload = tilefwk.load(write_ops(tmp_path, [MATMUL | {"count": 3}, ATTENTION]))
    reply = lambda run: 1000 if run["is_default"] else 500  # noqa: E731
    report = tilefwk.tune(workload, direct=True, trials=0, measure=reply)
    measured = [each for each in report.advice if each.basis == "measured"]
    assert sum(each.saves_us for each in measured) == 4 * 500


def test_a_gain_that_a_warm_l2_explains_is_advised_and_explained_with_its_warning(tmp_path):
    path = write_ops(tmp_path, [SKINNY | {"l2": "cold"}])
    reply = lambda run: 1000 if run["is_default"] else 30  # noqa: E731
    tilefwk.tune(tilefwk.load(path), direct=True, trials=0, measure=reply)
    explained = run_json("explain", path)
    assert "under the roofline" in explained["advice"][0]["evidence"]
    assert "under the roofline" in explained["reasons"][-1]


def test_the_advised_explanation_repeats_what_the_profile_measured(tmp_path):
    first, *_ = advice_of(in_a_row(tmp_path, *CASES["roofline"]))
    reason = run_json(*shlex.split(first.command)[1:])["reasons"][-1]
    assert "900.00 us, with aic_mac busy for 50%" in reason


def test_no_cause_is_claimed_on_weak_evidence(tmp_path):
    seldom_busy = {"aiv_vec_time(us)": "90", "aiv_mte2_time(us)": "9"}
    update = ("ApplyAdamW", f"{SHAPE};{SHAPE}", f"{SHAPE};{SHAPE}", 900, VECTOR, {})
    path = in_a_row(
        tmp_path, update, update, ("Sigmoid", "64,64", "64,64", 900, VECTOR, seldom_busy)
    )
    by_topic = {each.topic: each for each in advice_of(path)}
    assert "fusion" not in by_topic
    assert "no pipe bounds it" in by_topic["roofline"].evidence


def test_kernels_that_run_at_once_share_that_time(tmp_path):
    starts_us = {"Sigmoid": 0.125, "Exp": 400.125, "Sqrt": 2000.125}
    rows = [
        row(name, SHAPE, SHAPE, start_us, 800.0, **{"Stream ID": name})
        for name, start_us in starts_us.items()
    ]
    (tmp_path / "profile.csv").write_text(csv_text(rows))
    advice = advice_of(tmp_path / "profile.csv")
    saved = {each.action.split()[1]: each.saves_us for each in advice}
    assert [saved["Sigmoid"], saved["Exp"]] == pytest.approx([0.75 * saved["Sqrt"]] * 2)
    assert sum(each.share for each in advice) < 1


def test_a_workload_is_compared_with_a_later_workload(tmp_path):
    cast = {"kind": "vector", "op": "Cast", "dtype": "fp16", "out_dtype": "fp32"}
    (first,) = advice_of(write_ops(tmp_path, [cast | {"inputs": [[4096, 4096]]}], name="w.json"))
    assert " AFTER.json " in first.command
