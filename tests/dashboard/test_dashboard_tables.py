"""Paging, sorting, searching and totals, on SQLite and on PostgreSQL."""

import csv
import html
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from support.cli import run
from support.dashboard import FORMULA_NAME, MARKUP_NAME, client_of
from support.formats import FIXTURES, restore_store, rows_of
from support.postgres import PASSWORD
from support.stores import made_up_entry, sql, store
from tilefwk.dashboard import downloads
from tilefwk.report.run_record import report_record
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.storage.browsing import ENTRY_ORDERS, RESULT_ORDERS
from tilefwk.storage.database import Database
from tilefwk.storage.runs import recorded_run, save_results
from tilefwk.storage.usage import Miss, queue_misses


def names(client, path="/api/entries", **query):
    return [row["name"] for row in client.get(path, params=query).json()["rows"]]


def result(name, timing, default_us, time_us, gain_range=None):
    same = (None, {"cores": 1}, "vendor", "bank", gain_range)
    return KernelResult(name, "matmul", 2, "a" * 16, "tuned", timing, default_us, time_us, 0, *same)


def record_run(*kernels):
    with (
        Database() as database,
        recorded_run(database, "tune", "input.yaml", "chip", {}) as run_id,
        database.writing() as connection,
    ):
        save_results(connection, run_id, report_record(Report("chip", kernels, ())))


def test_pages_hold_every_entry_once_in_every_order(database_url):
    store(*(made_up_entry(number, time_us=float(number % 3)) for number in range(7)))
    client = client_of()
    for sort in ENTRY_ORDERS:
        pages = [names(client, sort=sort, per_page=3, page=page) for page in (1, 2, 3, 4)]
        assert list(map(len, pages)) == [3, 3, 1, 0]
        assert len({name for page in pages for name in page}) == 7
    slowest_first = client.get("/api/entries?sort=-time_us").json()
    assert [row["time_us"] for row in slowest_first["rows"]] == [2, 2, 1, 1, 0, 0, 0]
    assert slowest_first["total"] == 7
    assert PASSWORD not in client.get("/entries").text


def test_wildcards_and_quotes_are_searched_as_text(database_url):
    given_names = ["100%", "1000", "a_b", "axb", "it's", "back\\slash", "a/b"]
    store(*(made_up_entry(number, name=name) for number, name in enumerate(given_names)))
    client = client_of()
    for search, found in [("%", "100%"), ("A_B", "a_b"), ("'", "it's"), ("\\", "back\\slash")]:
        assert names(client, q=search) == [found]
    assert names(client, q="matmul /") == ["a/b"]
    assert names(client, q="\0") == []


def test_a_size_is_found_whole_and_a_hash_only_by_its_start(database_url):
    given_names = ["8x64", "640", "Cast int64", "kv64"]
    entries = [made_up_entry(number, name=name) for number, name in enumerate(given_names)]
    store(*entries, made_up_entry(9, name="sized", sizes=[64.0, 8.0]))
    client = client_of()
    assert set(names(client, q="64")) == {"8x64", "kv64", "sized"}
    assert (names(client, q="8x64"), names(client, q="64X8")) == (["8x64"], ["sized"])
    assert names(client, q=entries[1].key.hash[:6]) == ["640"]
    assert names(client, q=entries[1].key.hash[6:]) == []
    with Database() as database, database.writing() as connection:
        request = {"op": {"kind": "gone", "m": 64, "n": 8}}
        queue_misses(connection, [Miss("b", "h", "missed", "gone", "chip", 1, 1.0, request)])
    assert [names(client, "/api/misses", q=size) for size in ("64x8", "6")] == [["missed"], []]


@pytest.mark.parametrize("fixture", ["format-0001", "format-0001-measured", "format-0002-measured"])
def test_the_runs_of_older_formats_show_whole(database_url, fixture):
    restore_store(FIXTURES / fixture, database_url)
    run("cache", "upgrade")
    client, stored = client_of(), [row for _, row in rows_of(FIXTURES / fixture, "tilefwk_results")]
    shown = 0
    for each in client.get("/api/runs").json()["rows"]:
        rows = client.get(f"/api/runs/{each['id']}/kernels?sort=-saved_us").json()["rows"]
        savings = [row["saved_us"] for row in rows]
        assert savings == pytest.approx(sorted(savings, reverse=True))
        assert all(row["route"] == "none" for row in rows if row["is_tie"] and not row["children"])
        saved_us = sum(row["saved_us"] for row in rows if not row["children"])
        assert sum(t["default_us"] - t["time_us"] for t in each["totals"]) == pytest.approx(
            saved_us
        )
        page = html.unescape(client.get(f"/runs/{each['id']}").text)
        summary = each["summary"]
        said = [*summary.get("warnings", ()), *(s["reason"] for s in summary.get("skipped", ()))]
        said += [failure["reason"] for failure in (summary.get("device") or {}).get("failures", ())]
        assert all(text in page for text in said)
        assert ("tilefwk export" in page) >= any(row["route"] == "own-kernel" for row in rows)
        for row in rows:
            assert client.get(f"/kernels/{row['hash']}?run={each['id']}").status_code == 200
        shown += len(rows)
    assert shown == len(stored) > 0
    assert all(client.get(path).status_code == 200 for path in ("/", "/entries", "/misses"))


