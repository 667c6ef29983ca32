"""In a browser, as a user: each page agrees with the terminal, shows failures and has a command."""

import csv
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect

import tilefwk
from support.browser import visit
from support.cli import ADD, GRAPH, MATMUL, TILEFWK, write_ops
from support.dashboard import MARKUP_NAME, tune
from support.profiles import csv_text, step
from support.reference import shared
from support.stores import made_up_entry, store
from tilefwk.base.hardware.memory import Memory
from tilefwk.cache.key import FunctionKey, canonical_json
from tilefwk.report.text import gain_text, time_text
from tilefwk.schedules.definitions import MissesJob, Schedule, TuneJob, save_schedule
from tilefwk.schedules.jobs import run_schedule
from tilefwk.schedules.triggers import parse_trigger
from tilefwk.serving.lookup import _caches
from tilefwk.storage.database import Database
from tilefwk.storage.runs import add_progress, recorded_run
from tilefwk.tuning.workers import run_here

CUSTOM = {"kind": "custom", "name": "own", "parameters": {"block": [1, 2]}}


def twice_as_fast(request):
    return 100.0 if request["is_default"] else 50.0


def scheduled(name, job):
    trigger = parse_trigger("30 2 * * 1-5", None, "America/Argentina/Buenos_Aires", 0)
    save_schedule(schedule := Schedule(name=name, job=job, trigger=trigger))
    return schedule


def run_pasted(command, folder):
    path = f"{Path(TILEFWK).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["sh", "-c", command], cwd=folder, env=os.environ | {"PATH": path}, check=True)


def found(page, path, words):
    page.goto(path)
    page.get_by_role("searchbox").fill(words)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.locator("#table tbody td.name a").all_inner_texts()


def test_measured_kernels_and_graphs_agree_with_the_tune_and_can_be_found(browser, tmp_path):
    ops = [MATMUL | {"name": "up"}, MATMUL | {"name": "gate"}, GRAPH | {"name": "block"}]
    up, _, graph = tune(tmp_path, ops, measure=twice_as_fast, toolchain="cann-9").kernels
    with visit(browser, "/entries?q=measured") as page:
        assert set(page.locator("tbody .better").all_inner_texts()) == {"2.00x"}
        rows = csv.DictReader(page.request.get("/entries.csv?q=measured").text().splitlines())
        assert {row["gain"] for row in rows} == {"2.00x"}
        page.goto(f"/kernels/{up.hash}")
        assert "2.00x" in page.inner_text(".stats")
        assert "MatMul bf16 200x384x640 also gate" in " ".join(page.inner_text("#names").split())

        page.goto(f"/kernels/{graph.hash}")
        assert f"{time_text(graph.time_us)} µs" in page.inner_text(".stat >> nth=1")
        assert page.locator("#children .better").all_inner_texts() == ["2.00x", "2.00x"]
        page.locator("#children").get_by_role("link", name="s+out").click()
        expect(page.locator("h1")).to_contain_text("measured")
        page.get_by_role("link", name="block").click()
        expect(page.locator("h1")).to_contain_text("block")
        (row,) = page.request.get("/api/entries?q=block").json()["rows"]
        assert (row["default_us"], row["time_us"]) == (graph.default_us, graph.time_us)

        assert found(page, "/runs/1", "s+out") == ["s+out"]
        assert sorted(found(page, "/runs/1", "384x640")) == ["gate", "up", "y"]
        assert found(page, "/entries", "gate") == ["up", "up"]
        assert found(page, "/entries", "64") == []


def test_p01_leads_to_its_first_action_and_its_largest_saving(browser, tmp_path):
    profile = shared("data/profiles/p01_llm_train_cann83_kernel_details.csv")
    report = tilefwk.tune(tilefwk.load(profile, "910B4"), direct=True, trials=0)
    with visit(browser, "/", permissions=["clipboard-read"]) as page:
        assert "exposed communication" in page.inner_text("#first li >> nth=0")
        page.click("#first .command >> nth=0")
        assert page.evaluate("navigator.clipboard.readText()") == report.advice[0].command
        page.goto("/runs/1?per_page=500")
        assert "420.2 ms, 51.9%" in page.inner_text("#split")
        assert report.warnings[0] in page.inner_text("#warnings")
        ranked = sorted(report.rows, key=lambda k: -k.saved_us)
        cells = [page.locator(f"#table td.{n}").all_inner_texts() for n in ("gain", "apply")]
        assert [each.strip() for each in cells[0]] == list(map(gain_text, ranked))
        assert cells[1] == [kernel.route for kernel in ranked]
        page.click("#table tbody a >> nth=0")
        run_pasted(page.inner_text("#applying .command >> nth=0"), tmp_path)
        assert ranked[0].hash in (tmp_path / "tilings.h").read_text()
        page.goto(f"/kernels/{next(each for each in ranked if gain_text(each) == 'refuted').hash}")
        assert "refuted" in page.inner_text(".stats")
        assert "nothing to apply" in page.inner_text("#applying")


