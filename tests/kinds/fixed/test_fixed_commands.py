"""An op without a tiling goes through every command, and is never searched, stored or missed."""

import html
import json
import re

import pytest

import tilefwk
from support.cli import ADD, only_line, run, run_json, write_ops
from support.dashboard import client_of, tune

REDUCE = {"kind": "fixed", "op": "AllReduce", "ranks": 8, "buffer_bytes": 2**20, "count": 3}
INDEXER = {"kind": "fixed", "op": "LightningIndexer", "tokens": 3, "heads": 32, "kv_len": 2500}


def test_a_tune_stores_nothing_and_a_strict_replay_misses_nothing(tmp_path):
    path = write_ops(tmp_path, [ADD, REDUCE, INDEXER], "A3")
    estimated = run_json("estimate", path)["kernels"]
    tuned = run_json("tune", path, "--direct", "--trials", "0")["kernels"]
    replayed = run_json("replay", path, "--strict", "--execute")["kernels"]
    for kernels in (estimated, tuned, replayed):
        for kernel, first in zip(kernels[1:], estimated[1:], strict=True):
            assert (kernel["source"], kernel["apply"], kernel["gain"]) == ("fixed", "none", 1)
            assert kernel["time_us"] == kernel["default_us"] == first["default_us"] > 0
    stats = run_json("cache", "stats")
    assert (stats["entries"], stats["queued_misses"], stats["hit_rate"]) == (1, 0, "1/1")
    assert "nothing to tune" in run("tune", path, "--direct", "--trials", "0").stdout
    assert "nothing to tune" in run("explain", path, "--kernel", "1").stdout
    exported = run("export", path, "--strict").stdout
    assert "Add" in exported
    assert "AllReduce" not in exported
    run("report", path, "-o", tmp_path / "report.html")
    assert "AllReduce" in (tmp_path / "report.html").read_text()


def test_a_lookup_is_no_miss(tmp_path):
    path = write_ops(tmp_path, [REDUCE], "A3")
    assert run_json("tune", path, "--direct")["evaluations"] == 0
    with tilefwk.open_cache() as cache:
        plan = cache.lookup(tilefwk.load(path).ops[0], "A3")
    assert (plan.source, plan.tiling, plan.apply) == ("fixed", {}, "none")
    assert run_json("cache", "stats")["queued_misses"] == 0


@pytest.mark.parametrize(("soc", "ranks"), [("950", 2), ("910B2", 16), ("A3", 64)])
def test_a_collective_without_timings_is_skipped(tmp_path, soc, ranks):
    report = run_json("estimate", write_ops(tmp_path, [REDUCE | {"ranks": ranks}, ADD], soc))
    assert len(report["kernels"]) == 1
    (skipped,) = report["skipped"]
    assert skipped["count"] == 3
    assert "no timing" in skipped["reason"]


def test_a_time_beyond_the_data_is_called_a_guess(tmp_path):
    path = write_ops(tmp_path, [INDEXER, INDEXER | {"kv_len": 500_000}], "A3")
    short, long = run_json("estimate", path)["kernels"]
    assert not short["assumed"]
    assert "guess" in json.dumps(long["assumed"])
    assert "is a guess" in run("estimate", path, "--top", 0).stdout


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"op": "AllReduse"}, "did you mean AllReduce"),
        ({"buffer_bytes": 0}, "buffer_bytes: AllReduce needs this key"),
        ({"ranks": 1}, "nothing to exchange"),
        ({"ranks": -2}, "ranks"),
        ({"tiling": {"block_dim": 2}}, "has no tiling"),
    ],
)
def test_a_bad_op_is_refused_with_its_place(tmp_path, change, words):
    done = run("estimate", write_ops(tmp_path, [REDUCE | change], "A3"), code=2)
    assert "ops[0]" in only_line(done.stderr)
    assert words in done.stderr


def test_every_link_of_its_run_opens_on_the_dashboard(tmp_path):
    tune(tmp_path, [ADD, INDEXER])
    with client_of() as client:
        page = client.get("/runs/1").text
        assert "LightningIndexer" in page
        for link in set(re.findall(r'href="(/[^"#]*)', page)):
            assert client.get(html.unescape(link)).status_code == 200, link
