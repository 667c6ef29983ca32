"""The product as users get it: outside the checkout, in a folder with packages of their own."""

import json
import os
import sys
import sysconfig
import zipfile

import pytest

from support.cli import write_ops
from support.installs import UV, call, new_repository


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return new_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(UV, "build", "--wheel", "--python", sys.executable, "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


def install(source, folder):
    """Into a new environment that borrows our dependencies, but not our editable install."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    call(UV, "pip", "install", "--no-deps", "--python", folder / "bin/python", source)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin/tilefwk"


def test_the_wheel_owns_one_name_and_holds_every_source_and_data_file(wheel, repository):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    tracked = call("git", "ls-files", "tilefwk", "flows", "storage", cwd=repository).split()
    assert names == {name if name.startswith("tilefwk/") else f"tilefwk/{name}" for name in tracked}


@pytest.mark.parametrize(("origin", "how"), [("wheel", []), ("git", ["--direct"])])
def test_the_main_job_runs_beside_a_users_own_flows_package(request, tmp_path, origin, how):
    built = request.getfixturevalue("wheel" if origin == "wheel" else "repository")
    command = install(built if origin == "wheel" else f"git+{built.as_uri()}", tmp_path / "venv")
    project = tmp_path / "project"
    for name in ("flows", "storage"):
        (project / name).mkdir(parents=True)
        (project / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    options = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(project)}}
    workload = write_ops(project)
    tuned = json.loads(call(command, "tune", workload, "--workers", 2, *how, "--json", **options))
    replayed = json.loads(call(command, "replay", workload, "--strict", "--json", **options))
    assert replayed["time_us"] == tuned["time_us"] < tuned["default_us"]
    where = "import tilefwk.flows; print(tilefwk.flows.__file__)"
    assert str(tmp_path) in call(command.with_name("python"), "-c", where, **options)