@pytest.mark.parametrize("path", ["/", "/runs"])
def test_a_new_run_appears_and_moves_and_typed_text_stays(browser, path):
    with Database() as database, visit(browser, path) as page:
        if path == "/runs":
            page.get_by_role("searchbox").press_sequentially("half a")
        with recorded_run(database, "tune", "input.yaml", "chip", {}, 8) as run_id:
            expect(page.locator("#runs")).to_contain_text("0/8")
            with database.writing() as connection:
                add_progress(connection, run_id, kernels=3, evaluations=10)
            expect(page.locator("#runs")).to_contain_text("3/8")
        expect(page.locator("#runs")).to_contain_text("completed")
        if path == "/runs":
            page.keyboard.type(" word")
            expect(page.get_by_role("searchbox")).to_have_value("half a word")
        shown = page.locator("main > *").evaluate_all("parts => parts.map(part => part.id)")
        page.reload()
        assert page.locator("main > *").evaluate_all("parts => parts.map(part => part.id)") == shown


def test_every_miss_has_its_shape_and_a_command_that_tunes_it(browser, tmp_path):
    ops = [ADD | {"name": MARKUP_NAME, "inputs": [[3**n, 8]] * 2} for n in range(1, 19)]
    tilefwk.replay(tilefwk.load(write_ops(tmp_path, [*ops, CUSTOM])))
    with tilefwk.open_cache() as cache:
        for name, amount in [("order_steps", 1200), ("order_swaps", 34), ("order_saved_us", 5e3)]:
            cache.count(name, amount)
    problem = {"chip": {"name": "chip"}, "op": {"kind": "from_a_plugin"}, "settings": {}}
    store(made_up_entry(key=FunctionKey(canonical_json(problem), "measured:", "f" * 16)))
    with visit(browser, "/") as page:
        assert page.locator("#ordering strong").all_inner_texts() == ["1,200", "34", "5.00 ms"]
        assert len(set(page.locator("#misses .shape").all_inner_texts())) == 18
        assert "--measure COMMAND" in page.text_content("#misses tr:has-text('custom') .command")
        page.click("#misses summary:has-text(' 27x8')")
        run_pasted(page.inner_text("#misses details[open] .command") + " --direct", tmp_path)
        expect(page.locator("#misses tbody tr")).to_have_count(18)

        run_schedule(scheduled("hourly", MissesJob(budget_seconds=0, trials=0)))
        page.goto("/misses")
        assert page.inner_text("#table > .command") == "tilefwk schedule run hourly"
        page.goto("/runs/2")
        page.click("#tuned a")
        assert page.inner_text("#applying .command >> nth=-1").startswith("tilefwk explain ")

        assert "1 of an unknown kind" in page.request.get("/").text()
        page.goto("/entries?q=from_a_plugin")
        assert page.inner_text("tbody .badge") == "unknown"
        page.click("tbody a")
        expect(page.locator("main .notice")).to_contain_text("lacks the entry's kind")


def test_failures_show_with_their_reasons(browser, tmp_path, home):
    def no_device(_request):
        raise RuntimeError("no NPU found")

    (folder := tmp_path / "drop").mkdir()
    write_ops(folder, [ADD | {"name": "good one"}])
    (folder / "bad.yaml").write_text("ops: [")
    (folder / "bad.csv").write_text("a,b")
    nightly = scheduled("nightly", TuneJob(path=str(folder), trials=0))
    with visit(browser, "/runs") as page:

        def watched(pieces):
            page.goto("/runs/1")
            assert "workload.json: 0 of 1 kernel" in page.inner_text("#progress")
            return run_here(pieces)

        reasons = [row["problem"] for row in run_schedule(nightly, watched).rows if row["problem"]]
        expect(page.locator("#table")).to_contain_text("good one")
        expect(page.locator("#tunes").get_by_role("link", name="#2 tune")).to_be_visible()
        run_schedule(nightly)
        run_schedule(scheduled("broken", TuneJob(path=str(folder / "bad.yaml"))))
        tune(tmp_path, [MATMUL], measure=no_device)
        (home / "schedules" / "cut.json").write_text('{"name": "cu')

        page.goto("/")
        shown = page.locator("#failures .failure").all_inner_texts()
        assert [each.split()[0] for each in shown] == ["#5", "#4", "#3"]
        assert "no NPU found" in shown[0]
        assert [each.removeprefix(f"{folder}/") in shown[2] for each in reasons] == [True, True]
        assert page.locator("#runs tr:has-text('nightly') .completed").count() == 0
        assert "cannot be read" in page.inner_text("#schedules tr:has-text('cut.json')")
        assert page.eval_on_selector("#schedules .scroll", "e => e.scrollWidth <= e.clientWidth")
        for run_id, reason in [(4, "this is not valid YAML"), (5, "no NPU found")]:
            page.goto(f"/runs/{run_id}")
            assert reason in page.inner_text("#banner")
        page.goto("/runs/3")  # nothing had changed
        assert "good one" in page.inner_text("#table")
        assert found(page, "/runs", "failed") == ["#4 schedule broken"]


