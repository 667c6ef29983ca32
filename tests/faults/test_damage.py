"""Damaged rows: each harms one entry at most, is found, and is healed by the next tune."""

import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

import tilefwk
from support.cli import ADD, GRAPH, MATMUL, run, run_json, write_ops
from support.stores import sql
from tilefwk.base.errors import StoreError
from tilefwk.cache.entry import Entry
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import count_lookups
from tilefwk.storage.usage import costliest_misses
from tilefwk.upkeep.verification import verify_store


def tune(workload, trials=0):
    return tilefwk.tune(workload, direct=True, trials=trials, evaluations=30)


@pytest.fixture
def tuned(tmp_path, database_url):
    workload = tilefwk.load(write_ops(tmp_path, [MATMUL, ADD, GRAPH]))
    return workload, tune(workload)


def damage(url, kernel, change, **parameters):
    statement = f"UPDATE tilefwk_entries SET {change} WHERE hash = :hash"
    sql(url, statement, hash=kernel.hash, **parameters)


def blob_of(url, kernel):
    query = "SELECT blob FROM tilefwk_entries WHERE hash = :hash"
    return bytes(sql(url, query, hash=kernel.hash)[0][0])


def flipped(blob):
    return blob[:-40] + bytes([blob[-40] ^ 1]) + blob[-39:]


def found_by_verify():
    with Database() as database:
        return [problem.hash for problem in verify_store(database).problems]


def misses(workload):
    return [kernel.is_miss for kernel in tilefwk.replay(workload).kernels]


def assert_heals(workload, report):
    healed = tune(workload)
    assert found_by_verify() == []
    assert tilefwk.replay(workload, strict=True).time_us == report.time_us
    return healed


def test_a_flipped_byte_is_a_counted_miss_for_that_entry_alone(tuned, database_url):
    workload, report = tuned
    kernel = report.kernels[0]
    # The time would win any contest, if contests went by columns.
    change = {"blob": flipped(blob_of(database_url, kernel))}
    damage(database_url, kernel, "blob = :blob, time_us = 0", **change)
    replayed = run("replay", workload.path, "--strict", "--json", code=3)
    sources = [each["source"] for each in json.loads(replayed.stdout)["kernels"]]
    assert sources == ["default", "cache", "cache"]
    assert f"entry {kernel.hash} of {kernel.name} is damaged" in replayed.stderr
    with Database() as database:
        assert count_lookups(database) == {"cache": 2, "default": 1}
        assert [miss.hash for miss in costliest_misses(database, 5)] == [kernel.hash]
    (problem,) = run_json("cache", "verify", code=1)["problems"]
    assert (problem["hash"], "checksum" in problem["what"]) == (kernel.hash, True)
    healed = assert_heals(workload, report)
    assert [each.source for each in healed.kernels] == ["tuned", "cache", "cache"]


def test_a_cut_emptied_or_misplaced_blob_of_a_kernel_or_a_graph_heals(tuned, database_url):
    workload, report = tuned
    another = blob_of(database_url, report.kernels[0])
    for position in (1, 2):
        kernel = report.kernels[position]
        for blob in (blob_of(database_url, kernel)[:-1], b"", another):
            damage(database_url, kernel, "blob = :blob", blob=blob)
            assert misses(workload) == [False, position == 1, position == 2]
            assert found_by_verify() == [kernel.hash]
            assert (assert_heals(workload, report).evaluations > 0) == (position == 1)


def test_a_damaged_kernel_of_a_graph_makes_that_graph_a_miss(tuned, database_url):
    workload, report = tuned
    graph = report.kernels[2]
    damage(database_url, child := graph.children[1], "blob = :blob", blob=b"gone")
    assert misses(workload) == [False, False, True]
    assert set(found_by_verify()) == {graph.hash, child.hash}
    assert_heals(workload, report)


def test_a_field_of_the_wrong_type_under_a_right_checksum_is_found(tuned, database_url):
    _, report = tuned
    kernel = report.kernels[0]
    miswritten = replace(Entry.from_bytes(blob_of(database_url, kernel)), note=7)
    damage(database_url, kernel, "blob = :blob", blob=miswritten.to_bytes())
    assert found_by_verify() == [kernel.hash]


