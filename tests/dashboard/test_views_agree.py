"""The dashboard, its CSV and the HTML file show the terminal's rows, routes and caveats."""

import csv
import json
import random
import re
import shlex

import pytest
import yaml
from bs4 import BeautifulSoup

import tilefwk
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, run, write_ops
from support.dashboard import client_of, tune
from support.reference import ROOT, shared
from tilefwk.report.table import COLUMNS
from tilefwk.report.text import time_text

SKINNY = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}
SUM = {"kind": "vector", "op": "ReduceSum", "dtype": "fp32", "inputs": [[4096, 100]], "axis": 1}
CUSTOM = {"kind": "custom", "parameters": {"block": [1, 2]}}
SIDE_BY_SIDE = {
    "kind": "graph",
    "inputs": {
        "x": {"shape": [4096, 100], "dtype": "fp32"},
        "a": {"shape": [256, 512], "dtype": "fp16"},
        "b": {"shape": [512, 256], "dtype": "fp16"},
    },
    "nodes": [
        {"name": "s", "op": "ReduceSum", "inputs": ["x"], "axis": 1},
        {"name": "y", "op": "MatMul", "inputs": ["a", "b"]},
        {"name": "z", "op": "MatMul", "inputs": ["y", "y"]},
    ],
    "outputs": ["s", "z"],
}
OPS = [
    *(ADD, MATMUL, SKINNY, SUM, ATTENTION, CUSTOM, GRAPH, SIDE_BY_SIDE),
    ADD | {"tiling": {"block_dim": 2}},
    MATMUL | {"m": 2048, "operator": "own", "tiling": {"cores": 2}},
    SUM | {"measured_us": 2.0},  # which refutes it
    SIDE_BY_SIDE | {"measured_us": 3.0},
    SKINNY | {"measured_us": 900.0, "assumed": ["its weight is in L2"]},
]
QUICK = ("--direct", "--trials", 0)
KEYS = {column.heading: key for key, column in COLUMNS.items()}


def twice_as_fast(request):
    return 100.0 if request["is_default"] else 50.0


def page_of(path):
    answer = client_of().get(path)
    assert answer.status_code == 200
    return BeautifulSoup(answer.text, "html.parser")


def text_of(part):
    return " ".join(part.get_text(" ").split())


def rows_of(page, where="#table"):
    """The cells of each row by their column's key. A name is its cell's first text."""
    return [
        {td["class"][0]: next(td.stripped_strings, "") for td in tr.select("td")}
        for tr in page.select(f"{where} tbody tr")
    ]


def commands_of(page):
    notes = page.select("#applying p.note:has(+ .command)")
    return {text_of(note)[:-1]: shlex.split(note.find_next("pre").text)[1:] for note in notes}


def terminal_table(printed):
    """The keys of its columns, the filled cells of each row, and the lines below it."""
    _, head, _, *lines = printed.splitlines()
    end = next(n for n, line in enumerate(lines) if line.startswith("Times are"))
    cells = [re.split(" {2,}", line.strip()) for line in (head, *lines[:end])]
    return [KEYS[heading] for heading in cells[0]], cells[1:], lines[end:]


@pytest.mark.parametrize("seed", range(8))
def test_every_view_shows_the_terminals_rows_routes_and_caveats(seed, tmp_path):
    draw = random.Random(seed)
    chosen = [*draw.choices(OPS, k=5), draw.choice([GRAPH, SIDE_BY_SIDE])]
    ops = [
        op | {"name": f"op {n}", "count": draw.choice([1, 7, 60])}
        for n, op in enumerate([*chosen, chosen[0]])
    ]
    if seed % 2:
        ops = [op | {"step": draw.choice(["decode", "prefill"])} for op in ops]
    if seed % 4 > 1:
        tune(tmp_path, draw.sample(ops, 3), trials=0, measure=twice_as_fast)
    path = write_ops(tmp_path, ops)
    report = tilefwk.tune(tilefwk.load(path), direct=True, trials=0)
    printed = run("tune", path, *QUICK, "--top", 0).stdout
    run("report", path, "-o", tmp_path / "report.html")
    run_id = client_of().get("/api/runs").json()["rows"][0]["id"]
    dashboard = page_of(f"/runs/{run_id}?sort=-total_us")
    file = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")

    keys, cells, below = terminal_table(printed)
    assert len(cells) == len(ops) + sum(len(each.children) for each in report.kernels)
    for page in (dashboard, file):
        assert [[row[key] for key in keys if row[key]] for row in rows_of(page)] == cells
        text = text_of(page)
        for line in filter(None, map(str.strip, below)):
            if total := re.match(r"(?:Step )?(.*?, \w+): (\S+x) stock", line):
                assert f"{total[1]} {total[2]} stock" in text
            elif action := re.match(r"\d+\. (.*): (.*)", line):
                assert f"{action[1]} {action[2]}" in text
            elif not line.startswith(("Next:", "Kernels:", "Step ", "Total")):
                said = re.sub(r"^(Caveat|Warning|Tiling|Device): |^\$ |:$", "", line)
                assert said in text

    download = client_of().get(f"/runs/{run_id}/kernels.csv?sort=-total_us").text
    for saved, shown in zip(csv.DictReader(download.splitlines()), rows_of(dashboard), strict=True):
        assert (saved["name"], saved["source"]) == (shown["name"], shown["source"])
        assert saved["gain"].strip("'-") == shown["gain"]
        assert saved["apply"] == shown["apply"] or (saved["apply"], shown["apply"]) == ("none", "")
        saved_us = float(saved["saved_us"])
        assert (time_text(saved_us) if saved_us else "") == shown.get("saved_us", "")
        is_unchecked = (saved["timing"], saved["time_us"]) == ("measured", "50.0")
        assert ("no output was checked" in saved["caveats"]) == is_unchecked

    leaves = [row for row in report.rows if not row.children]
    pinned_us = sum(
        row.count * (row.default_us - row.time_us)
        for row in leaves
        if row.source == "pinned" and not row.saved_us
    )
    saved_us = sum(row.saved_us for row in leaves)
    assert report.default_us - report.time_us == pytest.approx(saved_us + pinned_us, abs=1e-6)