def test_a_regression_links_to_its_kernel(browser, tmp_path):
    (folder := tmp_path / "drop").mkdir()
    schedule = scheduled("nightly", TuneJob(path=str(folder), soc="910B2", trials=0))
    (folder / "monday.csv").write_text(before := csv_text(step()))
    run_schedule(schedule)
    (folder / "tuesday.csv").write_text(before.replace("100.125", "300.125"))
    (regression,) = run_schedule(schedule).regressions
    with visit(browser, "/") as page:
        assert regression["text"] in page.inner_text(".regression")
        page.get_by_role("link", name="See what grew").click()
        expect(page.locator("#regression")).to_contain_text("Sigmoid")
        metrics = page.request.get("/metrics").text()
        assert "tilefwk_regressions 1.0" in metrics
        assert f'schedule="nightly"}} {regression["change_percent"]}' in metrics
        for path in ("/runs/3", "/api/runs/3", "/api/runs", "/api/overview"):
            assert '"slices"' not in page.request.get(path).text()


def test_an_order_a_bank_record_steps_and_memory(browser, tmp_path):
    skinny = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}
    ragged = {"kind": "attention", "dtype": "bf16", "layout": "TND", "page_size": 128}
    ragged |= {"q_heads": 16, "kv_heads": 2, "head_dim": 128, "q_lens": 1, "sparse_mode": 3}
    ragged["kv_lens"] = [9000 if request % 10 == 0 else 500 for request in range(40)]
    workload = tilefwk.load(write_ops(tmp_path, [skinny, ragged | {"step": "decode"}], "910B3"))
    workload = replace(workload, memory=Memory(70 * 10**9, 10**9, 64 * 10**9))
    report = tilefwk.tune(workload, direct=True, trials=0)
    product, attention = report.kernels
    with visit(browser, "/runs/1") as page:
        assert f"{report.steps[0].gain:.2f}x" in page.inner_text("#totals")
        assert "70.0 GB" in page.inner_text("#memory")
        assert "does not fit" in page.inner_text("#warnings")
        assert "--format bank -o bank" in page.inner_text("#route-bank .command")
        page.goto(f"/kernels/{product.hash}")
        shown = [page.locator(f"#bank {tag}").all_inner_texts() for tag in ("dt", "dd")]
        assert dict(zip(shown[0], map(json.loads, shown[1]), strict=True)) == product.knowledge
        page.goto(f"/kernels/{attention.hash}")
        expect(page.locator("#chart-keys .point")).to_have_count(2 * 20)
        assert " ".join(map(str, attention.order)) in page.inner_text("#order")
        assert "TILEFWK_ORDER=auto" in page.inner_text("#applying .command >> nth=0")


def test_a_triton_kernels_configs_and_its_miss(browser, monkeypatch):
    kernels = pytest.importorskip("support.triton_kernels")
    kernels.by_rows(kernels.tuned(kernels.softmax, 256, 128, 512))  # 128 leaves columns out
    monkeypatch.setenv("TILEFWK_AUTOTUNE", "lookup")
    kernels.by_rows(kernels.tuned(kernels.softmax, 256, 512), cols=100)
    for cache in list(_caches.values()):  # which writes the miss
        cache.close()
    with visit(browser, "/") as page:
        expect(page.locator("#misses")).to_contain_text("softmax cols=100")
        assert "--module MODULE" in page.text_content("#misses details .command")
        page.goto("/runs/1")
        page.click("#table tbody a >> nth=0")
        expect(page.locator("#configs .badge")).to_have_text(["timed", "out", "winner"])
        kernel = page.request.get(page.url.replace("/kernels/", "/api/kernels/")).json()
        assert kernel["explanation"]["configs"][1]["reason"] in page.text_content("#configs")
