"""Every released format must open and replay. tools/dump_format.py made the fixtures.

Simulated entries go stale when the model changes, so these tests hold on both sides of that.
Measured entries never do: a miss there means that a key or a launch record has changed meaning.
"""

import json

import pytest
from sqlalchemy import inspect

import tilefwk
from support.formats import (
    FIXTURES,
    load_after_the_upgrade_step,
    restore_bundle,
    restore_store,
    rows_of,
)
from support.stores import raw_connection
from tilefwk.cache import format_1, format_2
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.registry import kind_names
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.keys import function_key
from tilefwk.sim.calibrations import calibration_file
from tilefwk.storage import tables
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_same_problems
from tilefwk.storage.inventory import Selection
from tilefwk.storage.runs import read_runs
from tilefwk.storage.schema import upgrade
from tilefwk.storage.searches import read_searches
from tilefwk.storage.usage import costliest_misses
from tilefwk.upkeep.bundles import import_bundle
from tilefwk.upkeep.pruning import prune
from tilefwk.upkeep.verification import verify_store


@pytest.fixture(params=sorted(FIXTURES.glob("format-????")), ids=lambda folder: folder.name)
def fixture(request):
    return request.param


@pytest.fixture
def database(fixture, database_url):
    restore_store(fixture, database_url)
    with Database(upgrades=True) as opened:
        yield opened


def hash_now(row):
    blob, current = bytes.fromhex(row["blob"]["hex"]), row["hash"]
    for step in (format_1.upgrade_entry, lambda data: format_2.upgrade_entry(data, set())):
        if upgraded := step(blob):
            blob, current = upgraded.to_bytes({}), upgraded.hashes["hash"]
    return current


def assert_sound_and_served(fixture, database):
    stored = [row for _, row in rows_of(fixture, "tilefwk_entries")]
    found = verify_store(database)
    assert (found.checked, found.problems) == (len(stored), ())
    measured = load_after_the_upgrade_step(fixture, "measured.json")
    report = tilefwk.replay(measured, strict=True, toolchain="old", read_only=True)
    assert {(k.hash, k.time_us, k.timing) for k in report.kernels} == {
        (hash_now(row), row["time_us"], "measured")
        for row in stored
        if row["timer"] == "measured:old"
    }


def test_each_released_format_has_a_fixture_with_every_table_and_kind(tmp_path):
    names = {folder.name.removeprefix("format-") for folder in FIXTURES.glob("format-????")}
    assert names == {*tables.OLDER_VERSIONS, tables.SCHEMA_VERSION}
    newest = FIXTURES / f"format-{max(names)}"
    with raw_connection(f"sqlite:///{tmp_path}/built.db") as connection:
        upgrade(connection, max(names))
        built = inspect(connection)
        declared = {
            name: {column["name"] for column in built.get_columns(name)}
            for name in built.get_table_names()
        }
    assert {name: set(row) for name, row in rows_of(newest)} == declared
    kinds = {row["kind"] for _, row in rows_of(newest, "tilefwk_entries")}
    assert {"graph"} < kinds <= set(kind_names())


def test_an_old_store_verifies_and_serves_its_measured_entries(fixture, database):
    assert_sound_and_served(fixture, database)


def test_an_old_bundle_imports(fixture, database_url, tmp_path):
    bundle = restore_bundle(fixture, tmp_path / "bundle")
    with Database() as database:
        import_bundle(database, bundle)
        assert_sound_and_served(fixture, database)


def test_an_old_store_replays_and_can_be_tuned_further(fixture, database):
    workload = tilefwk.load(fixture / "simulated.json")
    replayed = tilefwk.replay(workload)
    tuned = tilefwk.tune(workload, direct=True, trials=0, evaluations=8)
    for old, new in zip(replayed.kernels, tuned.kernels, strict=True):
        assert old.time_us <= old.default_us
        assert new.time_us <= old.time_us or new.kind == "graph"
    assert tilefwk.replay(workload, strict=True).time_us == tuned.time_us


def test_a_stale_entry_is_no_hit_but_lends_its_tiling(fixture, database):
    calibration_file("new").parent.mkdir(parents=True)
    changed = json.loads((fixture / "calibration.json").read_text())
    changed["values"]["attention"] = {
        k: v * 1.001 for k, v in changed["values"]["attention"].items()
    }
    calibration_file("new").write_text(json.dumps(changed))
    workload = tilefwk.load(fixture / "calibrated.json")
    (kernel,) = tilefwk.replay(workload, calibration="new").kernels
    assert (kernel.source, kernel.time_us < kernel.default_us) == ("neighbor", True)
    # Its own calibration is not in this home, which does not prove that it is gone.
    (old,) = [row for _, row in rows_of(fixture, "tilefwk_results") if row["run_id"] == 2]
    (row,) = [row for _, row in rows_of(fixture, "tilefwk_entries") if row["hash"] == old["hash"]]
    assert hash_now(row) not in prune(database, Selection(), stale=True).removed


def test_every_old_tiling_is_still_found_for_its_problem_and_legal(fixture, database):
    workload = tilefwk.load(fixture / "simulated.json")
    target = Target(workload.chip)
    for op in workload.ops:
        earlier = read_same_problems(database, [function_key(op, target).problem_hash])
        assert earlier
        for entry in earlier if op.kind != "graph" else ():
            template = untuned_plan(op, target).template
            today = template.describe(pinned_tiling(template, entry.tiling))
            assert {name: today[name] for name in entry.tiling} == entry.tiling  # it may have more


@pytest.mark.parametrize("fixture", sorted(FIXTURES.glob("format-????"))[2:], indirect=True)
def test_a_stored_recording_is_an_input(database):
    assert tilefwk.load("server:").recording.steps == 700


def test_old_history_can_be_read(fixture, database):
    assert {run.status for run in read_runs(database, most=9)} == {"completed"}
    (miss,) = costliest_misses(database, 5)
    assert tilefwk.make_op(**miss.request["op"]).m == 8
    assert Target.from_json(miss.request["target"]).chip.name == miss.soc
    hashes = {row["hash"]: hash_now(row) for _, row in rows_of(fixture, "tilefwk_entries")}
    for _, row in rows_of(fixture, "tilefwk_searches"):
        found = read_searches(database, hashes.get(row["hash"], row["hash"]))
        assert row["search_key"] in [each.search_key for each in found]
