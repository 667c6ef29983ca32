"""Made-up entries, and ways to look at a database or damage it behind tilefwk's back."""

import json
from contextlib import contextmanager

from sqlalchemy import NullPool, create_engine, inspect, text
from typer.testing import CliRunner

from tilefwk.cache.blobs import CoreType, Task, encode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import FunctionKey, canonical_json
from tilefwk.cli.cache import app
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries


def made_up_entry(number=0, time_us=5.0, program=b"launch", **changes):
    """Good for the store, which looks no deeper than the blobs. It cannot be served."""
    problem = {"chip": {"name": "chip"}, "op": {"kind": "matmul", "m": number}, "settings": {}}
    fields = {
        "key": FunctionKey(canonical_json(problem), "simulated:model", "f" * 16),
        "value": encode_function([Task(CoreType.AIC, 0)], [program]),
        "name": f"kernel {number}",
        "config": {},
        "sizes": [float(number)],
        "tiling": {"cores": 1},
        "is_default": False,
        "time_us": time_us,
        "default_us": 100.0,
        "bound_us": 0.5,
        "baseline_key": "",
    }
    return Entry(**fields | changes)


def store(*entries, url=None):
    with Database(url) as database, database.writing() as connection:
        keep_better(connection, entries)


def stored(entry, url=None):
    with Database(url) as database:
        return read_entries(database, [entry.key.hash]).get(entry.key.hash)


@contextmanager
def raw_connection(url):
    """One transaction of another program."""
    url = url.replace("postgresql:", "postgresql+psycopg:")  # SQLAlchemy 2.0 has another default
    with create_engine(url, poolclass=NullPool).begin() as connection:
        yield connection


def sql(url, statement, **parameters):
    with raw_connection(url) as connection:
        result = connection.execute(text(statement), parameters)
        return result.all() if result.returns_rows else None


def contents(url):
    """Every row of every table."""
    with raw_connection(url) as connection:
        return {
            name: sorted(map(repr, connection.execute(text(f"SELECT * FROM {name}"))))
            for name in inspect(connection).get_table_names()
        }


def cache_command(*words, env=None):
    """`tilefwk cache WORDS` in this process, so that it sees a test's patches. Gives its JSON."""
    arguments = [*map(str, words), *["--json"] * (words[0] != "export")]
    result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return None if words[0] == "export" else json.loads(result.stdout)