@pytest.mark.parametrize("mlp", [12288, 28672])
def test_a_graph_leaves_routes_and_savings_to_its_kernels(mlp, tmp_path):
    text = (ROOT / "examples" / "transformer-block.yaml").read_text().replace("12288", str(mlp))
    path = write_ops(tmp_path, yaml.safe_load(text)["ops"], "910B4")
    report = tilefwk.tune(tilefwk.load(path), direct=True, trials=0)
    graph, *kernels = rows = rows_of(page := page_of("/runs/1"))
    assert (len(rows), graph["name"], graph["apply"]) == (14, "decoder block", "")
    savings = [float(row["saved_us"].replace(",", "") or 0) for row in kernels]
    assert savings == sorted(savings, reverse=True)
    assert len(client_of().get("/runs/1/kernels.csv").text.splitlines()) == 1 + 14

    own = page_of(page.select_one("#table tbody a")["href"])
    advised = {each.topic for each in report.advice if each.basis != "bound"}
    assert {text_of(each) for each in own.select("#applying strong")} == advised != set()
    assert "nothing worth applying" not in text_of(own.select_one("#applying"))
    for route in advised:
        advised_us = sum(each.saves_us for each in report.advice if each.topic == route)
        shown = sum(us for us, row in zip(savings, kernels, strict=True) if row["apply"] == route)
        assert shown == pytest.approx(advised_us, rel=0.01)
        run(*commands_of(own)[f"Apply its kernels by {route}"], cwd=tmp_path)


def test_a_fused_stock_kernel_shows_its_times_and_its_pinned_kernels():
    workload = tilefwk.load(shared("data/profiles/p11_moe_mla_decode_a3_kernel_details.csv"), "A3")
    (op,) = (each for each in workload.ops if each.label.startswith("MlaProlog"))
    (result,) = tilefwk.tune(tilefwk.make_workload([op], "A3"), direct=True, trials=0).kernels
    page = page_of(f"/kernels/{result.hash}")
    assert "damaged" not in text_of(page)
    assert f"{time_text(result.time_us)} µs" in text_of(page.select_one(".stats"))
    assert [row["source"] for row in rows_of(page, "#children")] == ["pinned"] * 12


def test_a_kernel_has_one_route_on_its_page_and_among_the_entries(tmp_path):
    profiled = MATMUL | {"m": 512, "n": 4096, "k": 4096, "operator": "MatMulV3", "name": "banked"}
    ops = [profiled, SUM | {"measured_us": 2.0, "name": "slow"}, SKINNY | {"name": "skinny"}]
    banked, *_ = tilefwk.tune(tilefwk.load(write_ops(tmp_path, ops)), direct=True).kernels
    assert banked.apply == "bank"
    assert "No bank reaches it" not in text_of(page_of(f"/kernels/{banked.hash}"))
    shown = [
        [
            (row["name"], row["gain"], row["apply"], row["saved_us"])
            for row in rows_of(page_of(path))
        ]
        for path in ("/runs/1", "/entries?sort=-saved_us")
    ]
    assert (shown[0][0], sorted(shown[0])) == (shown[1][0], sorted(shown[1]))
    assert ("slow", "refuted", "none", "") in shown[1]


def test_a_kernel_that_is_listed_twice_saves_the_sum(tmp_path):
    once, often = tune(tmp_path, [SKINNY, SKINNY | {"count": 60}]).kernels
    for query in ("", "?run=1"):
        shown = client_of().get(f"/api/kernels/{once.hash}{query}").json()["result"]
        assert (shown["count"], shown["saved_us"]) == (61, pytest.approx(61 * once.saved_us))
    assert often.saved_us > once.saved_us > 0


def with_layout(words):
    return ["block_dim,tile_cols" if word == "WORDS" else word for word in words]


