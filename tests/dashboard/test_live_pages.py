"""What stays on the overview and in /metrics, and pages that renew themselves in a browser."""

import shlex

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import tilefwk
from support.browser import visit
from support.cli import ADD, MATMUL, run, write_ops
from support.dashboard import client_of, served, tune
from support.stores import sql
from tilefwk.dashboard.kernel import read_kernel
from tilefwk.schedules.definitions import MissesJob, Schedule, TuneJob, save_schedule
from tilefwk.schedules.jobs import run_schedule
from tilefwk.schedules.triggers import Interval
from tilefwk.storage.database import Database
from tilefwk.storage.runs import recorded_run

SKINNY = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 40, "k": 16384, "l2": "warm"}


def scheduled(name, job):
    schedule = Schedule(name=name, job=job, trigger=Interval(seconds=60, anchor=0))
    save_schedule(schedule, replace=True)
    return schedule


def metrics():
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client_of().get("/metrics").text)
        for sample in family.samples
    }


def failures():
    return [each["id"] for each in client_of().get("/api/overview").json()["failures"]]


def test_a_page_says_since_when_it_is_outdated(browser, home):
    with Database() as database, recorded_run(database, "tune", "input.yaml", "chip", {}, 8):
        pass
    with browser.new_page() as page:
        with served() as origin:
            page.goto(f"{origin}/runs")
            notice, url = page.locator("#outdated"), f"sqlite:///{home}/tilefwk.db"
            expect(notice).to_be_hidden()
            sql(url, "ALTER TABLE tilefwk_runs RENAME TO hidden")
            expect(notice).to_contain_text("The store cannot be read. This page was last updated")
            sql(url, "ALTER TABLE hidden RENAME TO tilefwk_runs")
            expect(notice).to_be_hidden()
        expect(notice).to_contain_text("does not answer. This page was last updated at")
        expect(page.locator("#runs")).to_contain_text("input.yaml")


def test_an_open_miss_stays_the_same_kernel(browser, tmp_path):
    def replay(name, rows, count):
        op = ADD | {"name": name, "inputs": [[rows, 700]] * 2, "count": count}
        tilefwk.replay(tilefwk.load(write_ops(tmp_path, [op])))

    replay("opened", 100, 10)
    replay("overtaking", 10, 1)
    with visit(browser, "/") as page:
        page.click("#misses summary:has-text('opened')")
        replay("alike", 101, 1)
        replay("overtaking", 10, 1000)
        replay("costlier", 5000, 1000)
        expect(page.locator("#misses summary")).to_contain_text(
            ["costlier", "overtaking", "opened"]
        )
        expect(page.locator("#misses details[open] .command")).to_contain_text("[100, 700]")


def test_no_page_scrolls_sideways_on_a_phone(browser, tuned, tmp_path):
    paths = ["/", "/runs", "/runs/1", "/misses", "/entries"]
    paths += [f"/kernels/{tuned.kernels[name].hash}" for name in ("graph", "attention")]
    run("report", write_ops(tmp_path, [ADD | {"name": "x" * 200}]), "-o", tmp_path / "a.html")
    with visit(browser, "/", viewport={"width": 390, "height": 800}) as page:
        for path in paths:
            page.goto(path)
            expect(page.locator(".chart:empty")).to_have_count(0)
            assert page.evaluate("document.documentElement.scrollWidth") == 390, path
        page.goto("about:blank")
        page.set_content((tmp_path / "a.html").read_text())
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_failure_stands_once_and_goes_when_it_is_mended(database_url, tmp_path):
    path, other = write_ops(tmp_path, [ADD]), tmp_path / "other.json"
    with Database() as database, recorded_run(database, "tune", str(path), "chip", {}):
        pass
    sql(database_url, "UPDATE tilefwk_runs SET status='running', started_at=0")  # as if killed
    for _ in range(7):
        run_schedule(scheduled("nightly", TuneJob(path=str(other), trials=0)))
    run_schedule(scheduled("removed", TuneJob(path=str(tmp_path / "gone.json"))))
    assert failures() == [9, 8, 1]
    run("schedule", "remove", "removed")
    scheduled("removed", TuneJob(path=str(path)))
    tilefwk.tune(tilefwk.load(path), direct=True, trials=0)
    assert failures() == [8]
    run_schedule(scheduled("nightly", TuneJob(path=str(path), trials=0)))
    assert failures() == []


def test_the_offered_command_tunes_the_misses_of_another_chip(tmp_path):
    tilefwk.replay(tilefwk.load(write_ops(tmp_path, [ADD], "910B3")))
    scheduled("other", MissesJob(budget_seconds=60, soc="910B4", measure="echo 1"))
    command = client_of().get("/api/overview").json()["misses_command"]
    adding, running = (shlex.split(each)[1:] for each in command.split(" && "))
    run(*adding)
    run(*running, "--direct")
    assert client_of().get("/api/misses").json()["total"] == 0


def test_a_schedule_whose_baseline_fails_is_completed_with_failures_everywhere(tmp_path):
    (folder := tmp_path / "drop").mkdir()
    write_ops(folder, [ADD | {"name": "good"}, MATMUL | {"name": "bad"}], name="monday.json")
    write_ops(folder, [ADD | {"name": "good"}], name="tuesday.json")
    (script := tmp_path / "time.sh").write_text('grep -q matmul "$1" && exit 1; echo 100')
    job = TuneJob(
        path=str(folder), trials=0, measure=f"sh {script}", measure_options={"measure_budget": 40}
    )
    assert "with failures" in run_schedule(scheduled("nightly", job)).headline
    found = client_of().get("/api/runs?q=failures").json()["rows"]
    assert [(each["command"], each["status"]) for each in found] == [
        ("tune", "completed with failures"),
        ("schedule nightly", "completed with failures"),
    ]
    assert metrics()["tilefwk_runs", "completed with failures"] == 2
    assert "monday.json: bad: not measured" in run("runs").stdout
    assert failures() == [1]
    rows = client_of().get("/api/runs/1/kernels?q=good").json()["rows"]
    assert [each["input"] for each in rows] == [f"{folder}/monday.json", f"{folder}/tuesday.json"]
    assert '<td class="input muted">tuesday.json' in client_of().get("/runs/1").text
    (folder / "monday.json").unlink()
    run_schedule(scheduled("nightly", job))
    assert failures() == []


def test_a_kernel_that_is_listed_twice_shows_each_name_once(tmp_path):
    first, _ = tune(tmp_path, [ADD | {"name": "a"}, ADD | {"name": "b", "count": 60}]).kernels
    with Database() as database:
        result = read_kernel(database, first.hash, 1).result
    assert sorted([result.name, *result.other_names]) == ["a", "b"]


def test_metrics_keep_measured_and_simulated_savings_apart_and_count_no_tie(tmp_path):
    tune(tmp_path, [ADD], measure=lambda request: 100.0 if request["is_default"] else 40.0)
    ops = [ADD | {"count": 3}, SKINNY, MATMUL | {"m": 4096, "n": 1024, "k": 4096}]
    _, product, tie = tune(tmp_path, ops).kernels
    assert (product.route, tie.is_tie, tie.gain > 1) == ("bank", True, True)
    tilefwk.replay(tilefwk.load(tmp_path / "workload.json"))
    found = metrics()
    assert found["tilefwk_saved_seconds_total", "measured"] == pytest.approx(180e-6)
    assert found["tilefwk_saved_seconds_total", "simulated"] == pytest.approx(
        product.saved_us / 1e6
    )
