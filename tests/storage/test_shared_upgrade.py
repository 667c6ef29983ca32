"""A store that several releases share: only a job that stores results upgrades it, and says so."""

import json
import multiprocessing
import socket
import threading
from contextlib import contextmanager, suppress

import pytest

import tilefwk
from support.cli import MATMUL, only_line, run, run_json
from support.dashboard import client_of
from support.formats import FIXTURES, restore_bundle, restore_store
from support.postgres import free_port
from support.processes import wait_until
from support.stores import contents, made_up_entry, sql, store
from tilefwk.base.errors import StoreError
from tilefwk.storage.database import Database
from tilefwk.storage.tables import SCHEMA_VERSION

OLD = FIXTURES / "format-0002"
MEASURED = OLD / "measured.json"
QUICK = {"direct": True, "trials": 0, "evaluations": 8}


@pytest.fixture(autouse=True)
def quick_turns(monkeypatch):
    monkeypatch.setattr("tilefwk.serving.lookup._BACKGROUND_SECONDS", 0.05)
    monkeypatch.setattr("tilefwk.serving.lookup._RETRY_SECONDS", 0.05)
    monkeypatch.setattr("tilefwk.serving.usage._SILENT_SECONDS", 0.0)


@pytest.fixture
def old_file(home):
    home.mkdir()
    restore_store(OLD, f"sqlite:///{home}/tilefwk.db")
    return home / "tilefwk.db"


def version(url):
    return sql(url, "SELECT version_num FROM tilefwk_alembic_version")[0][0]


def upgrade_by_a_newer_release(url):
    sql(url, "UPDATE tilefwk_alembic_version SET version_num = '0099'")


@pytest.mark.parametrize("fixture", ["format-0001", "format-0002"])
def test_lookups_are_served_from_an_older_store_and_change_nothing(fixture, database_url, caplog):
    restore_store(FIXTURES / fixture, database_url)
    before, op = contents(database_url), tilefwk.load(MEASURED).ops[1]
    with tilefwk.open_cache(toolchain="old") as cache:
        assert cache.lookup(op, "910B2").timing == "measured"
        cache.lookup(tilefwk.make_op(**MATMUL | {"m": 7}), "910B2")
        cache.count("steps")
        wait_until(lambda: caplog.text)
    assert "tilefwk cache upgrade" in only_line(caplog.text)
    assert contents(database_url) == before


def test_forked_workers_follow_an_older_store_as_it_changes(database_url):
    restore_store(OLD, database_url)
    kept, removed = tilefwk.load(MEASURED).ops[1:3]

    def work():
        assert cache.lookup(kept, "910B2").timing == "measured"
        assert cache.lookup(removed, "910B2").timing == "measured"
        sql(database_url, "DELETE FROM tilefwk_entries WHERE kind = 'attention'")
        sql(database_url, "UPDATE tilefwk_revision SET number = number + 5")
        wait_until(lambda: cache.lookup(removed, "910B2").source == "default")
        assert cache.lookup(kept, "910B2").timing == "measured"

    with tilefwk.open_cache(toolchain="old", read_only=True) as cache:
        (worker := multiprocessing.get_context("fork").Process(target=work)).start()
        worker.join()
    assert worker.exitcode == 0


def test_nor_does_any_command_that_stores_no_results(old_file, tmp_path):
    before = contents(url := f"sqlite:///{old_file}")
    assert "cache upgrade" in run("replay", MEASURED, "--toolchain", "old", "--strict").stderr
    assert "cache upgrade" in run("cache", "prune", "--older-than", 0, code=1).stderr
    run("cache", "export", tmp_path / "bundle")
    with client_of(url) as client:
        assert [client.get(page).status_code for page in ("/", "/entries")] == [200, 200]
    assert contents(url) == before
    assert not list(old_file.parent.glob("*.bak"))


def test_the_command_upgrades_once(database_url, tmp_path):
    assert "no store" in run("cache", "upgrade", code=2).stderr
    restore_store(OLD, database_url)
    before = contents(database_url)
    done = run_json("cache", "upgrade")
    assert (done["old_format"], done["new_format"]) == (2, int(version(database_url)))
    assert bool(done["copy"]) == ("sqlite" in database_url)
    assert not done["copy"] or contents(f"sqlite:///{done['copy']}") == before
    assert "already" in run("cache", "upgrade").stdout
    assert len(list(tmp_path.glob("*.bak"))) == bool(done["copy"])


