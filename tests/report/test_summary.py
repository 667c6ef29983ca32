"""The table that `tune`, `replay` and `estimate` print."""

import re
import shlex
from dataclasses import replace

import pytest

import tilefwk
from support.cli import ADD, GRAPH, MATMUL, run, run_json, write_ops
from support.reference import ROOT, shared
from tilefwk.report.summary import summary

SKINNY = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}
PINNED = ADD | {"tiling": {"block_dim": 2}}


def test_a_narrow_terminal_loses_columns_and_splits_no_word(tmp_path):
    path = write_ops(tmp_path, [PINNED, MATMUL | {"measured_us": 12, "n": 151936}])
    wide, narrow = (run("estimate", path, env={"COLUMNS": n}).stdout for n in ("160", "72"))
    assert "range" in wide.splitlines()[1]
    assert "range" not in narrow.splitlines()[1]
    assert "200x151936x640" in narrow
    assert max(map(len, narrow.partition("Next:")[0].splitlines())) <= 72


def test_nothing_is_called_tuned_that_was_not(tmp_path):
    printed = run("estimate", write_ops(tmp_path, [PINNED, GRAPH]), "--top", 0).stdout
    assert " pinned " in next(line for line in printed.splitlines()[1:] if "Add" in line)
    assert "pinned: at the tiling that the workload pins" in printed
    assert "tuned" not in printed.partition("Next:")[0]


def test_a_profiled_time_under_the_roofline_is_pointed_out(tmp_path):
    for measured_us, is_noted in (0.01, True), (50, False):
        path = write_ops(tmp_path, [MATMUL | {"measured_us": measured_us}])
        assert ("under the roofline" in run("estimate", path).stdout) == is_noted


def test_a_large_gain_is_doubted_and_the_vendors_share_of_it_is_named(tmp_path):
    indexer = {"kind": "sparse_indexer_grad", "dtype": "bf16", "layout": "BSND", "sparse_mode": 3}
    indexer |= {"q_lens": 2048, "kv_lens": 512, "q_heads": 8, "head_dim": 128, "topk": 512}
    printed = run("tune", write_ops(tmp_path, [indexer]), "--direct", "--top", 0).stdout
    assert "rare on real chips" in printed
    assert "Over the vendor's best, that is 1." in printed
    assert "rare on real chips" not in run("tune", write_ops(tmp_path, [MATMUL]), "--direct").stdout


def test_a_gain_that_no_stock_server_gets_does_not_lead():
    path = shared("cases/serving/only_own_kernel.yaml")
    report = run_json("tune", path, "--direct")
    (step,) = report["steps"]
    assert (report["stock_gain"], step["stock_gain"], step["gain"] > 1.1) == (1, 1, True)
    lines = run("tune", path, "--direct").stdout.splitlines()
    assert lines[-3].startswith("Step decode, simulated: 1.00x stock, 1.1")
    assert lines[-1].startswith("Verdict: a stock server has nothing to apply")


def test_shares_are_of_a_step_unless_the_steps_make_a_run(tmp_path):
    ops = [SKINNY | {"step": "short"}, SKINNY | {"step": "long"}, MATMUL | {"step": "long"}]
    workload = tilefwk.load(write_ops(tmp_path, ops))
    for is_run in (False, True):
        report = tilefwk.tune(replace(workload, is_run=is_run), direct=True, trials=0)
        (bank,) = (each for each in report.advice if each.topic == "bank")
        whole = report if is_run else report.steps[0]
        assert bank.step == ("" if is_run else "short")
        assert bank.share == pytest.approx(bank.saves_us / whole.default_us)
        assert bank.share == pytest.approx(1 - 1 / whole.stock_gain)
        lines = [line for line in summary(report) if isinstance(line, str)]
        assert any(line.startswith("Total") for line in lines) == is_run


@pytest.mark.parametrize("example", ["transformer-block.yaml", "kernel_details.csv"])
@pytest.mark.parametrize("columns", ["80", "120"])
def test_a_tune_fits_one_screen_and_ends_with_its_verdict(example, columns):
    words = ["tune", f"examples/{example}", "--soc", "910B2", "--direct", "--trials", 0]
    printed = run(*words, cwd=ROOT, env={"COLUMNS": columns, "LINES": "24"}).stdout
    assert sum(-(-len(line) // int(columns)) or 1 for line in printed.splitlines()) < 24
    assert re.search(r"\nVerdict: .*(\n  .*)?\n$", printed)
    assert not re.search("AUTOFUSE_DFX_FLAGS|No bank reaches", printed)
    assert "bank reaches it" in run(*words, "--top", 0, cwd=ROOT).stdout


def test_the_demo_fits_one_screen():
    lines = run("demo", "--direct").stdout.splitlines()
    assert len(lines) < 24
    assert lines[-1].startswith("Verdict: correct")


def test_the_printed_commands_work_for_a_name_that_starts_with_a_dash(tmp_path):
    write_ops(tmp_path, [SKINNY], name="-w.json")
    printed = run("tune", "--direct", "--", "-w.json", cwd=tmp_path).stdout
    commands = re.findall(r"(?:\$|Next:) tilefwk (.*)", printed)
    assert len(commands) == 2
    for command in commands:
        run(*shlex.split(command), cwd=tmp_path)
