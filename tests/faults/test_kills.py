"""Signals to a real tune. `make soak` sets TILEFWK_SOAK for many more kills."""

import os
import random
import signal
import time
from functools import cache

import pytest

import tilefwk
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, only_line, run, run_json, write_ops
from support.processes import descendants, has_ended, started, wait_until
from support.stores import made_up_entry, sql, store
from tilefwk.base.home import database_url as store_url
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.storage.runs import read_runs
from tilefwk.upkeep.verification import verify_store

KILLS_PER_ROUND = 5
ROUNDS = [("direct", 0)]
if os.environ.get("TILEFWK_SOAK"):
    ROUNDS = [("direct", seed) for seed in range(10)] + [("prefect", seed) for seed in range(2)]

OPS = [GRAPH, ATTENTION] + [
    op
    for size in range(100, 900, 100)
    for op in (ADD | {"inputs": [[size, 64]] * 2}, MATMUL | {"m": size})
]
BUDGET = {"trials": 2, "evaluations": 40}
OPTIONS = [f"--{name}={value}" for name, value in BUDGET.items()]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_ops(tmp_path_factory.mktemp("kills"), OPS)


@pytest.fixture(scope="module")
def unbroken(path):
    url = f"sqlite:///{path.parent}/unbroken.db"
    return tilefwk.tune(tilefwk.load(path), direct=True, url=url, **BUDGET)


@cache
def reader(url):
    """Kept open, since the tests poll it."""
    return Database(url, read_only=True)


def newest_run(process=None):
    found = read_runs(reader(store_url()), most=1)
    return found[0] if found and (not process or found[0].process_id == process.pid) else None


def has_searched(process, kernels):
    found = newest_run(process)
    return process.poll() is not None or (found and found.kernels_searched >= kernels)


def is_being_created(url):
    if url.startswith("sqlite"):
        return os.path.exists(url.removeprefix("sqlite:///"))  # noqa: PTH110
    return newest_run() or sql(url, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'")


def whole_kernels():
    with Database(read_only=True) as database:
        assert verify_store(database).problems == ()
        rows = list_entries(database, Selection(), None)
    return {(row["hash"], row["updated_at"]) for row in rows if row["kind"] != "graph"}


@pytest.mark.parametrize(("way", "seed"), ROUNDS)
def test_a_killed_tune_loses_nothing_and_the_same_command_resumes_it(
    path, unbroken, database_url, way, seed
):
    """The first kill falls while the store is made, the others among the searches."""
    command = ["tune", path, *OPTIONS, *["--direct"] * (way == "direct")]
    chance, kept = random.Random(seed), set()
    for kill in range(KILLS_PER_ROUND):
        with started(*command) as process:
            if kill == 0:
                wait_until(lambda: is_being_created(database_url))
            else:
                kernels = chance.randint(1, 2)
                wait_until(lambda process=process, kernels=kernels: has_searched(process, kernels))
            time.sleep(chance.uniform(0, 0.06))
            children = descendants(process)
            process.kill()
            process.wait()
        wait_until(lambda children=children: all(map(has_ended, children)))
        assert kept <= (kept := whole_kernels())

    resumed = run_json(*command)
    assert kept <= (kept := whole_kernels())
    winners = [(kernel["tiling"], kernel["time_us"]) for kernel in resumed["kernels"]]
    assert winners == [(kernel.tiling, kernel.time_us) for kernel in unbroken.kernels]
    assert resumed["autofuse_dfx_flags"] == unbroken.autofuse_dfx_flags
    runs = run_json("runs")["runs"]
    assert sum(each["kernels_searched"] for each in runs) == len(kept)
    assert sum(each["evaluations"] for each in runs) == unbroken.evaluations
    # On a busy machine a run may get to its end before its kill.
    assert {each["status"] for each in runs} == {"completed", "interrupted"}
    assert (runs[0]["status"], runs[-1]["status"]) == ("completed", "interrupted")


@pytest.fixture
def long_tune(tmp_path):
    """Two spaces that are soon exhausted, then searches that would take minutes."""
    tiny = [MATMUL | {"m": 1, "n": size, "k": 1} for size in (1, 2)]
    large = [MATMUL | {"m": 4096, "n": 4096, "k": size} for size in (4096, 8192)]
    return ["tune", write_ops(tmp_path, tiny + large), "--direct", "--trials=100000"]


def press_control_c(process):
    children = descendants(process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(30) == 130
    assert only_line(process.stderr.read()) == "interrupted; all that had finished is kept"
    wait_until(lambda: all(map(has_ended, children)), 10)


@pytest.mark.parametrize(
    ("database_url", "workers"), [("sqlite", 2), ("postgresql", 1)], indirect=["database_url"]
)
def test_control_c_exits_at_once_and_keeps_finished_kernels(long_tune, database_url, workers):
    with started(*long_tune, "--workers", workers) as process:
        wait_until(lambda: has_searched(process, 2))
        press_control_c(process)
    assert len(whole_kernels()) == 2
    assert sql(database_url, "SELECT status FROM tilefwk_runs") == [("interrupted",)]


def test_control_c_while_workers_start_shows_no_traceback(long_tune):
    with started(*long_tune, "--workers", 2) as process:
        wait_until(lambda: len(descendants(process)) >= 3)  # with Python's resource tracker
        time.sleep(0.1)
        press_control_c(process)
    assert " interrupted " in run("runs").stdout


def test_control_c_ends_the_wait_for_another_writer(long_tune, database_url):
    store(made_up_entry())
    with started(*long_tune) as process, Database() as database:
        wait_until(lambda: newest_run(process))
        with database.writing():
            time.sleep(2)
            press_control_c(process)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_no_worker_outlives_its_tune(long_tune, ending):
    with started(*long_tune, "--workers", 2) as process:
        wait_until(lambda: has_searched(process, 1))
        children = descendants(process)
        process.send_signal(ending)
        process.wait(30)
    assert len(children) >= 2
    wait_until(lambda: all(map(has_ended, children)), 20)
    assert newest_run().status == "interrupted"
