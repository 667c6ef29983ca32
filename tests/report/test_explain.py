import json
import os
from itertools import pairwise
from pathlib import Path

import pytest

import tilefwk
from support.cli import ADD, ATTENTION, MATMUL, run, write_ops
from support.profiles import csv_text, step
from tilefwk.base.errors import InputError
from tilefwk.kinds.target import Target
from tilefwk.report.listing import list_kernels
from tilefwk.report.trace import chrome_trace
from tilefwk.storage.database import Database

BIG_MATMUL = MATMUL | {"m": 2048, "n": 2048}
TOO_LARGE = ADD | {"inputs": [[4096, 4096]] * 2, "tiling": {"tile_rows": 64, "tile_cols": 4096}}


def lanes_of(trace):
    """Bars by (process, thread) name, checked not to overlap."""
    events, lanes = trace["traceEvents"], {}
    processes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for bar in (event for event in events if event["ph"] == "X"):
        lanes.setdefault((processes[bar["pid"]], threads[bar["tid"]]), []).append(bar)
    for bars in lanes.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in pairwise(bars))
    return lanes


def end_of(lanes):
    return max(bar["ts"] + bar["dur"] for bars in lanes.values() for bar in bars)


def test_a_profile_is_split_and_ranked_by_measured_headroom(command, tmp_path):
    path = tmp_path / "kernel_details.csv"
    path.write_text(csv_text(step()))
    overview = command("explain", path, "--soc", "910B2", "--json")
    assert list(overview["wall_clock"].values()) == [1400.5, 100, 100]
    kernels = overview["kernels"]
    assert [each["name"].split()[0] for each in kernels] == ["MatMul", "Sigmoid", "Add"]
    add = kernels[-1]
    assert add["headroom_us"] == pytest.approx(2 * (40 - add["bound_us"]))
    text = command("explain", path, "--soc", "910B2")
    for shown in ("exposed communication", kernels[0]["busiest_pipe"]["name"], "Conv2D"):
        assert shown in text


def test_a_workload_is_ranked_by_simulated_headroom(command, tmp_path):
    path = write_ops(tmp_path, [MATMUL, ADD | {"count": 1000}])
    kernels = command("explain", path, "--json")["kernels"]
    assert (kernels[0]["index"], kernels[0]["bottleneck"]) == ("1", "launch")
    assert "nothing is tuned yet" in command("explain", path)


def test_one_op_goes_straight_to_its_kernel(command, tmp_path):
    path = write_ops(tmp_path, [BIG_MATMUL | {"tiling": {"cores": 2, "base_m": 128}}])
    explained = command("explain", path, "--json")
    default, chosen = explained["default"], explained["chosen"]
    assert (len(chosen["core_us"]), chosen["bottleneck"]) == (2, "cube")
    assert len(default["core_us"]) > 2
    assert chosen["pipe_us"]["cube"] > 5 * default["pipe_us"]["cube"]
    tiling = chosen["tiling"]
    l0a = {"name": "L0A", "used_bytes": 128 * tiling["base_k"] * 2 * tiling["l0_buffers"]}
    assert chosen["buffers"][0] == l0a | {"capacity_bytes": 65536}
    text = command("explain", path)
    for shown in ("runs on 2 cores instead of", "bound by the cube pipe", "of 65,536", "2 AIC"):
        assert shown in text
    assert "To apply" not in text


@pytest.mark.parametrize("index", range(4))
def test_figures_are_those_that_tune_reported(command, tuned, index):
    path, report = tuned
    kernel = report.kernels[index]
    for selector in (index, kernel.name, kernel.hash[:8]):
        explained = command("explain", path, "--kernel", selector, "--json")
        assert explained["hash"] == kernel.hash
    assert explained.get("chosen", explained)["time_us"] == kernel.time_us
    assert (*explained["gain_range"], explained["is_tie"]) == (*kernel.gain_range, kernel.is_tie)
    assert "\x1b" not in command("explain", path, "--kernel", index) + command("explain", path)


def test_a_graph_shows_its_schedule_and_its_kernels_can_be_chosen(command, tuned):
    path, _ = tuned
    graph = command("explain", path, "--kernel", "block", "--json")
    first, second = graph["schedule"]
    assert (second["waits_for"], second["start_us"]) == ([0], first["end_us"])
    assert second["end_us"] == graph["time_us"]
    child = command("explain", path, "--kernel", "3.1", "--json")
    assert (child["name"], child["hash"]) == ("s+out", graph["children"][1]["hash"])


@pytest.mark.parametrize(
    ("selector", "message"), [("7", "index from 0 to 1"), ("twim", "twin"), ("twin", "0 .*, 1 ")]
)
def test_a_selector_must_name_one_kernel(command, tmp_path, selector, message):
    path = write_ops(tmp_path, [ADD | {"name": "twin"}, MATMUL | {"name": "twin"}])
    with pytest.raises(InputError, match=message):
        command("explain", path, "--kernel", selector)


