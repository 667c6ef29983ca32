"""A store or an output that cannot be used gets one clear line, and nothing is damaged."""

import os
import re
import resource
import socket
import sqlite3
from contextlib import closing

import pytest

import tilefwk
from support.cli import ADD, MATMUL, only_line, run, write_ops
from support.postgres import free_port
from support.processes import started, wait_until
from support.stores import contents, made_up_entry, sql, store
from tilefwk.base.errors import StoreError
from tilefwk.storage.database import Database
from tilefwk.upkeep.verification import verify_store

QUICK = ("--direct", "--trials=0", "--evaluations=5")


@pytest.fixture
def path(tmp_path):
    return write_ops(tmp_path, [MATMUL])


@pytest.fixture
def more(tmp_path):
    ops = [MATMUL | {"m": size} for size in range(200, 240)]
    return write_ops(tmp_path, ops, name="more.json")


def tune(path):
    return tilefwk.tune(tilefwk.load(path), direct=True, trials=0, evaluations=5)


def sound_entries():
    with Database() as database:
        found = verify_store(database)
    assert found.problems == ()
    return found.checked


def refusals(path, opens=(tilefwk.open_cache,)):
    """Of the real `tune`, and of each way to read."""
    lines = [only_line(run("tune", path, *QUICK, code=1).stderr).removeprefix("error: ")]
    for read in (*opens, sound_entries, lambda: tilefwk.replay(tilefwk.load(path))):
        with pytest.raises(StoreError) as caught:
            read()
        lines.append(str(caught.value))
    return lines


