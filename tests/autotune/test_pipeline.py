"""A Triton kernel in the commands, in bundles, in the dashboard and in a schedule."""

import pytest
from starlette.testclient import TestClient

from support import triton_kernels as kernels
from support.cli import run, run_json
from support.processes import wait_until
from support.reference import ROOT
from support.triton_kernels import best, by_rows, torch, tuned
from support.verdicts import module_of
from tilefwk.dashboard.app import create_app
from tilefwk.schedules.definitions import read_schedule
from tilefwk.schedules.jobs import run_schedule
from tilefwk.storage.database import Database
from tilefwk.storage.usage import costliest_misses
from tilefwk.upkeep.verification import verify_store


def five_configs():
    pruning = {"early_config_prune": lambda configs, *_, **__: configs[:4]}
    by_rows(tuner := tuned(kernels.double, 4096, 256, 128, 512, 8, prune_configs_by=pruning))
    return tuner


def test_a_bundle_carries_the_winner_and_the_reasons_to_every_view(tmp_path, monkeypatch):
    five_configs()
    run("cache", "export", tmp_path / "kernels.bundle")
    monkeypatch.setenv("TILEFWK_HOME", str(tmp_path / "other"))
    run("cache", "import", tmp_path / "kernels.bundle")
    assert five_configs().timer.launched == [512]

    (row,) = run_json("cache", "list")["entries"]
    assert (row["kind"], row["apply"], row["tiling"]["BLOCK"]) == ("triton", "autotune", 512)
    assert [each["status"] for each in row["configs"]] == ["out", "timed", "out", "winner", "out"]
    explained = run_json("explain", row["hash"][:6])
    assert (explained["apply"], explained["gain"]) == ("autotune", 2)
    assert explained["configs"] == row["configs"]
    text = run("explain", "double").stdout
    with Database() as database:
        assert verify_store(database).problems == ()
    with TestClient(create_app(), base_url="http://127.0.0.1") as client:
        page = client.get(f"/kernels/{row['hash']}").raise_for_status().text
        assert "double cols=200" in client.get("/entries").raise_for_status().text
    for words in ("too large", "wrong result", "@tilefwk.autotune"):
        assert (words in text, words in page) == (True, True)
    assert "pruned" in text


def test_an_earlier_releases_winners_are_checked_once_and_not_timed_again(tmp_path, monkeypatch):
    folder = ROOT / "tests/fixtures/triton-winners"
    run("cache", "import", folder / "winners.bundle")
    old = module_of((folder / "kernels.py").read_text(), tmp_path / "old.py")
    for mode, narrow in [("lookup", [64]), ("tune", [64, 16, 16]), ("strict", [16])]:
        monkeypatch.setenv("TILEFWK_AUTOTUNE", mode)
        assert old.warmed_sum(torch.arange(64.0)) == 2016
        old.launched.clear()
        assert (old.narrow_sum(torch.arange(16.0)), old.launched, old.timed) == (120, narrow, [])
    monkeypatch.setenv("TILEFWK_AUTOTUNE", "tune")
    assert (old.narrow_sum(torch.arange(64.0)), kernels.stored_count()) == (2016, 5)


LIBRARY = """import os
import torch, triton, triton.language as tl
import tilefwk
from support.triton_kernels import ragged_sum

def timer(call, quantiles):
    call()
    return [1 / seen[-1]]

seen = []
def configs(hook=lambda given: seen.append(given["BLOCK"])):
    return [triton.Config({"BLOCK": size}, pre_hook=hook) for size in (8, 32)]

def lengths(given):
    assert (given["x"].stride(), given["x"].dtype) == ((128, 1), torch.float16)
    return {"length": torch.tensor([40])}

@tilefwk.autotune(configs(), ["cols"], do_bench=timer, inputs=lengths)
@triton.jit
def head(x, out, length, cols, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tl.load(length)
    tl.store(out + at, tl.load(x + at, mask=inside).to(DTYPE), mask=inside)

def crash(given):
    if "WORKER" in os.environ:
        os._exit(7)

@tilefwk.autotune(configs(crash), [], do_bench=timer)
@triton.jit
def fatal(out, BLOCK: tl.constexpr):
    tl.store(out, 1)

def shortest_wins(call, quantiles):
    return [call() or seen[-1]]

ragged = tilefwk.autotune(configs()[::-1], [], do_bench=shortest_wins)(ragged_sum)

def serve_ragged():
    ragged[(1,)](torch.ones(32), torch.tensor([32]), out := torch.zeros(1), 32)
    return out.item()

def serve():
    x, out = torch.randn(2, 128).half()[:, :64], torch.zeros(64)
    grid = lambda meta: (64 // meta["BLOCK"],)
    head[grid](x, out, torch.tensor([50]), cols=64, DTYPE=tl.float32)
    assert out[:50].equal(x[0, :50].float())
    return head.best_config.kwargs["BLOCK"]
"""


def test_a_schedule_tunes_the_misses_of_the_modules_that_it_names(tmp_path, monkeypatch):
    def queued():
        with Database() as database:
            return len(costliest_misses(database, 9))

    library = module_of(LIBRARY, tmp_path / "library.py")
    monkeypatch.setenv("TILEFWK_AUTOTUNE", "lookup")
    assert library.serve() == 8
    for _ in range(2):  # so that it is tried first
        library.fatal[(1,)](torch.zeros(1))
    by_rows(stranger := tuned(kernels.double, 256, 512))
    assert library.serve_ragged() == 32
    wait_until(lambda: queued() == 4)

    run("schedule", "add", "night", "misses", "--every", "1d", "--module", "library", cwd=tmp_path)
    monkeypatch.setenv("WORKER", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    summary = run_schedule(read_schedule("night"))
    rows = {row["kernel"].split()[0]: (row["outcome"], row["problem"]) for row in summary.rows}
    assert rows == {
        "fatal": ("failed", "its process exited with 7"),
        "head": ("tuned", ""),
        "ragged_sum": ("needs `inputs`", "made-up integers in lens would prove nothing"),
        "double": ("needs its --module", "no module of this schedule has a kernel double"),
    }
    wait_until(lambda: library.serve() == 32)
    assert (queued(), best(stranger), library.serve_ragged()) == (3, 256, 32)


@pytest.mark.parametrize("name", ["a,b", "missing.py"])
def test_a_module_that_cannot_be_one_is_refused(name):
    done = run("schedule", "add", "night", "misses", "--every", "1d", "--module", name, code=2)
    assert "--module" in done.stderr
