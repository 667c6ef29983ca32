"""What each release measured stays served, with its runs. Those releases wrote the fixtures."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tilefwk
from support.cli import run, run_json
from support.formats import (
    FIXTURES,
    load_after_the_upgrade_step,
    restore_bundle,
    restore_store,
    rows_of,
)
from support.stores import contents, sql
from tilefwk.cache.entry import Entry
from tilefwk.kinds.target import Target
from tilefwk.schedules.definitions import read_schedule
from tilefwk.serving.plans.keys import function_key, measured_key, measurements_hash, problem_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.storage.measurements import read_measurements
from tilefwk.storage.searches import read_searches
from tilefwk.storage.usage import costliest_misses
from tilefwk.upkeep.bundles import import_bundle
from tilefwk.upkeep.verification import verify_store

FIRST, SECOND = FIXTURES / "format-0001-measured", FIXTURES / "format-0002-measured"
OPTIONS = {"direct": True, "trials": 1, "evaluations": 12, "toolchain": "old"}
OPTIONS |= {"measure": "sh time.sh", "measure_candidates": 3}
only_first = pytest.mark.parametrize("fixture", [FIRST], indirect=True, ids=["0001"])
only_second = pytest.mark.parametrize("fixture", [SECOND], indirect=True, ids=["0002"])


@pytest.fixture(params=[FIRST, SECOND], ids=["0001", "0002"])
def fixture(request, monkeypatch):
    monkeypatch.chdir(request.param)
    return request.param


@pytest.fixture
def old_url(fixture, database_url):
    restore_store(fixture, database_url)
    return database_url


@pytest.fixture
def old_file(fixture, home):
    home.mkdir()
    restore_store(fixture, f"sqlite:///{home}/tilefwk.db")
    return home / "tilefwk.db"


def served_then():
    """What the release served for each workload of the current fixture, but for its pins."""
    served = json.loads(Path("served.json").read_text())
    return {name: kernels for name, kernels in served.items() if name != "pins"}


def workload_now(name):
    return load_after_the_upgrade_step(Path.cwd(), f"{name}.json")


def assert_served(**options):
    for name, kernels in served_then().items():
        report = tilefwk.replay(workload_now(name), toolchain="old", **options)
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
    workload = workload_now("measured")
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
            assert op.kind in ("graph", "triton") or read_searches(database, entry.key.hash)
            if entry.key.timing == "measured":
                assert len(read_measurements(database, measurements_hash(op, target))) > 1
                assert not entry.gain_range
                key = measured_key(function_key(op, target), target)
                # On a 950 a family may hold an operator that the measured key has no need of.
                has_family = key.family_hash == entry.key.family_hash or target.chip.family == "950"
                assert (key.problem, has_family) == (entry.key.problem, True)
    moved = "SELECT hash FROM tilefwk_results WHERE timing = 'measured' AND name <> 'pruned'"
    assert {row.hash for row in sql(old_url, moved)} <= set(hashes)


def test_a_repeated_tune_makes_no_run(old_file):
    for name in served_then():
        assert tilefwk.tune(workload_now(name), **OPTIONS).device.runs == 0
    assert_served()


@only_first
def test_runs_outlive_an_entry_that_was_pruned_before_the_migration(old_file):
    migrate()
    workload = tilefwk.load("pruned.json")
    stored_under = measurements_hash(workload.ops[0], Target(workload.chip, toolchain="old"))
    with Database() as database:
        assert len(read_measurements(database, stored_under)) == 4


def test_an_old_bundle_is_served(fixture, database_url, tmp_path):
    with Database() as database:
        import_bundle(database, restore_bundle(fixture, tmp_path / "bundle"))
        assert verify_store(database).problems == ()
    assert_served()


def test_a_damaged_entry_does_not_hold_up_the_migration(fixture, old_url):
    victim = rows_of(fixture, "tilefwk_entries")[0][1]["hash"]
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


def test_an_old_schedule_is_read_whole(fixture, home):
    shutil.copytree(fixture / "schedules", home / "schedules")
    for file in (fixture / "schedules").iterdir():
        old, new = json.loads(file.read_text()), read_schedule(file.stem).model_dump(mode="json")
        assert new["trigger"] == old["trigger"]
        assert {key: new["job"][key] for key in old["job"]} == old["job"]


@only_first
def test_an_entry_of_the_other_template_serves_only_the_operator_that_names_it(old_file):
    plain = tilefwk.replay(tilefwk.load("measured.json"), toolchain="old").kernels
    assert [at for at, each in enumerate(plain) if each.timing != "measured"] == [0, 4, 6]
    (graph,) = [op for op in workload_now("measured").ops if op.kind == "graph"]
    with tilefwk.open_cache(toolchain="old", read_only=True) as cache:
        assert {each.timing for each in cache.lookup(graph, "910B2").children} == {"measured"}
    shown = run_json(
        "cache", "show", tilefwk.replay(workload_now("measured"), toolchain="old").kernels[0].hash
    )
    assert shown["op"]["operator"] == "own"


@only_second
def test_an_old_pin_names_the_operator_that_it_needs_and_then_means_the_same(fixture):
    pins, then = (
        json.loads(Path("pins.json").read_text()),
        json.loads(Path("served.json").read_text()),
    )
    needs = ["own", "MatMulV3", "own", ""]
    for fields, operator, old in zip(pins["ops"], needs, then["pins"], strict=True):
        if operator:
            with pytest.raises(tilefwk.InputError, match=f"write `operator: {operator}`"):
                tilefwk.estimate(tilefwk.make_workload([tilefwk.make_op(**fields)], pins["soc"]))
        op = tilefwk.make_op(**fields, operator=operator)
        (new,) = tilefwk.estimate(tilefwk.make_workload([op], pins["soc"])).kernels
        assert new.tiling == old["tiling"]


@only_second
@pytest.mark.parametrize("from_bundle", [False, True])
def test_old_runs_say_which_winners_were_checked_and_what_was_wrong(
    fixture, database_url, tmp_path, from_bundle
):
    if from_bundle:
        run("cache", "import", restore_bundle(fixture, tmp_path / "bundle"))
    else:
        restore_store(fixture, database_url)
        migrate()
    with tilefwk.open_cache(toolchain="old", read_only=True) as cache:
        for name, is_unchecked in (("measured", True), ("no-bank", False)):
            workload = workload_now(name)
            plans = [cache.lookup(op, workload.chip) for op in workload.ops if op.kind != "graph"]
            assert {plan.is_unchecked for plan in plans} == {is_unchecked}
        assert len(cache.wrong_runs(workload_now("wrong").ops[0], "910B3")) == 3


@only_second
def test_old_misses_are_tuned_by_the_old_schedule(fixture, old_url, home):
    shutil.copytree(fixture / "schedules", home / "schedules")
    with Database() as database:
        missed = [tilefwk.make_op(**each.request["op"]) for each in costliest_misses(database, 9)]
    run("schedule", "run", "learn", "--direct")
    report = tilefwk.replay(tilefwk.make_workload(missed, "910B3"), strict=True)
    assert sorted(each.kind for each in report.kernels) == ["attention", "matmul"]


@only_second
def test_an_old_triton_winner_is_launched_untimed_and_the_decorator_upgrades_nothing(old_file):
    before = contents(url := f"sqlite:///{old_file}")
    for is_upgraded in (False, True):
        done = subprocess.run([sys.executable, "kernel.py"], capture_output=True, text=True)
        assert done.stdout.split() == ["512", "0"], done.stderr
        if not is_upgraded:
            assert contents(url) == before
            migrate()
