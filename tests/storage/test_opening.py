"""Finding and opening a store: files, URLs and passwords."""

import pytest

from support.cli import MATMUL, run, write_ops
from support.postgres import PASSWORD, free_port
from support.stores import contents, made_up_entry, sql, store, stored
from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries, read_revision


def test_an_existing_but_empty_file_is_an_empty_store(home):
    home.mkdir()
    (home / "tilefwk.db").touch()
    entry = made_up_entry()
    assert stored(entry) is None
    assert [(each.name, each.stat().st_size) for each in home.iterdir()] == [("tilefwk.db", 0)]
    store(entry)
    assert stored(entry) == entry


@pytest.mark.parametrize("name", ["what?mode=ro", "50%20 #1", "缓存 a@b"])
def test_the_home_folder_may_have_any_name(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TILEFWK_HOME", str(tmp_path / name))
    store(entry := made_up_entry())
    assert stored(entry) == entry
    assert [each.name for each in tmp_path.iterdir()] == [name]
    assert (tmp_path / name / "tilefwk.db").exists()


def test_an_open_store_follows_a_file_that_was_removed_and_made_again(home):
    old, new = made_up_entry(0), made_up_entry(1)
    store(old)
    with Database() as database:
        hashes = [old.key.hash, new.key.hash]
        assert list(read_entries(database, hashes).values()) == [old]
        home.rename(home.with_name("moved"))
        assert read_entries(database, hashes) == {}
        store(new)
        assert list(read_entries(database, hashes).values()) == [new]


def test_a_reader_that_may_not_write_still_sees_what_the_owner_stores(home):
    store(made_up_entry(0))
    with Database(f"sqlite:///{home}/tilefwk.db?mode=ro") as database:
        before = read_revision(database)
        store(made_up_entry(1))
        assert read_revision(database) > before


@pytest.mark.parametrize("url", ["store.db", "sqlite://", "sqlite:///:memory:"])
def test_a_url_that_names_no_lasting_store_is_bad_input(url):
    with pytest.raises(InputError, match="set TILEFWK_DB to"):
        Database(url)


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg2"])
def test_other_spellings_of_postgresql_work(postgres_url, scheme):
    store(entry := made_up_entry(), url=postgres_url.replace("postgresql", scheme))
    assert stored(entry, postgres_url) == entry


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://test:hunter2@{server}/postgres",
        "postgresql://test@{server}/postgres?password=hunter2",
        "postgresql://test:hunter2@{server}/postgres?colour=red",
        "postgresql://test:hunter2@{server}/postgres?port=x",
        "postgresql://test:hunter2@{closed}/postgres",
        "postgresql://test:hun/te%40r#hunter2@{closed}/postgres",
        "postgresql://test:hunter2@{closed}/hunter2@{closed}/postgres",
        "postgresql://test:hunter2@{closed}?hunter2@{closed}/postgres",
        "postgresql://test:hunter2@{closed}x/postgres",
        "mysql://test:hunter2@{closed}/postgres",
    ],
)
def test_no_error_shows_the_password(postgres_server, url):
    url = url.format(server=postgres_server.rpartition("@")[2], closed=f"127.0.0.1:{free_port()}")
    with pytest.raises(TilefwkError) as caught:
        store(made_up_entry(), url=url)
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"
    assert "\n" not in str(caught.value)


def test_no_output_and_no_row_shows_the_password(postgres_url, tmp_path):
    env, path = {"TILEFWK_DB": postgres_url}, write_ops(tmp_path, [MATMUL])
    done = [run("tune", path, "--direct", "--trials", 0, "--debug", env=env)]
    done += [run("cache", "stats", env=env)]
    sql(postgres_url, "DROP TABLE tilefwk_runs")
    done += [run("runs", env=env, code=1)]
    assert "127.0.0.1" in done[1].stdout
    assert PASSWORD not in repr(done) + repr(contents(postgres_url))
