import json

import pytest
import typer.main

from support.cli import ADD, ATTENTION, GRAPH, MATMUL, run, run_json, write_ops
from support.reference import ROOT, shared
from tilefwk.cli.main import build_app


def every_command(command, path=()):
    yield path, command
    for name, child in getattr(command, "commands", {}).items():
        yield from every_command(child, (*path, name))


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_load_neither_numpy_nor_sqlalchemy(option):
    imports = run(option, fresh=True, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "typer" in imports and not {"numpy", "sqlalchemy"} & set(imports)


def test_every_help_has_an_example_and_every_command_is_in_the_manual():
    manual = (ROOT / "docs/commands.md").read_text()
    commands = list(every_command(typer.main.get_command(build_app())))
    assert len(commands) > 20
    for path, command in commands:
        assert f"tilefwk {' '.join(path)}" in command.help.partition("Example")[2], path
        assert f"`{' '.join(path)}" in manual, path


def test_the_json_object_has_the_documented_fields(tmp_path):
    report = run_json("estimate", write_ops(tmp_path, [MATMUL | {"count": 3}, GRAPH]))
    assert report.keys() >= {"soc", "timing", "evaluations", "skipped", "autofuse_dfx_flags"}
    matmul, graph = report["kernels"]
    assert matmul.keys() >= {"name", "kind", "hash", "bound_us", "measured_us", "tiling", "apply"}
    assert (matmul["source"], matmul["baseline"]) == ("default", "vendor")
    assert report["time_us"] == pytest.approx(3 * matmul["time_us"] + graph["time_us"])
    assert [child["kind"] for child in graph["children"]] == ["matmul", "vector"]


def test_a_suggested_command_keeps_every_option_that_decides_a_hash(tmp_path):
    options = "--soc 910B4 --set att_accuracy_level=0 --toolchain cann-8"
    assert options in run("replay", write_ops(tmp_path, [ADD]), *options.split()).stdout


def test_explain_warns_of_a_setting_that_does_not_apply(tmp_path):
    done = run("explain", write_ops(tmp_path, [MATMUL]), "--set", "att_accuracy_level=0")
    assert "att_accuracy_level does not apply" in done.stderr


def test_a_strict_miss_exits_with_3_after_printing_its_report(tmp_path):
    done = run("replay", write_ops(tmp_path), "--strict", "--json", code=3)
    assert {kernel["source"] for kernel in json.loads(done.stdout)["kernels"]} == {"default"}
    assert "tilefwk tune" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["--soc", "910B7"], "did you mean 910B"),
        (["--soc", "310P3"], "310-series"),
        (["--algo", "prunning"], "did you mean pruning"),
        (["--step-max", "2048"], "1 to 1024"),
        (["--workers", "0"], "workers"),
        (["--set", "att_ub_treshold=3"], "did you mean att_ub_threshold"),
        (["--calibration", "absent"], "tilefwk calibrate"),
    ],
)
def test_a_bad_option_is_one_line_and_exit_code_2(tmp_path, home, arguments, told):
    done = run("tune", write_ops(tmp_path), *arguments, code=2)
    (line,) = done.stderr.strip().splitlines()
    assert told in line
    assert (done.stdout, home.exists()) == ("", False)


def test_flags_that_cann_would_drop_are_warned_of_and_corrected(tmp_path):
    env = {"AUTOFUSE_DFX_FLAGS": "--att_accuracy_level=0 --att_profiling=true"}
    corrected = "--att_accuracy_level=0;--att_profiling=true"
    assert corrected in run("estimate", write_ops(tmp_path, [ADD]), env=env).stderr
    reading = run_json("flags", env=env)
    assert reading["settings"]["att_accuracy_level"] == 1
    assert reading["corrected"] == {"AUTOFUSE_DFX_FLAGS": corrected}
    profiled = run("estimate", write_ops(tmp_path, [ADD]), env=reading["corrected"])
    assert "att_profiling, " in profiled.stderr
    assert "warning" not in profiled.stderr


def test_debug_dumps_tiling_words_and_the_splitters_work(tmp_path):
    dumped = run("estimate", write_ops(tmp_path, [ATTENTION]), "--debug", "--json").stderr
    assert "tiling key" in dumped
    assert "bn2_end" in dumped


def test_split_matches_every_vector():
    path = shared("vectors/split_vectors.jsonl")
    cases = [json.loads(line) for line in path.read_text().splitlines()]
    vendor = map(json.loads, run("split", path).stdout.splitlines())
    assert list(vendor) == [case["expected"] for case in cases]
    optimal = map(json.loads, run("split", path, "--policy", "optimal").stdout.splitlines())
    assert [each["max_cost"] for each in optimal] == [case["optimal_max_cost"] for case in cases]


def test_an_imported_profile_estimates_as_the_profile_does(tmp_path):
    profile = shared("data/profiles/p01_llm_train_cann83_kernel_details.csv")
    run("import", profile, "--soc", "910B4", "-o", tmp_path / "editable.yaml")
    assert run_json("estimate", tmp_path / "editable.yaml") == run_json(
        "estimate", profile, "--soc", "910B4"
    )


@pytest.mark.parametrize("config", sorted((ROOT / "examples").glob("*.json")), ids=lambda p: p.stem)
def test_a_quantised_model_tunes_end_to_end(tmp_path, config):
    workload = tmp_path / "model.yaml"
    run("import", config, "--soc", "A3", "--tp", 8, "--w8a8", "--batch-sizes", 16, "-o", workload)
    tuned = run_json("tune", workload, "--direct", "--trials", 0)
    kinds = {kernel["kind"] for kernel in tuned["kernels"]}
    assert kinds == {"attention", "fixed", "matmul", "vector"}
    assert run_json("replay", workload, "--strict")["time_us"] == tuned["time_us"]