def test_an_illegal_pin_is_explained_with_a_legal_one(command, tmp_path):
    path = write_ops(tmp_path, [MATMUL, TOO_LARGE])
    text = run("explain", path).stdout
    assert "illegal" in text
    assert "ub: needs" in text
    explained = command("explain", path, "--kernel", 1, "--json")
    pin = explained["illegal_pin"]
    assert [each["constraint"] for each in pin["violations"]] == ["ub"]
    assert explained["chosen"]["tiling"] == pin["nearest"] != pin["pinned"]
    mended = write_ops(tmp_path, [TOO_LARGE | {"tiling": pin["nearest"]}])
    assert command("explain", mended, "--json")["illegal_pin"] is None


def test_the_vendors_own_gain_is_not_claimed(command, tmp_path):
    indexer = {"kind": "sparse_indexer_grad", "dtype": "bf16", "layout": "BSND", "batch": 1}
    indexer |= {"q_lens": 4096, "kv_lens": 4096, "q_heads": 64, "head_dim": 128, "topk": 2048}
    path = write_ops(tmp_path, [indexer | {"sparse_mode": 3, "tiling": {"policy": "balanced"}}])
    explained = command("explain", path, "--json")
    assert explained["gain"] > 1.03
    assert "only 1.00x comes from tuning" in " ".join(explained["reasons"])


def test_measured_and_custom_kernels(command, measured):
    add, mine = (command("explain", measured, "--kernel", n, "--json") for n in (0, 1))
    for each in (add, mine):
        assert (each["timing"], each["gain"], each["gain_range"]) == ("measured", 1.6, None)
    assert "the model's view" in add["reasons"][-1]
    assert (mine["chosen"]["bottleneck"], mine["chosen"]["buffers"][0]["used_bytes"]) == (
        None,
        8192,
    )
    assert "tile from 256 to 1024" in command("explain", measured, "--kernel", "mine")
    assert "us a launch, measured." in command("explain", measured)
    with pytest.raises(InputError, match="nothing to trace"):
        command("explain", measured, "--kernel", 1, "--trace", measured.with_name("trace.json"))


def test_a_custom_kernel_without_a_time(command, tmp_path, custom):
    path = write_ops(tmp_path, [custom, custom | {"tiling": {"tile": 65536}}])
    assert command("explain", path, "--json")["kernels"][0]["time_us"] is None
    assert "--measure" in command("explain", path, "--kernel", 0)
    assert "tile from 65536 to 1024" in command("explain", path)


def test_the_store_is_never_written(command, tuned, tmp_path, home, monkeypatch):
    store = Path(os.environ["TILEFWK_DB"].removeprefix("sqlite:///"))
    before, path = store.read_bytes(), write_ops(tmp_path, [ADD, BIG_MATMUL])
    command("explain", path)
    command("export", path)
    assert store.read_bytes() == before
    assert not any(log.stat().st_size for log in store.parent.glob("*-wal"))
    monkeypatch.delenv("TILEFWK_DB")
    command("explain", path)
    assert not home.exists()


def test_a_trace_has_a_lane_for_each_core_and_pipe(command, tmp_path):
    path, trace = write_ops(tmp_path, [BIG_MATMUL | {"tiling": {"cores": 3}}]), tmp_path / "t.json"
    chosen = command("explain", path, "--trace", trace, "--json")["chosen"]
    lanes = lanes_of(json.loads(trace.read_text()))
    wanted = {(f"AIC core {core}", pipe) for core in range(3) for pipe in chosen["pipe_us"]}
    assert set(lanes) == wanted | {("kernels", "kernel 0")}
    assert end_of(lanes) == pytest.approx(chosen["time_us"], abs=0.002)
    with pytest.raises(InputError, match="the input itself"):
        command("explain", path, "--trace", path)


def test_a_workloads_trace_runs_each_op_once(command, tuned, tmp_path):
    path, report = tuned
    command("explain", path, "--trace", tmp_path / "trace.json")
    lanes = lanes_of(json.loads((tmp_path / "trace.json").read_text()))
    assert len(lanes["kernels", "kernel 0"]) == 5
    assert end_of(lanes) == pytest.approx(sum(each.time_us for each in report.kernels), abs=0.01)


def test_a_trace_keeps_to_its_budget(tmp_path):
    workload = tilefwk.load(write_ops(tmp_path, [ATTENTION | {"q_lens": 4096, "kv_lens": 4096}]))
    listed = list_kernels(workload, Target(workload.chip), Database(read_only=True))
    whole, cut = (lanes_of(chrome_trace(listed, most)) for most in (10**6, 300))
    assert sum(map(len, cut.values())) <= 300 < sum(map(len, whole.values()))
    for lane, bars in whole.items():
        assert end_of({lane: cut[lane]}) == pytest.approx(end_of({lane: bars}), abs=0.01)
    with pytest.raises(InputError, match="--kernel"):
        chrome_trace(listed, 10)


def test_one_skipped_row_is_named_once(tmp_path):
    path = tmp_path / "workload.json"
    skipped = [{"op": "Sort", "count": 1, "measured_us": 5, "reason": "no template"}]
    path.write_text(json.dumps({"soc": "910B2", "ops": [ADD, MATMUL], "skipped": skipped}))
    assert "Skipped 1 row, 5.00 us:\n  5.00 us, Sort: no template" in run("explain", path).stdout
