"""What `--dask` says when it cannot be used."""

import sys

import pytest

import tilefwk
from support.cli import MATMUL, run, write_ops
from support.postgres import free_port
from tilefwk.flows import dask_pool


@pytest.fixture
def path(tmp_path):
    return write_ops(tmp_path, [MATMUL])


def test_an_unreachable_scheduler_gets_one_line(path):
    address = f"tcp://127.0.0.1:{free_port()}"
    (line,) = run("tune", path, "--dask", address, code=1).stderr.strip().splitlines()
    assert f"{address} cannot be reached" in line


def test_a_missing_extra_is_named(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "prefect_dask.task_runners", None)
    with pytest.raises(tilefwk.TilefwkError, match="`dask` extra"):
        tilefwk.tune(tilefwk.load(path), dask=f"tcp://127.0.0.1:{free_port()}")


def test_workers_and_dask_exclude_each_other(path):
    with pytest.raises(tilefwk.InputError, match="its own workers"):
        tilefwk.tune(tilefwk.load(path), dask=f"tcp://127.0.0.1:{free_port()}", workers=2)


def test_a_worker_of_another_release_does_no_work():
    with pytest.raises(tilefwk.TilefwkError, match="another version or cost model"):
        dask_pool._run_as_release(("0.0.1", "simulated:old"), pytest.fail)