def test_damaged_columns_are_found_and_mended_without_a_search(tuned, database_url):
    workload, report = tuned
    changes = ["time_us = 0", "tiling = '{\"cor'", "sizes = '[1, []]'", "family_hash = 'x'"]
    if database_url.startswith("sqlite"):  # which lets any bytes into any column
        not_text = "CAST(x'ff00fe' AS TEXT)"
        changes += [f"name = {not_text}, tiling = {not_text}, timer = x'ff'", "default_us = 'x'"]
    for change in changes:
        for kernel in report.kernels[::2]:
            damage(database_url, kernel, change)
        assert set(found_by_verify()) == {kernel.hash for kernel in report.kernels[::2]}
        assert tilefwk.replay(workload, strict=True).time_us == report.time_us
        with tilefwk.open_cache(read_only=True) as cache:
            borrower = cache.lookup(tilefwk.make_op(**MATMUL | {"m": 208}), workload.soc)
        assert borrower.time_us <= borrower.default_us
        assert assert_heals(workload, report).evaluations == 0


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_blob_turned_into_text_is_a_miss_and_every_listing_still_works(tuned, database_url):
    workload, report = tuned
    kernel, broken = report.kernels[0], "CAST(x'7bff' AS TEXT)"
    damage(database_url, kernel, f"blob = CAST(blob AS TEXT), tiling = {broken}, name = x'ff'")
    sql(database_url, f"UPDATE tilefwk_runs SET settings = {broken}, summary = '[', input = x'ff'")
    assert misses(workload) == [True, False, False]
    sql(database_url, f"UPDATE tilefwk_misses SET request = {broken}")
    with Database() as database:
        assert costliest_misses(database, 5) == []
    assert found_by_verify() == [kernel.hash]
    assert kernel.hash in run("cache", "list").stdout
    assert "completed" in run("runs").stdout
    assert_heals(workload, report)


def test_a_damaged_search_or_threshold_study_is_made_again(tmp_path, database_url, caplog):
    workload = tilefwk.load(write_ops(tmp_path, [ADD]))
    report = tune(workload, trials=2)
    flattering = json.dumps(vars(replace(report.flag_study, time_us=0.001)))
    for summary in (flattering, "[]", "null"):
        sql(database_url, f"UPDATE tilefwk_searches SET summary = '{summary}'".replace(":", r"\:"))
        again = tune(workload, trials=2)
        assert (again.flag_study, again.evaluations > 0) == (report.flag_study, True)
        assert tune(workload, trials=2).evaluations == 0
    assert "has a damaged record" in caplog.text


def test_any_flipped_bit_of_the_file_is_one_error_or_heals(tmp_path, home):
    workload = tilefwk.load(write_ops(tmp_path, [MATMUL]))
    report, whole = tune(workload), (home / "tilefwk.db").read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]
    name_in_schema = whole.index(b"sqlite_autoindex")  # SQLite's message then is not UTF-8
    healed = 0
    for at in [name_in_schema, *random.Random(0).sample(used, 30)]:
        for file in home.iterdir():
            file.unlink()
        (home / "tilefwk.db").write_bytes(whole[:at] + bytes([whole[at] ^ 128]) + whole[at + 1 :])
        with suppress(StoreError):
            found_by_verify()
            assert tune(workload).time_us == report.time_us
            healed += 1
    assert 0 < healed < 31


def test_verify_finds_damage_in_pages_that_hold_no_entry(tmp_path, home):
    tune(tilefwk.load(write_ops(tmp_path, [MATMUL])))
    whole = (file := home / "tilefwk.db").read_bytes()
    query = "SELECT rootpage FROM sqlite_master WHERE name = 'ix_tilefwk_runs_started_at'"
    page_bytes, page = int.from_bytes(whole[16:18]), sql(f"sqlite:///{file}", query)[0][0]
    file.write_bytes(whole[: page_bytes * page - 3] + b"odd" + whole[page_bytes * page :])
    with Database() as database:
        (problem,) = verify_store(database).problems
    assert "the file is damaged" in problem.what