def test_a_kernels_command_gives_its_own_result_after_the_input_has_changed(tmp_path):
    product, vector = tune(tmp_path, [SKINNY, SUM]).kernels
    tune(tmp_path, [SKINNY | {"k": 8192}, ADD])
    run(*commands_of(page_of(f"/kernels/{product.hash}"))["Apply it"], cwd=tmp_path)
    (file,) = (tmp_path / "bank").rglob("*.json")
    (record,) = map(json.loads, file.read_text().splitlines())
    assert (record["info_dict"]["k"], record["knowledge"]) == (16384, product.knowledge)

    assert vector.route == "flags"
    run(*with_layout(commands_of(page_of(f"/kernels/{vector.hash}"))["Apply it"]), cwd=tmp_path)
    time_ns = float((tmp_path / "graph_config.txt").read_text().split("#")[1])
    assert time_ns == pytest.approx(1000 * vector.time_us, rel=1e-5)


def test_the_advised_command_of_the_route_flags_writes_each_gaining_kernel(tmp_path):
    report = tune(tmp_path, [SUM, SUM | {"inputs": [[8192, 100]]}, SKINNY])
    (advice,) = (each for each in report.advice if each.topic == "flags")
    run(*with_layout(shlex.split(advice.command)[1:]), cwd=tmp_path)
    names = {f"{each.hash[:8]}_config.txt" for each in advice.kernels}
    assert {each.name for each in (tmp_path / "autofuse").iterdir()} == names
    assert len(names) == 2


def test_a_graph_shows_the_kernels_of_the_run_that_it_was_opened_from(tmp_path):
    for tag, time_us in [("old", 50.0), ("new", 25.0)]:
        reply = lambda request, us=time_us: 100.0 if request["is_default"] else us  # noqa: E731
        tune(tmp_path, [GRAPH | {"name": "block"}], measure=reply, toolchain=tag)
    for run_id, tag, gain in [(1, "old", "2.00x"), (2, "new", "4.00x")]:
        page = page_of(page_of(f"/runs/{run_id}?q=block").select_one("#table tbody a")["href"])
        assert [row["gain"] for row in rows_of(page, "#children")] == [gain] * 2
        assert all(words[2:4] == ["--toolchain", tag] for words in commands_of(page).values())
    tags = {(row["toolchain"], row["gain"]) for row in rows_of(page_of("/entries?q=measured"))}
    assert tags == {("old", "2.00x"), ("new", "4.00x")}


def test_the_file_calls_neither_a_substitute_nor_a_neighbour_tuned(tmp_path):
    tune(tmp_path, [SUM])
    illegal = ADD | {"inputs": [[4096, 4096]] * 2, "tiling": {"tile_rows": 64, "tile_cols": 4096}}
    path = write_ops(tmp_path, [illegal, SUM | {"inputs": [[4000, 100]]}])
    run("report", path, "-o", tmp_path / "report.html")
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert [row["source"] for row in rows_of(page)] == ["pinned", "neighbor"]
    assert "The pinned tiling is illegal (ub: needs" in text_of(page.select_one("#kernel-0"))
    assert "Tuned" not in text_of(page)


def test_what_a_device_refutes_later_is_advised_nowhere(tmp_path):
    (simulated,) = tune(tmp_path, [SKINNY]).kernels
    assert simulated.route == "bank"
    slower = lambda request: 100.0 if request["is_default"] else 200.0  # noqa: E731
    tune(tmp_path, [SKINNY], measure=slower, toolchain="c8")
    assert {row["apply"] for row in rows_of(page_of("/entries"))} == {"none"}
    for query in ("", "?run=1"):
        page = page_of(f"/kernels/{simulated.hash}{query}")
        assert "On the device (c8)" in text_of(page.select_one("#applying"))
        assert "Apply it" not in commands_of(page)


def test_a_graph_no_longer_advises_a_kernel_that_a_device_has_refuted(tmp_path):
    (graph,) = tune(tmp_path, [SIDE_BY_SIDE]).kernels
    assert graph.children[0].route == "flags"
    slower = lambda request: 100.0 if request["is_default"] else 200.0  # noqa: E731
    tune(tmp_path, [SIDE_BY_SIDE], measure=slower, toolchain="c8")
    page = page_of(f"/kernels/{graph.hash}?run=1")
    assert {row["apply"] for row in rows_of(page, "#children")} == {"none"}


def test_a_profiles_ranks_show_on_the_runs_page_and_in_the_file(tmp_path):
    ranks = [shared("cases/serving/two_ranks"), "--soc", "910B3"]
    run("tune", *ranks, *QUICK)
    run("report", *ranks, "-o", tmp_path / "ranks.html")
    for page in (
        page_of("/runs/1"),
        BeautifulSoup((tmp_path / "ranks.html").read_text(), "html.parser"),
    ):
        assert [text_of(each) for each in page.select("#ranks td:first-child")] == ["0", "1 late"]
