"""Installing the product as users do: from a copy of the source, into a new environment."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.reference import ROOT

UV = str(Path(sys.executable).with_name("uv"))


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def new_repository(copy):
    """The working tree's source as a repository of its own, with no stale build folder."""
    for name in ("tilefwk", "flows", "storage", "runtime"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    call("git", "init", "-q", cwd=copy)
    call("git", "add", ".", cwd=copy)
    call("git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qmt", cwd=copy)
    return copy


def new_environment(folder, python, *requirements):
    """With dependencies of its own. Gives its folder of programs."""
    call(UV, "venv", "--no-project", "--python", python, folder, cwd=folder.parent)
    call(UV, "pip", "install", "--python", folder / "bin/python", *requirements, cwd=folder.parent)
    return folder / "bin"
