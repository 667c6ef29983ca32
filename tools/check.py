"""Static checks: ruff on all code, then mypy --strict and the import layers on the source.

mypy and import-linter do not follow the mapping of flows/ and storage/ into the package, and pass
what they cannot see. So both run on a copy that is laid out as the wheel is.

Usage: python tools/check.py [PATH...]     (paths narrow ruff and mypy)
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE = {"tilefwk": "tilefwk", "flows": "tilefwk/flows", "storage": "tilefwk/storage"}


def installed_path(path: str) -> str | None:
    top, *rest = Path(path).parts
    return str(Path(SOURCE[top], *rest)) if top in SOURCE else None


def passes(folder: Path, tool: str, *arguments: str) -> bool:
    print(f"== {tool} {arguments[0]}", flush=True)
    command = [str(Path(sys.executable).with_name(tool)), *arguments]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=environment, check=False).returncode == 0


def main(paths: list[str]) -> int:
    settings = str(ROOT / "pyproject.toml")
    typed = [path for path in map(installed_path, paths or ["tilefwk"]) if path]
    results = [
        passes(ROOT, "ruff", "check", *paths),
        passes(ROOT, "ruff", "format", "--check", *paths),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for source, target in SOURCE.items():
            ignored = shutil.ignore_patterns("__pycache__", "examples")
            shutil.copytree(ROOT / source, copy / target, ignore=ignored)
        options = ["--config-file", settings, "--cache-dir", str(ROOT / ".mypy_cache")]
        results.append(not typed or passes(copy, "mypy", "--strict", *options, *typed))
        results.append(passes(copy, "lint-imports", "--no-cache", "--no-logo", settings))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
