"""A profile's durations refute advice, and flags take effect as they are exported."""

import json
import os
import subprocess

import pytest

import tilefwk
from support.cli import write_ops
from tilefwk.base.errors import InputError
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.target import Target
from tilefwk.report.export.shell import flags_file
from tilefwk.report.summary import summary
from tilefwk.report.text import gain_text
from tilefwk.serving.plans.results import FlagStudy

SUM = {"kind": "vector", "op": "ReduceSum", "dtype": "fp32", "inputs": [[4096, 100]], "axis": 1}


def tuned(measured_us):
    workload = tilefwk.make_workload([tilefwk.make_op(**SUM, measured_us=measured_us)], "910B2")
    return tilefwk.tune(workload, direct=True, trials=0)


def test_a_winner_that_is_clearly_slower_than_the_profile_has_no_route():
    (free,) = tuned(None).kernels
    assert free.route == tuned(free.time_us / 1.24).kernels[0].route == "flags"
    report = tuned(free.time_us / 1.26)
    (refuted,) = report.kernels
    assert (refuted.apply, refuted.route, refuted.saved_us) == ("none", "none", 0)
    assert (gain_text(free), gain_text(refuted)) == (f"{free.gain:.2f}x", "refuted")
    assert (report.gain, report.stock_gain, report.time_us) == (1, 1, report.default_us)
    assert "1.26 times" in report.to_json()["kernels"][0]["apply_note"]
    lines = [each for each in summary(report, top=0) if isinstance(each, str)]
    assert "1.26 times" in " ".join(" ".join(lines).split())


def test_a_simulated_gain_saves_no_larger_share_of_a_profiled_time():
    (free,) = tuned(None).kernels
    (advice,) = (each for each in tuned(free.time_us).advice if each.topic == "flags")
    assert advice.share == pytest.approx(1 - 1 / free.gain)
    (advice,) = (each for each in tuned(2 * free.default_us).advice if each.topic == "flags")
    assert advice.saves_us == pytest.approx(free.saved_us)


def test_every_export_marks_a_refuted_tiling(command, tmp_path):
    path = write_ops(tmp_path, [SUM | {"measured_us": tuned(None).time_us / 2}])
    (entry,) = json.loads(command("export", path))["buckets"][0]["entries"]
    assert (entry["is_refuted"], entry["is_tie"], entry["apply"]) == (True, False, "none")
    marks = {"triton": "'is_refuted': True", "pypto": "'is_refuted': True", "header": ", true},"}
    for form, mark in (marks | {"csv": '"none",True,'}).items():
        assert mark in command("export", path, "--format", form), form
    assert "'config': None" in command("export", path, "--format", "triton")
    with pytest.raises(InputError, match="is refuted"):
        command("export", path, "--format", "autofuse", "--layout", "block_dim")


def test_the_kernels_of_a_refuted_graph_are_exported_as_refuted(command, tmp_path):
    node = {"name": "s", "op": "ReduceSum", "inputs": ["x"], "axis": 1}
    inputs = {"x": {"shape": [4096, 100], "dtype": "fp32"}}
    graph = {"kind": "graph", "inputs": inputs, "nodes": [node], "outputs": ["s"]}
    for measured_us, expected in ((None, (False, "flags")), (2.0, (True, "none"))):
        path = write_ops(tmp_path, [graph | {"measured_us": measured_us}])
        tilefwk.tune(tilefwk.load(path), direct=True, trials=0)
        (entry,) = json.loads(command("export", path))["buckets"][0]["entries"]
        assert (entry["is_refuted"], entry["apply"]) == expected


def test_only_a_baseline_far_under_the_profile_gets_a_warning():
    default_us = tuned(None).default_us
    assert not tuned(1.9 * default_us).warnings
    assert "ReduceSum fp32 4096x100: the default" in tuned(4 * default_us).warnings[0]


def sourced(tmp_path, shell, ops, **environment):
    study = FlagStudy("--att_accuracy_level=0", 2.0, 1.0, 1, 1)
    ops = [tilefwk.make_op(**op) for op in ops]
    (tmp_path / "flags.sh").write_text(flags_file(study, ops, Target(find_chip("910B2"))))
    script = "set -eu; . ./flags.sh; . ./flags.sh; printenv AUTOFUSE_FLAGS AUTOFUSE_DFX_FLAGS"
    environment["PATH"] = os.environ["PATH"]
    done = subprocess.run(
        [shell, "-c", script],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return *done.stdout.splitlines(), done.stderr


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_the_flags_file_switches_autofuse_on_and_keeps_other_flags(tmp_path, shell):
    add = {"kind": "vector", "op": "Add", "dtype": "fp32", "inputs": [[64], [64]]}
    ours = ("--enable_autofuse=true", "--att_accuracy_level=0", "")
    assert sourced(tmp_path, shell, [add, SUM | {"autofuse": False}]) == ours
    assert sourced(
        tmp_path,
        shell,
        [SUM],
        AUTOFUSE_FLAGS="--enable_autofuse=false;--autofuse_enable_pass=concat;--max_fusion_size=8",
        AUTOFUSE_DFX_FLAGS="att_accuracy_level=1;--debug_dir=/a b/$(x);",
    ) == (
        "--max_fusion_size=8;--enable_autofuse=true;--autofuse_enable_pass=concat,reduce",
        "--debug_dir=/a b/$(x);--att_accuracy_level=0",
        "",
    )
    disabled = sourced(tmp_path, shell, [SUM], AUTOFUSE_FLAGS="--autofuse_disable_pass=reduce")
    assert "turns off a pass" in disabled[-1]


def test_a_product_that_is_lowered_needs_its_passes(tmp_path):
    graph = {
        "kind": "graph",
        "inputs": {
            "a": {"shape": [64, 16], "dtype": "fp32"},
            "b": {"shape": [16, 1], "dtype": "fp32"},
        },
        "nodes": [{"name": "y", "op": "MatMul", "inputs": ["a", "b"]}],
        "outputs": ["y"],
    }
    assert sourced(tmp_path, "sh", [graph])[0].endswith("--autofuse_enable_pass=matmul,reduce")
