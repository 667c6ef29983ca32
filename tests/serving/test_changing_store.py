"""An open cache beside a store that changes, fails and comes back."""

import os
import random
import signal
import time

import pytest
from sqlalchemy import text

import tilefwk
from support.cli import MATMUL, only_line, run, run_json
from support.processes import wait_until
from support.stores import made_up_entry, raw_connection, sql, store
from tilefwk.serving import held
from tilefwk.storage.changes import read_changes, read_revision
from tilefwk.storage.database import Database
from tilefwk.storage.entries import remove_entries
from tilefwk.storage.inventory import count_lookups
from tilefwk.storage.usage import costliest_misses

SOC = "910B2"
KERNEL = {"kind": "custom", "name": "k", "parameters": {"block": [1, 2]}, "default": {"block": 1}}


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setattr("tilefwk.serving.lookup._BACKGROUND_SECONDS", 0.05)
    monkeypatch.setattr("tilefwk.serving.lookup._RETRY_SECONDS", 0.05)
    monkeypatch.setattr("tilefwk.serving.usage._SILENT_SECONDS", 0.0)


def matmul(m):
    return tilefwk.make_op(**MATMUL | {"m": m})


def tune(*ops, **options):
    options = options or {"trials": 0}
    return tilefwk.tune(tilefwk.make_workload(ops, SOC), direct=True, **options)


def measure(op, **options):
    return tune(op, measure=lambda run: 100 if run["is_default"] else 50, **options)


def remove(*hashes):
    with Database() as database, database.writing() as connection:
        remove_entries(connection, hashes)


def test_a_write_drops_only_the_plans_that_it_changes(database_url):
    kept, removed, measured = ops = [matmul(m) for m in (16, 32, 48)]
    tune(*ops)
    with tilefwk.open_cache() as cache:
        before = [cache.lookup(op, SOC) for op in ops]
        tune(matmul(64))
        remove(before[1].hash)
        measure(measured)
        cache.refresh()
        assert cache.lookup(kept, SOC) is before[0]
        assert cache.lookup(removed, SOC).source != "cache"
        assert cache.lookup(measured, SOC).timing == "measured"


def test_another_layer_of_a_held_kernel_needs_no_query_until_its_entry_changes(monkeypatch):
    monkeypatch.setattr("tilefwk.serving.lookup._BACKGROUND_SECONDS", 600)
    tune(matmul(16))
    layers = [matmul(16).model_copy(update={"name": f"layer {n}"}) for n in range(3)]
    with tilefwk.open_cache(read_only=True) as cache:
        first = cache.lookup(layers[0], SOC)
        with monkeypatch.context() as patch:
            patch.setattr(Database, "rows", lambda *_: pytest.fail("the store was asked"))
            second = cache.lookup(layers[1], SOC)
        assert (second.op.name, second.launch) == ("layer 1", first.launch)
        measure(matmul(16))
        cache.refresh()
        assert [cache.lookup(each, SOC).timing for each in layers] == ["measured"] * 3


def test_a_tiling_that_is_found_wrong_drops_no_other_plan():
    tune(kept := matmul(16))
    measure(op := tilefwk.make_op(**KERNEL))
    with tilefwk.open_cache() as cache:
        plan = cache.lookup(kept, SOC)
        assert cache.lookup(op, SOC).tiling == {"block": 2}
        measure(op, check=lambda run: run["is_default"])
        wait_until(lambda: cache.lookup(op, SOC).tiling == {"block": 1})
        assert cache.lookup(kept, SOC) is plan


def test_an_open_cache_serves_what_a_new_one_would(monkeypatch):
    monkeypatch.setattr("tilefwk.serving.entry_reader._PAGE_ROWS", 2)
    draw, ops, hashes = random.Random(0), [matmul(16 * n) for n in range(1, 9)], {}
    with tilefwk.open_cache() as cache:
        for op in draw.choices(ops, k=20):
            if op in hashes:
                remove(hashes.pop(op))
            else:
                hashes[op] = tune(op).kernels[0].hash
            cache.refresh()
            with tilefwk.open_cache(read_only=True) as new:
                for each in ops:
                    old_plan, new_plan = cache.lookup(each, SOC), new.lookup(each, SOC)
                    assert (old_plan.source, old_plan.tiling) == (new_plan.source, new_plan.tiling)


def test_the_log_of_changes_says_when_it_has_a_gap(database_url):
    entries = [made_up_entry(number) for number in range(3)]
    with Database() as database:
        revisions = [store(entry) or read_revision(database) for entry in entries]
        changed = read_changes(database, revisions[0], revisions[2])
        assert changed.hashes == {entry.key.hash for entry in entries[1:]}
        sql(database_url, f"DELETE FROM tilefwk_changes WHERE number = {revisions[1]}")
        assert read_changes(database, revisions[0], revisions[2]) is None


def test_old_plans_make_room_and_their_counts_are_kept(monkeypatch):
    monkeypatch.setattr(held, "MOST_HITS", 2)
    monkeypatch.setattr(held, "MOST_MISSES", 3)
    tune(*(tuned := [matmul(m) for m in (16, 32, 48, 64)]))
    with tilefwk.open_cache() as cache:
        for op in [*tuned, *map(matmul, range(100, 120))] * 2:
            cache.lookup(op, SOC)
        assert [len(each) for each in (cache._plans.hits, cache._plans.by_id)] == [2, 5]
    with Database() as database:
        counts = count_lookups(database)
    assert (counts.pop("cache"), sum(counts.values())) == (8, 40)