def test_a_runs_kernels_sort_and_its_timings_are_never_added_up(database_url):
    record_run(
        result("clear", "simulated", 10.0, 5.0, [1.5, 2.5]),
        result("doubtful", "simulated", 40.0, 25.0, [0.9, 1.7]),
        result("on the device", "measured", 30.0, 10.0),
    )
    client, path = client_of(), "/api/runs/1/kernels"
    assert names(client, path) == ["doubtful", "on the device", "clear"]
    assert names(client, path, sort="-gain") == ["on the device", "clear", "doubtful"]
    assert all(len(names(client, path, sort=sort)) == 3 for sort in RESULT_ORDERS)
    totals = client.get("/api/runs/1").json()["totals"]
    assert {each["timing"]: each["time_us"] for each in totals} == {"measured": 20, "simulated": 60}
    page = client.get("/runs/1").text
    assert ">2.00x<" in page
    assert ">1.60x<" not in page  # its range reaches 1
    assert ">1.60x?<" in page


def test_hit_rate_follows_the_window_and_metrics_count_all_time(database_url):
    store(made_up_entry())
    now = int(time.time() // 60)
    counted = [(1, "cache", 3), (1, "neighbor", 1), (1, "pinned", 9), (600, "default", 4)]
    for ago, source, count in counted:
        row = {"minute": now - ago, "source": source, "count": count}
        sql(
            database_url,
            "INSERT INTO tilefwk_lookups VALUES (:minute, :source, :count, 2, 0)",
            **row,
        )
    client = client_of()
    hour, day = (client.get(f"/api/overview?window={w}").json()["lookups"] for w in ("1h", "24h"))
    assert (hour["hit_rate"], hour["saved_us"]["simulated"], day["hit_rate"]) == (0.75, 6, 0.375)
    rates = [step["hit_rate"] for step in day["series"] if step["by_source"]]
    assert rates == [0, 0.75]
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
    }
    assert samples["tilefwk_lookups_total", "default"] == 4
    assert samples["tilefwk_entries", "matmul", "simulated"] == 1
    assert samples[("tilefwk_stale_entries",)] == 1


def test_failed_and_killed_runs_are_failures_and_a_live_one_is_not(database_url):
    with Database() as database:
        with pytest.raises(OSError), recorded_run(database, "tune", "a", "chip", {}):
            raise OSError("the disk is full")
        record_run()
        sql(database_url, "UPDATE tilefwk_runs SET status='running', started_at=0 WHERE id=2")
        with recorded_run(database, "tune", "c", "chip", {}):
            overview = client_of().get("/api/overview").json()
            for status, run_id in [("failed", 1), ("interrupted", 2), ("running", 3)]:
                found = client_of().get("/api/runs", params={"q": status}).json()["rows"]
                assert [run["id"] for run in found] == [run_id]
    assert [(run["id"], run["error"]) for run in overview["failures"]] == [
        (2, None),
        (1, "the disk is full"),
    ]
    assert overview["runs"] == {"failed": 1, "interrupted": 1, "running": 1}


def test_csv_has_every_matching_row_and_no_formula(tuned, monkeypatch):
    monkeypatch.setattr(downloads, "_PAGE_ROWS", 2)
    rows = list(csv.DictReader(tuned.client.get("/runs/1/kernels.csv").text.splitlines()))
    expected = {MARKUP_NAME, f"'{FORMULA_NAME}", "attention", "graph", "y", "s+out", "pinned"}
    assert {row["name"] for row in rows} == expected
    found = csv.DictReader(tuned.client.get("/entries.csv?q=attention").text.splitlines())
    assert [float(row["time_us"]) for row in found] == [tuned.kernels["attention"].time_us]


def test_any_query_gets_an_answer_or_a_reason(tuned):
    @given(
        st.sampled_from(["/", "/runs", "/runs/1", "/entries", "/api/entries", "/entries.csv"]),
        st.dictionaries(
            st.sampled_from(["q", "sort", "page", "per_page", "window", "self", "token"]),
            st.text(max_size=8) | st.integers().map(str),
        ),
    )
    def check(path, query):
        assert tuned.client.get(path, params=query).status_code in (200, 400)

    check()
    assert "did you mean gain" in tuned.client.get("/api/entries?sort=gian").json()["error"]
    for path in ("/runs/9", "/kernels/0000000000000000", "/kernels/%00", "/nowhere"):
        assert tuned.client.get(path).status_code == 404
    assert tuned.client.get(f"/runs/{2**70}").status_code == 400
