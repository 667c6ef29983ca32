"""What the store promises, on SQLite and on PostgreSQL alike."""

import math
import os
from itertools import permutations

import pytest
from sqlalchemy import func, select, text, update

import tilefwk
from support.cli import MATMUL, write_ops
from support.stores import contents, made_up_entry, raw_connection, sql, store, stored
from tilefwk.base.errors import DamagedEntryError, StoreError
from tilefwk.base.limits import MAX_COUNT
from tilefwk.storage import inventory, tables
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries, read_revision, remove_entries
from tilefwk.storage.inventory import Selection
from tilefwk.storage.runs import read_runs, recorded_run
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import read_searches, save_searches, searches_made
from tilefwk.storage.usage import Miss, add_lookups, costliest_misses, queue_misses

ODD_NAMES = [
    "nul\0inside",
    "x'); DROP TABLE tilefwk_entries; --",
    'a "quoted" \\ :name %s 100%_',
    "lone \ud800 surrogate \udcff",
    "注意力 внимание 🙂",
]


@pytest.fixture
def database(database_url):
    with Database() as opened:
        yield opened


def test_the_better_entry_stays_in_any_order_and_ties_go_to_the_default_then_by_bytes(database):
    contests = [
        [{"time_us": 1.0, "program": b"z"}, {"time_us": math.nextafter(1, 2)}, {"time_us": 9.0}],
        [{"is_default": True, "program": b"z"}, {"program": b"a"}, {"program": b"b"}],
        [{"program": b"\x00"}, {"program": b"\x7f"}, {"program": b"\xff"}],
    ]
    cases = [(each[0], order) for each in contests for order in permutations(each)]
    for number, (best, order) in enumerate(cases):
        with database.writing() as connection:
            keep_better(connection, [made_up_entry(2 * number, **each) for each in order])
        for each in order:
            with database.writing() as connection:
                keep_better(connection, [made_up_entry(2 * number + 1, **each)])
        for winner in (made_up_entry(2 * number + apart, **best) for apart in (0, 1)):
            assert read_entries(database, [winner.key.hash]) == {winner.key.hash: winner}


@pytest.mark.parametrize("time_us", [math.nan, math.inf, -1.0])
def test_an_entry_cannot_have_a_time_that_is_no_time(time_us):
    with pytest.raises(DamagedEntryError, match="not finite"):
        made_up_entry(time_us=time_us)


def test_nan_is_refused_in_json_and_its_transaction_leaves_nothing(database):
    record = SearchRecord("0" * 16, "1" * 16, {}, 1, trials=[{"time_us": math.nan}])
    with pytest.raises(Exception, match="not JSON compliant"), database.writing() as connection:
        keep_better(connection, [made_up_entry()])
        save_searches(connection, [record])
    assert stored(made_up_entry()) is None


def test_any_name_is_stored_found_and_given_back(database):
    for number, name in enumerate(ODD_NAMES):
        entry = made_up_entry(number, name=name)
        record = SearchRecord(entry.key.hash, "1" * 16, {name: name}, 1, {"name": name})
        miss = Miss(str(number), "0" * 16, name, "matmul", name, 1, number, {"name": name})
        with recorded_run(database, "tune", name, name, {name: name}), database.writing() as writer:
            keep_better(writer, [entry])
            save_searches(writer, [record])
            queue_misses(writer, [miss])
        assert stored(entry) == entry
        assert read_searches(database, entry.key.hash) == [record]
        assert costliest_misses(database, 1)[0].request == {"name": name}
        assert read_runs(database, most=1)[0].settings == {name: name}
        (listed,) = inventory.list_entries(database, Selection(name_part=name), None)
        assert listed["hash"] == entry.key.hash
    assert listed["name"] == ODD_NAMES[-1]


def test_the_largest_counts_and_smallest_times_come_back_exactly(database, tmp_path):
    for _ in range(2):
        with database.writing() as connection:
            add_lookups(connection, {"cache": (2**61 + 1, 1e-300, 0.0)})
            queue_misses(connection, [Miss("b", "h", "n", "k", "s", 2**61 + 1, 1e30, {"op": {}})])
    assert inventory.count_lookups(database) == {"cache": 2**62 + 2}
    assert costliest_misses(database, 1)[0].count == 2**62 + 2
    workload = tilefwk.load(write_ops(tmp_path, [MATMUL | {"count": MAX_COUNT}]))
    report = tilefwk.tune(workload, direct=True, trials=0, evaluations=1)
    assert database.rows(select(tables.results.c.count)) == [(MAX_COUNT,)]
    assert read_runs(database, most=1)[0].time_us == report.time_us


def test_more_entries_than_fit_in_one_query_are_written_walked_and_removed(database):
    entries = [made_up_entry(number) for number in range(1000)]
    hashes = [entry.key.hash for entry in entries]
    store(*entries)
    assert read_entries(database, hashes) == dict(zip(hashes, entries, strict=True))
    assert [row["hash"] for row in inventory.walk_entries(database, Selection())] == sorted(hashes)
    with database.writing() as connection:
        remove_entries(connection, hashes[1:])
    assert database.rows(select(func.count()).select_from(tables.entries)) == [(1,)]


