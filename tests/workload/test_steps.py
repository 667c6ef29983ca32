import json

import pytest

import tilefwk
from support.reference import ROOT
from tilefwk.report.summary import summary
from tilefwk.workload import ServingShape, load, workload_from_model, write_workload

MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 16, "n": 256, "k": 512}


def test_each_step_has_its_own_times_and_no_key_of_its_own(tmp_path):
    ops = [MATMUL | {"step": "decode", "count": 3}, MATMUL | {"step": 7}, MATMUL]
    ops.append(MATMUL | {"step": "decode"})
    (tmp_path / "in.json").write_text(json.dumps({"soc": "910B2", "ops": ops}))
    write_workload(load(tmp_path / "in.json"), tmp_path / "out.yaml")
    report = tilefwk.estimate(load(tmp_path / "out.yaml"))
    launch_us = report.kernels[0].default_us
    assert len({kernel.hash for kernel in report.kernels}) == 1
    assert [(s["name"], s["default_us"], s["time_us"]) for s in report.to_json()["steps"]] == [
        ("decode", pytest.approx(4 * launch_us), pytest.approx(4 * launch_us)),
        ("7", launch_us, launch_us),
    ]
    lines = [line for line in summary(report, top=1) if isinstance(line, str)]
    assert sum(line.startswith(("Step decode, simulated", "Step 7,")) for line in lines) == 2


def test_a_log_that_counts_its_steps_still_merges(tmp_path):
    lines = [json.dumps(MATMUL | {"step": step}) for step in (1, 2, "three")]
    (tmp_path / "log").write_text("\n".join(lines))
    assert [(op.count, op.step) for op in load(tmp_path / "log", "A3").ops] == [(3, "")]


def test_a_models_step_attends_to_one_context():
    serving = ServingShape(batch_sizes=(4,), context_lengths=(512, 2048))
    ops = workload_from_model(ROOT / "examples" / "qwen3-32b.json", "A3", serving).ops
    assert [(op.step, op.kv_lens) for op in ops if op.kind == "attention"] == [
        ("prefill 512", 512),
        ("prefill 2048", 2048),
        ("decode b4 kv512", 512),
        ("decode b4 kv2048", 2048),
    ]
    assert [op.step for op in ops].count("decode b4 kv512") == len(ops) // 4
