"""A kind that another package adds, through the entry-point group `tilefwk.kinds`."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.cli import MATMUL, run, run_json, write_ops
from support.reference import ROOT

UV = Path(sys.executable).with_name("uv")


def test_an_installed_kind_is_tuned_replayed_and_explained(tmp_path):
    source = shutil.copytree(ROOT / "tests/fixtures/copy-kind", tmp_path / "source")
    install = [UV, "pip", "install", "--python", sys.executable, "--target", tmp_path / "site"]
    subprocess.run([*install, source], check=True, capture_output=True)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    path = write_ops(tmp_path, [{"kind": "copy", "size_bytes": 2**24}, MATMUL])
    assert "unknown kind 'copy'" in run("estimate", path, code=2).stderr

    tuned = run_json("tune", path, "--direct", env=env)["kernels"][0]
    assert tuned["tiling"] == {"tile_bytes": 2**17}  # the largest that the UB holds
    replayed = run_json("replay", path, "--strict", "--execute", env=env)["kernels"][0]
    assert (replayed["source"], replayed["time_us"]) == ("cache", tuned["time_us"])
    assert replayed["time_us"] < replayed["default_us"]
    assert "tile_bytes" in run("explain", path, "--kernel", "Copy", env=env).stdout
    run("cache", "verify", env=env)

    run("cache", "prune", "--damaged", "--stale")  # by someone who lacks the package
    run("replay", path, "--strict", env=env)