@pytest.mark.parametrize("job", ["tune", "import", "schedule"])
def test_a_job_that_stores_results_upgrades_says_so_and_keeps_a_copy(old_file, tmp_path, job):
    before = contents(url := f"sqlite:///{old_file}")
    old_file.chmod(0o600)
    (earlier := old_file.with_name("tilefwk.db.format-2.bak")).write_text("an earlier copy")
    if job == "schedule":
        run("schedule", "add", "learn", "misses", "--every", "1h", "--trials", 0)
        assert version(url) == "0002"
    (tmp_path / "one.json").write_text(json.dumps({"soc": "910B2", "ops": [MATMUL]}))
    words = {
        "tune": ["tune", tmp_path / "one.json", "--direct", "--trials", 0],
        "import": ["cache", "import", restore_bundle(OLD, tmp_path / "bundle")],
        "schedule": ["schedule", "run", "learn", "--direct"],
    }
    said = run(*words[job]).stderr
    copy = old_file.with_name("tilefwk.db.format-2.2.bak")
    assert ("upgraded from format 2" in said, str(copy) in said) == (True, True)
    assert (version(url), contents(f"sqlite:///{copy}")) == (SCHEMA_VERSION, before)
    assert (earlier.read_text(), copy.stat().st_mode & 0o777) == ("an earlier copy", 0o600)


def test_a_store_is_not_upgraded_without_its_copy(old_file, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with Database() as database, pytest.raises(StoreError, match="free some space"):
        database.upgrade()
    assert version(f"sqlite:///{old_file}") == "0002"
    assert not [*old_file.parent.glob("*.bak"), *old_file.parent.glob(".*")]


def test_a_tune_stops_when_the_format_changes_under_it(database_url):
    seen = []

    def measure(request):
        if not seen:
            upgrade_by_a_newer_release(database_url)
            seen.append(contents(database_url))
        return 100

    workload = tilefwk.make_workload([tilefwk.make_op(**MATMUL)], "910B2")
    with pytest.raises(StoreError, match="format 0099, from a newer tilefwk"):
        tilefwk.tune(workload, measure=measure, **QUICK)
    assert [contents(database_url)] == seen


def test_an_open_cache_then_warns_once_writes_nothing_and_serves_what_it_holds(
    database_url, caplog
):
    held, other = (tilefwk.make_op(**MATMUL | {"m": m}) for m in (16, 32))
    tilefwk.tune(tilefwk.make_workload([held, other], "910B2"), **QUICK)
    with tilefwk.open_cache() as cache, tilefwk.open_cache(read_only=True) as reader:
        assert cache.lookup(held, "910B2").source == "cache"
        reader.lookup(held, "910B2")
        upgrade_by_a_newer_release(database_url)
        sql(database_url, "UPDATE tilefwk_revision SET number = number + 1")
        wait_until(lambda: len(caplog.records) == 2)
        before = contents(database_url)
        assert cache.lookup(held, "910B2").source == "cache"
    assert ["from a newer tilefwk" in each.message for each in caplog.records] == [True, True]
    assert contents(database_url) == before


@contextmanager
def relay(port, server_port):
    """Make the test's server answer at another port of loopback."""

    def copy(source, sink):
        with suppress(OSError), source, sink:
            while data := source.recv(65536):
                sink.sendall(data)

    def accept(listener):
        with suppress(OSError):
            while True:
                pair = listener.accept()[0], socket.create_connection(("127.0.0.1", server_port))
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=copy, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", port)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


def test_a_cache_opens_while_postgresql_is_down(postgres_server, postgres_url, caplog):
    op = tilefwk.make_op(**MATMUL)
    tilefwk.tune(tilefwk.make_workload([op], "910B2"), url=postgres_url, **QUICK)
    server_port, port = int(postgres_server.rpartition(":")[2]), free_port()
    with tilefwk.open_cache(postgres_url.replace(f":{server_port}/", f":{port}/")) as cache:
        assert (cache.lookup(op, "910B2").source, cache.stored(op, "910B2")) == ("default", None)
        with relay(port, server_port):
            wait_until(lambda: cache.lookup(op, "910B2").source == "cache")
            assert cache.stored(op, "910B2").entry
            cache.close()
    assert "server is up" in only_line(caplog.text)


@pytest.mark.parametrize(("right", "wrong"), [("/test_", "/no_"), ("test:", "test:not-")])
def test_but_not_with_a_wrong_name_or_password(postgres_url, right, wrong):
    store(made_up_entry(), url=postgres_url)
    with pytest.raises(StoreError):
        tilefwk.open_cache(postgres_url.replace(right, wrong))
