"""mypy and import-linter pass what they cannot see, so prove that they see flows/ and storage/."""

import shutil
import subprocess
import sys

from support.reference import ROOT


def test_faults_planted_in_flows_and_storage_are_found(tmp_path):
    for name in ("tilefwk", "flows", "storage", "tools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / "storage/planted.py").write_text(
        "import tilefwk.flows\n\n\ndef size() -> int:\n    return tilefwk.flows.__name__\n"
    )
    (tmp_path / "flows/planted.py").write_text(
        "import storage\nfrom tilefwk.storage.planted import size\n\nname: str = size()\n"
    )
    done = subprocess.run(
        [sys.executable, "tools/check.py", "flows/planted.py", "storage/planted.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    for found in (
        "`storage` is banned",
        "tilefwk/storage/planted.py:5: error: Incompatible return value",
        "tilefwk/flows/planted.py:4: error: Incompatible types in assignment",
        "tilefwk.storage is not allowed to import tilefwk.flows",
    ):
        assert found in done.stdout
