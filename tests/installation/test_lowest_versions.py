"""The lower bounds in pyproject.toml are true."""

import json
import sys

from support.cli import write_ops
from support.installs import call, new_environment, new_repository


def test_a_tune_through_prefect_runs_on_the_lowest_declared_versions(tmp_path):
    repository = new_repository(tmp_path / "repository")
    lowest = ("--resolution", "lowest-direct", "-r", repository / "pyproject.toml", repository)
    programs = new_environment(tmp_path / "venv", sys.executable, *lowest)
    path = write_ops(tmp_path)
    tuned = json.loads(call(programs / "tilefwk", "tune", path, "--trials=3", "--json"))
    replayed = json.loads(call(programs / "tilefwk", "replay", path, "--strict", "--json"))
    assert replayed["time_us"] == tuned["time_us"] < tuned["default_us"]
    assert "tune" in call(programs / "tilefwk", "--help")
    call(programs / "python", "-c", "import tilefwk.dashboard.app", cwd=tmp_path)