def test_a_locked_store_warns_once_and_nothing_is_lost(database_url, caplog):
    tune(matmul(16))
    with tilefwk.open_cache() as cache, Database() as database:
        with database.writing():
            assert [cache.lookup(matmul(m), SOC).source == "cache" for m in (16, 17)] == [1, 0]
            wait_until(lambda: caplog.text)
            cache.lookup(matmul(17), SOC)
        wait_until(lambda: sum(miss.count for miss in costliest_misses(database, 9)) == 2)
    assert "wait for the other writer" in only_line(caplog.text)


def test_a_table_that_is_locked_against_readers_fails_no_lookup(postgres_url, caplog):
    tune(matmul(16), trials=0, url=postgres_url)
    with tilefwk.open_cache(postgres_url) as cache:
        with raw_connection(postgres_url) as connection:
            connection.exec_driver_sql("LOCK TABLE tilefwk_entries")
            assert cache.lookup(matmul(16), SOC).source == "default"
        wait_until(lambda: cache.lookup(matmul(16), SOC).source == "cache")
    assert "lock timeout" in only_line(caplog.text)


def test_a_server_that_stops_answering_holds_no_lookup_for_ever(postgres_url, caplog):
    tune(matmul(16), trials=0, url=postgres_url)
    with tilefwk.open_cache(postgres_url, read_only=True) as cache:
        ids = cache._database.rows(text("SELECT pg_backend_pid()"))
        try:
            for (process_id,) in ids:
                os.kill(process_id, signal.SIGSTOP)
            assert cache.lookup(matmul(16), SOC).source == "default"
        finally:
            for (process_id,) in ids:
                os.kill(process_id, signal.SIGCONT)
        wait_until(lambda: cache.lookup(matmul(16), SOC).source == "cache")
    assert "stopped answering" in only_line(caplog.text)


def test_a_full_store_warns_once_and_goes_on_serving(database_url, caplog):
    tune(matmul(16))
    sql(
        database_url,
        """CREATE TRIGGER no_space BEFORE INSERT ON tilefwk_lookups
        BEGIN SELECT RAISE(FAIL, 'database or disk is full'); END"""
        if "sqlite" in database_url
        else """CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE disk_full USING MESSAGE = 'No space left on device'; END $$;
        CREATE TRIGGER no_space BEFORE INSERT ON tilefwk_lookups EXECUTE FUNCTION fail()""",
    )
    with tilefwk.open_cache() as cache:
        wait_until(lambda: cache.lookup(matmul(17), SOC) and caplog.text)
        assert cache.lookup(matmul(16), SOC).source == "cache"
    assert "free some space" in only_line(caplog.text)


def test_a_file_that_is_gone_warns_once_and_held_plans_stay(home, caplog):
    tune(matmul(16), matmul(32))
    with tilefwk.open_cache(read_only=True) as cache:
        cache.lookup(matmul(16), SOC)
        moved = home.rename(home.with_name("moved"))
        wait_until(lambda: caplog.text)
        assert [cache.lookup(matmul(m), SOC).source for m in (16, 32)] == ["cache", "default"]
        moved.rename(home)
        wait_until(lambda: cache.lookup(matmul(32), SOC).source == "cache")
    assert "is gone" in only_line(caplog.text)


@pytest.mark.parametrize("read_only", [False, True])
def test_the_other_toolchain_tag_is_named_once(caplog, read_only):
    measure(op := tilefwk.make_op(**KERNEL), toolchain="cann-8.3")
    caplog.clear()
    with tilefwk.open_cache(read_only=read_only, toolchain="cann-8.5") as cache:
        for _ in range(3):
            assert cache.lookup(op, SOC).source == "default"
            time.sleep(0.06)
    assert "measured under the toolchain tag 'cann-8.3'" in only_line(caplog.text)
    caplog.clear()
    tilefwk.replay(tilefwk.make_workload([op, op], SOC), read_only=read_only)
    assert "'cann-8.3' are not served, since this runs with no" in only_line(caplog.text)
    caplog.clear()
    tilefwk.replay(tilefwk.make_workload([op], SOC), toolchain="cann-8.3")
    tilefwk.replay(tilefwk.make_workload([op], "910B4"))
    assert caplog.text == ""


def test_named_counters_add_up_and_show_in_the_statistics(database_url):
    for _ in range(2):
        with tilefwk.open_cache() as cache:
            cache.count("steps")
            cache.count("saved_us", 1.25)
            for name, amount in [("two words", 1), ("steps", float("nan"))]:
                with pytest.raises(tilefwk.InputError):
                    cache.count(name, amount)
    assert run_json("cache", "stats")["counters"] == {"saved_us": 2.5, "steps": 2}


def test_the_file_shrinks_after_a_prune_while_a_server_has_it_open(home):
    tune(op := tilefwk.make_op(**MATMUL, name="kept"))
    store(*(made_up_entry(number, program=bytes(4000)) for number in range(500)))
    with tilefwk.open_cache() as cache:
        before = sum(each.stat().st_size for each in home.glob("tilefwk.db*"))
        assert "removed: 500" in run("cache", "prune", "--name", "kernel").stdout
        assert sum(each.stat().st_size for each in home.glob("tilefwk.db*")) < before / 5
        assert cache.lookup(op, SOC).source == "cache"