def test_the_revision_moves_with_every_change_even_if_its_row_was_lost(database, database_url):
    store(made_up_entry(time_us=5.0))
    first = read_revision(database)
    store(made_up_entry(time_us=6.0))
    assert read_revision(database) == first
    store(made_up_entry(time_us=4.0))
    assert read_revision(database) > first
    sql(database_url, "DELETE FROM tilefwk_revision")
    store(made_up_entry(time_us=3.0))
    assert read_revision(database) > 0


def test_a_column_that_flatters_or_slanders_an_entry_decides_no_contest(database_url):
    store(made_up_entry(time_us=5.0))
    sql(database_url, "UPDATE tilefwk_entries SET time_us = 0")
    store(better := made_up_entry(time_us=4.0))
    sql(database_url, "UPDATE tilefwk_entries SET time_us = 1e9")
    store(made_up_entry(time_us=8.0))
    assert stored(better) == better


def test_the_migration_builds_exactly_the_declared_tables(database_url):
    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext
    from sqlalchemy import inspect

    from tilefwk.storage.schema import upgrade

    with raw_connection(database_url) as connection:
        upgrade(connection)
        options = {"version_table": tables.VERSION_TABLE, "compare_type": True}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
        assert context.get_current_revision() == tables.SCHEMA_VERSION
        for name, table in tables.metadata.tables.items():  # which Alembic does not compare
            built = inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert built == table.primary_key.columns.keys()


def test_a_new_file_has_the_schema_that_the_migrations_build(tmp_path):
    from tilefwk.storage.schema import upgrade

    def described(connection):
        rows = connection.exec_driver_sql("SELECT type, name, sql FROM sqlite_master").all()
        return {
            name: (
                connection.exec_driver_sql(f"PRAGMA {kind}_xinfo({name})").all(),
                [word in (sql or "") for word in ("UNIQUE", "AUTOINCREMENT")],
                (sql or "").partition("WHERE")[2],
            )
            for kind, name, sql in rows
        }

    with raw_connection(f"sqlite:///{tmp_path}/migrated.db") as connection:
        upgrade(connection)
        migrated = described(connection)
    with Database(f"sqlite:///{tmp_path}/new.db") as database, database.writing() as connection:
        assert described(connection) == migrated


@pytest.mark.parametrize("first", ["optuna", "tilefwk"])
def test_a_database_is_shared_with_optuna_in_either_order(database_url, first):
    import optuna

    if first == "tilefwk":
        store(made_up_entry(0))
    storage = optuna.storages.RDBStorage(database_url)
    study = optuna.create_study(storage=storage, study_name="theirs")
    study.add_trial(optuna.create_trial(value=1.5))
    assert (stored(made_up_entry(0)) is None) == (first == "optuna")
    store(entry := made_up_entry(1))
    assert stored(entry) == entry
    assert optuna.load_study(storage=database_url, study_name="theirs").best_value == 1.5
    storage.engine.dispose()


def read_everything(database):
    hashes = [made_up_entry().key.hash]
    return [
        read_entries(database, hashes),
        searches_made(database, hashes),
        read_runs(database, most=5),
        costliest_misses(database, 5),
        inventory.count_entries(database),
        list(inventory.walk_entries(database, Selection())),
        read_revision(database),
    ]


def test_readers_create_nothing_and_change_nothing(database, database_url, tmp_path):
    assert not any(read_everything(database))
    assert not list(tmp_path.iterdir())
    assert contents(database_url) == {}
    store(made_up_entry())
    before = contents(database_url)
    assert any(read_everything(database))
    with pytest.raises(StoreError, match=r"read-?only"):
        database.rows(update(tables.revision).values(number=7))
    assert contents(database_url) == before


def test_a_reader_neither_waits_for_a_writer_nor_sees_its_unfinished_work(database):
    store(old := made_up_entry(time_us=5.0))
    with database.writing() as connection:
        keep_better(connection, [new := made_up_entry(time_us=4.0)])
        assert stored(old) == old
    assert stored(old) == new


def test_a_forked_child_leaves_its_parents_connections_alone(database):
    store(entry := made_up_entry())
    read_revision(database)
    if (child := os.fork()) == 0:
        try:
            with database, database.writing() as connection:
                keep_better(connection, [made_up_entry(time_us=1.0)])
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert read_entries(database, [entry.key.hash])[entry.key.hash].time_us == 1.0


def test_a_run_records_how_it_ended(database):
    for error in (ValueError("bad \0 name"), KeyboardInterrupt()):
        with pytest.raises(type(error)), recorded_run(database, "tune", "a.yaml", "chip", {}):
            raise error
    with recorded_run(database, "tune", "a.yaml", "chip", {}):
        assert read_runs(database, most=1)[0].status == "running"
    found = read_runs(database, most=5)
    assert [run.status for run in found] == ["completed", "interrupted", "failed"]
    assert found[2].error.startswith("bad")


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("started_at = 1", "interrupted"),  # its process id is now a younger process's
        ("host = 'elsewhere'", "running"),
        ("host = 'elsewhere', updated_at = 1", "interrupted"),
    ],
)
def test_a_run_that_nobody_runs_any_more_is_interrupted(database, change, status):
    with recorded_run(database, "tune", "a.yaml", "chip", {}):
        with database.writing() as connection:
            connection.execute(text(f"UPDATE tilefwk_runs SET {change}"))
        assert read_runs(database, most=1)[0].status == status