@pytest.fixture
def no_bytecode(monkeypatch):
    """Under a limit on file size, Python would leave cut .pyc files behind."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")


def test_a_full_disk_keeps_what_was_stored_and_the_tune_resumes(path, more, no_bytecode):
    tune(path)
    with started("tune", more, *QUICK) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (400_000, 400_000))
        _, stderr = process.communicate(timeout=120)
    assert (process.returncode, "free space" in only_line(stderr)) == (1, True)
    assert 1 < sound_entries() < 40
    assert "running" not in run("runs").stdout
    tune(more)
    assert sound_entries() == 40


def test_a_full_postgresql_server_keeps_what_was_stored(path, more, postgres_url, monkeypatch):
    monkeypatch.setenv("TILEFWK_DB", postgres_url)
    tune(path)
    sql(  # the server's own error, after the entry has been written in the same transaction
        postgres_url,
        """CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE disk_full USING MESSAGE = 'could not extend file: No space left on device'; END $$;
        CREATE TRIGGER full_disk BEFORE INSERT ON tilefwk_searches EXECUTE FUNCTION fail()""",
    )
    assert "free some space" in only_line(run("tune", more, *QUICK, code=1).stderr)
    assert sound_entries() == 1


@pytest.mark.parametrize("has_store", [False, True])
def test_a_read_only_folder_is_left_as_it_is(path, more, home, has_store):
    home.mkdir()
    if has_store:
        tune(path)
    before = {each: each.read_bytes() for each in home.iterdir()}
    home.chmod(0o555)
    try:
        line = only_line(run("tune", more, *QUICK, code=1).stderr)
        assert tilefwk.replay(tilefwk.load(path)).kernels[0].is_miss != has_store
    finally:
        home.chmod(0o755)
    assert "read-only; choose a writable TILEFWK_HOME" in line
    assert {each: each.read_bytes() for each in home.iterdir()} == before


def test_a_file_that_is_no_database_is_left_as_it_is(path, home):
    home.mkdir()
    (home / "tilefwk.db").write_text(notes := "my notes\n" * 500)
    assert all("not a database" in line and "move this file" in line for line in refusals(path))
    assert [each.read_text() for each in home.iterdir()] == [notes]


def test_a_home_that_is_a_file_is_named(path, home):
    home.write_text("not a folder")
    assert all(str(home) in line and "check TILEFWK_HOME" in line for line in refusals(path))


def test_a_file_that_was_cut_in_half_is_named_and_not_written(path, home):
    tune(path)
    file = home / "tilefwk.db"
    file.write_bytes(half := file.read_bytes()[: file.stat().st_size // 2])
    assert all("restore it from a copy" in line for line in refusals(path))
    assert file.read_bytes() == half


def test_a_store_from_a_newer_version_is_left_as_it_is(path, database_url):
    store(made_up_entry())
    sql(database_url, "UPDATE tilefwk_alembic_version SET version_num = '9999'")
    before = contents(database_url)
    assert all("format 9999, from a newer tilefwk" in line for line in refusals(path))
    assert contents(database_url) == before


def test_a_server_that_cannot_be_reached_is_named(path, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("TILEFWK_DB", f"postgresql://test@{address}/store")
    assert all(address in line and "server is up" in line for line in refusals(path, opens=()))


def test_a_server_that_never_answers_is_given_up(caplog):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://test@127.0.0.1:{silent.getsockname()[1]}/store?connect_timeout=2"
        tilefwk.open_cache(url).close()
    assert re.search(r"serving default tilings.*timeout.*server is up", only_line(caplog.text))


def test_an_open_cache_outlasts_a_server_that_goes_away(
    tmp_path, postgres_server, postgres_url, monkeypatch, caplog
):
    monkeypatch.setenv("TILEFWK_DB", postgres_url)
    monkeypatch.setattr("tilefwk.serving.lookup._RETRY_SECONDS", 1)
    tune(path := write_ops(tmp_path, [MATMUL, ADD]))
    held, other = tilefwk.load(path).ops
    server, name = f"{postgres_server}/postgres", postgres_url.rpartition("/")[2]
    with tilefwk.open_cache(read_only=True) as cache:
        assert cache.lookup(held, "910B2").source == "cache"
        sql(server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        ending = (
            "SELECT pg_terminate_backend(pid, 9000) FROM pg_stat_activity WHERE datname = :name"
        )
        sql(server, ending, name=name)
        sources = [cache.lookup(op, "910B2").source for op in (held, other, other)]
        assert sources == ["cache", "default", "default"]
        assert "serving default tilings: cannot use the store" in only_line(caplog.text)
        sql(server, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        wait_until(lambda: cache.lookup(other, "910B2").source == "cache")


def test_another_writer_does_not_stall_a_replay(path, more, database_url):
    tune(path)
    with Database() as database, database.writing():
        done = run("replay", more)
    assert "not recorded" in (line := only_line(done.stderr))
    assert "wait for the other writer" in line


def test_a_program_that_locks_the_whole_file_is_named(home, monkeypatch):
    monkeypatch.setattr("tilefwk.storage.engines._READER_WAIT_SECONDS", 0.1)
    store(made_up_entry())
    with closing(sqlite3.connect(home / "tilefwk.db")) as other:
        other.executescript("PRAGMA locking_mode=exclusive; BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="wait for the other writer"):
            tilefwk.open_cache()


@pytest.mark.parametrize("form", [["--json"], []], ids=["json", "table"])
def test_a_closed_pipe_is_no_error_and_the_results_are_kept(path, form):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with started("tune", path, *QUICK, *form, stdout=writing_end) as process:
        os.close(writing_end)
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0
    assert all(line.startswith("Tuning ") for line in stderr.strip().splitlines())
    assert sound_entries() == 1


def test_a_gate_keeps_its_exit_code_behind_a_closed_pipe(path):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    with started("replay", path, "--strict", stdout=writing_end, stderr=writing_end) as process:
        os.close(writing_end)
        assert process.wait(120) == 3


def test_a_full_disk_under_the_output_gets_one_line(path, tmp_path, no_bytecode):
    with (
        (tmp_path / "report.json").open("w") as report,
        started("estimate", path, "--json", stdout=report) as process,
    ):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100, 100))
        _, stderr = process.communicate(timeout=120)
    assert (process.returncode, "free some space" in only_line(stderr)) == (1, True)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path):
    path = write_ops(tmp_path, [MATMUL | {"name": "注意力"}])
    assert r"\u6ce8" in run("estimate", path, env={"PYTHONIOENCODING": "ascii"}).stdout
