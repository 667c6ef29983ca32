"""What the release of format 1 measured stays served, with its runs. It wrote the fixture."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

import tilefwk
from support.formats import FIXTURES, restore_bundle, restore_store, rows_of
from support.stores import contents, sql
from tilefwk.cache.entry import Entry
from tilefwk.kinds.target import Target
from tilefwk.schedules.definitions import read_schedule
from tilefwk.serving.plans.keys import function_key, measurements_hash, problem_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.storage.measurements import read_measurements
from tilefwk.storage.searches import read_searches
from tilefwk.upkeep.bundles import import_bundle
from tilefwk.upkeep.verification import verify_store

FIXTURE = FIXTURES / "format-0001-measured"
SERVED = json.loads((FIXTURE / "served.json").read_text())
OPTIONS = {"direct": True, "trials": 1, "evaluations": 12, "toolchain": "old"}
OPTIONS |= {"measure": "sh time.sh", "measure_candidates": 3}


@pytest.fixture(autouse=True)
def in_the_fixture(monkeypatch):
    monkeypatch.chdir(FIXTURE)


@pytest.fixture
def old_url(database_url):
    restore_store(FIXTURE, database_url)
    return database_url


@pytest.fixture
def old_file(home):
    home.mkdir()
    restore_store(FIXTURE, f"sqlite:///{home}/tilefwk.db")
    return home / "tilefwk.db"


def assert_served(**options):
    for name, kernels in SERVED.items():
        report = tilefwk.replay(tilefwk.load(f"{name}.json"), toolchain="old", **options)
        for old, new in zip(kernels, report.kernels, strict=True):
            if old["timing"] == "measured":
                assert {key: getattr(new, key) for key in old} == old
                assert new.source == "cache"


def migrate():
    with Database() as database:
        assert database.upgrade()


def test_a_reader_is_served_and_changes_nothing(old_url):
    before = contents(old_url)
    assert_served(read_only=True)
    workload = tilefwk.load("overridden.json")
    with tilefwk.open_cache(toolchain="old", read_only=True) as cache:
        assert cache.lookup(workload.ops[0], workload.chip).time_us == 50
    assert contents(old_url) == before


def test_a_file_without_write_permission_is_served(old_file):
    before = old_file.read_bytes()
    old_file.chmod(0o444)
    assert_served()
    assert old_file.read_bytes() == before


def test_a_migration_keeps_every_entry_with_its_runs_and_searches(old_url):
    before = contents(old_url)
    migrate()
    after = contents(old_url)
    assert {name: len(after[name]) for name in before} == {n: len(r) for n, r in before.items()}
    assert_served(read_only=True)
    with Database() as database:
        assert verify_store(database).problems == ()
        hashes = [row["hash"] for row in list_entries(database, Selection(), None)]
        for entry in read_entries(database, hashes).values():
            op, target = problem_of(entry)
            assert op.kind == "graph" or read_searches(database, entry.key.hash)
            if entry.key.timing == "measured":
                assert len(read_measurements(database, measurements_hash(op, target))) > 1
                key = function_key(op, target)
                assert (key.problem, key.family_hash) == (entry.key.problem, entry.key.family_hash)


@pytest.mark.parametrize("name", SERVED)
def test_a_repeated_tune_makes_no_run(old_file, name):
    assert tilefwk.tune(tilefwk.load(f"{name}.json"), **OPTIONS).device.runs == 0
    assert_served()


def test_runs_outlive_an_entry_that_was_pruned_before_the_migration(old_file):
    migrate()
    workload = tilefwk.load("pruned.json")
    stored_under = measurements_hash(workload.ops[0], Target(workload.chip, toolchain="old"))
    with Database() as database:
        assert len(read_measurements(database, stored_under)) == 4


def test_an_old_bundle_is_served(database_url, tmp_path):
    with Database() as database:
        import_bundle(database, restore_bundle(FIXTURE, tmp_path / "bundle"))
        assert verify_store(database).problems == ()
    assert_served()


def test_a_damaged_entry_does_not_hold_up_the_migration(old_url):
    victim = rows_of(FIXTURE, "tilefwk_entries")[0][1]["hash"]
    sql(old_url, "UPDATE tilefwk_entries SET blob = :b WHERE hash = :h", b=b"x", h=victim)
    migrate()
    with Database() as database:
        hashes = [row["hash"] for row in list_entries(database, Selection(), None)]
        found = read_entries(database, hashes)
    assert [name for name, each in found.items() if not isinstance(each, Entry)] == [victim]


KILLED_HALF_WAY = """
import os, signal
from sqlalchemy import Engine, event
from tilefwk.storage.database import Database

@event.listens_for(Engine, "after_cursor_execute")
def kill(connection, cursor, statement, *_):
    if statement.startswith("UPDATE tilefwk_results"):
        os.kill(os.getpid(), signal.SIGKILL)

Database().upgrade()
"""


def test_a_killed_migration_loses_nothing(old_url):
    before = contents(old_url)
    assert subprocess.run([sys.executable, "-c", KILLED_HALF_WAY]).returncode == -signal.SIGKILL
    assert contents(old_url) == before
    migrate()
    assert_served()


@pytest.mark.parametrize("name", ["nightly", "learn"])
def test_an_old_schedule_is_read_whole(home, name):
    shutil.copytree(FIXTURE / "schedules", home / "schedules")
    old = json.loads((home / "schedules" / f"{name}.json").read_text())
    new = read_schedule(name).model_dump(mode="json")
    assert new["trigger"] == old["trigger"]
    assert {key: new["job"][key] for key in old["job"]} == old["job"]
