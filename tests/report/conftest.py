import json
import logging

import pytest
from typer.testing import CliRunner

import tilefwk
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, write_ops
from tilefwk.cli.main import build_app
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.kernel import plan_of, untuned_plan
from tilefwk.serving.plans.keys import measured_key
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better

NAMES = (
    '=cmd|"/c calc"!A1',
    '*/ "); #error x \\\n??/ [red]é\x1b[0m \\',
    "'''\"\"\"\nraise SystemExit(9)",
    "block",
)
CUSTOM = {
    "kind": "custom",
    "name": "mine",
    "shape": {"length": 5000},
    "parameters": {"tile": [256, 1024, 65536], "order": ["rows", "cols"]},
    "default": {"tile": 256, "order": "rows"},
    "buffers": {"ub": "tile * 8"},
}


@pytest.fixture(scope="session")
def _tuned_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    ops = (ADD, MATMUL, ATTENTION, GRAPH)
    path = write_ops(folder, [op | {"name": name} for op, name in zip(ops, NAMES, strict=True)])
    url = f"sqlite:///{folder}/store.db"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEFWK_HOME", str(folder))
        return path, url, tilefwk.tune(tilefwk.load(path), direct=True, trials=2, url=url)


@pytest.fixture
def tuned(_tuned_once, monkeypatch):
    """(a workload with awkward names, its report). Its store is in TILEFWK_DB: only read it."""
    path, url, report = _tuned_once
    monkeypatch.setenv("TILEFWK_DB", url)
    return path, report


@pytest.fixture
def custom():
    return CUSTOM


@pytest.fixture
def measured(tmp_path):
    """A workload whose Add and custom kernel a device found to take 50 us, and 80 by default."""
    path = write_ops(tmp_path, [ADD, CUSTOM], name="measured.json")
    workload, entries = tilefwk.load(path), []
    target = Target(workload.chip)
    for op, given in zip(workload.ops, ({"block_dim": 3}, {"tile": 1}), strict=True):
        default = untuned_plan(op, target)
        tiling, key = default.template.complete(given), measured_key(default.key, target)
        entries.append(plan_of(default.template, key, tiling, "tuned").to_entry(target, 50.0, 80.0))
    with Database() as database, database.writing() as connection:
        keep_better(connection, entries)
    return path


@pytest.fixture
def command(caplog):
    """Runs a command in this process and gives its output; errors are raised."""
    caplog.set_level(logging.WARNING)

    def run(*arguments):
        words = list(map(str, arguments))
        result = CliRunner().invoke(build_app(words[0]), words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in words else result.stdout

    return run
