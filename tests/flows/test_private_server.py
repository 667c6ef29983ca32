"""`tune` with no server configured. The tests share one home, whose first use is slow."""

import re
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from support.cli import ADD, MATMUL, run, run_json, write_ops
from support.postgres import free_port
from support.processes import assert_strangers_are_refused, followed, listening_ports
from support.tunes import is_searching, matmuls, newest_run, winners, winners_here

TWO_CALLS = """
import json, os, sys, prefect.flows, tilefwk
before = dict(os.environ)
reports = [tilefwk.tune(tilefwk.load(path), url=sys.argv[1]) for path in sys.argv[2:]]
assert dict(os.environ) == before
print(json.dumps([report.to_json() for report in reports]))
"""


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """Four first runs at once, beside a stray .env and a dead service's address file."""
    folder = tmp_path_factory.mktemp("first")
    home, nowhere = folder / "home", f"http://127.0.0.1:{free_port()}/api"
    home.mkdir()
    (folder / ".env").write_text(f"PREFECT_API_URL={nowhere}\n")
    (home / "service.json").write_text(f'{{"api_url": "{nowhere}", "process_id": 1, "owner": ""}}')
    path = write_ops(folder, [ADD, MATMUL | {"name": "{braces} stay"}])
    other = write_ops(folder, matmuls(1, n=128), name="other.json")
    third = write_ops(folder, matmuls(1, n=256), name="third.json")
    where = {"cwd": folder, "env": {"TILEFWK_HOME": str(home), "PREFECT_HOME": str(folder / "own")}}
    apart = where | {"env": where["env"] | {"TILEFWK_DB": f"sqlite:///{folder}/apart.db"}}
    script = ("-c", TWO_CALLS, f"sqlite:///{folder}/python.db", path, other)
    with ExitStack() as stack:
        commands = [
            stack.enter_context(followed("tune", path, "--json", **where)),
            stack.enter_context(followed("tune", path, "--json", "--workers", 2, **apart)),
            stack.enter_context(followed("tune", third, "--json", **where)),
            stack.enter_context(followed(*script, program=sys.executable, **where)),
        ]
        commands[0].until(
            lambda: all(not each.has_ended() and each.descendants for each in commands)
        )
        results = [each.result() for each in commands]
        assert not [each.stderr for each in commands if re.search("Flow run|rror", each.stderr)]
    return SimpleNamespace(home=home, path=path, commands=commands, results=results)


@pytest.fixture
def used_home(first_use, monkeypatch):
    monkeypatch.setenv("TILEFWK_HOME", str(first_use.home))
    return first_use.home


def prefect_rows(home, query):
    with closing(sqlite3.connect(home / "prefect" / "prefect.db")) as connection:
        return connection.execute(query).fetchall()


def test_first_runs_at_once_all_succeed_and_leave_no_process(first_use):
    assert all(command.descendants and not command.survivors() for command in first_use.commands)
    completed = "SELECT count(*) FROM flow_run WHERE state_type = 'COMPLETED'"
    assert prefect_rows(first_use.home, completed) == [(5,)]


def test_every_way_of_running_gives_the_same_winners(first_use, tmp_path):
    in_flow, two_workers, _, (from_python, second_call) = first_use.results
    expected = winners_here(first_use.path, tmp_path)
    assert winners(in_flow) == winners(two_workers) == winners(from_python) == expected
    assert second_call["evaluations"] > 0


def test_each_batch_is_a_task_and_the_results_are_an_artifact(first_use):
    tasks = prefect_rows(first_use.home, "SELECT name FROM task_run WHERE state_type = 'COMPLETED'")
    assert tasks.count(("{braces} stay",)) == tasks.count(("AutoFuse thresholds",)) == 3
    tables = prefect_rows(first_use.home, "SELECT data FROM artifact WHERE type = 'table'")
    function_hash = first_use.results[0]["kernels"][0]["hash"]
    assert sum(function_hash in data for (data,) in tables) == 3


def test_a_cached_run_starts_no_server_and_imports_no_prefect(first_use, used_home):
    with followed("tune", first_use.path, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"}) as tune:
        assert tune.result()["evaluations"] == 0
        imported = {line.rpartition("|")[2].strip() for line in tune.stderr.splitlines()}
    assert "sqlalchemy" in imported
    assert not imported & {"prefect", "tilefwk.flows.server"}
    assert not tune.descendants


@pytest.mark.parametrize(
    ("ending", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGKILL, -9)]
)
def test_any_ending_leaves_no_process_and_keeps_what_finished(used_home, tmp_path, ending, code):
    ops = matmuls(100, n=512 + 16 * ending)
    with followed("tune", write_ops(tmp_path, ops)) as tune:
        tune.until(lambda: is_searching(tune))
        (port,) = set(listening_ports(tune.survivors()))
        assert_strangers_are_refused(port)
        assert tune.end_with(ending) == code
    assert len(tune.descendants) == 2  # the supervisor and the server
    stopped = newest_run()
    assert stopped.status == "interrupted"
    assert stopped.kernels_searched < len(ops)
    finished = write_ops(tmp_path, ops[: stopped.kernels_searched])
    assert run_json("tune", finished)["evaluations"] == 0


def test_a_dead_configured_server_gets_one_line(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    env = {"PREFECT_API_URL": f"http://me:secret@{address}/api"}
    (line,) = run("tune", write_ops(tmp_path, [MATMUL]), code=1, env=env).stderr.strip().split("\n")
    assert f"http://{address}/api cannot be reached" in line
    assert "--direct" in line
