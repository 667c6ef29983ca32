"""tilefwk-runtime where vllm-ascend would have it: on Python 3.10, under its pins."""

import json
import subprocess
import zipfile
from email import message_from_bytes

import pytest

from support.cli import ADD, ATTENTION, GRAPH, MATMUL, only_line, run_json, write_ops
from support.installs import UV, call, new_environment, new_repository
from support.reference import ROOT
from tilefwk.storage.database import Database
from tilefwk.storage.usage import costliest_misses

PINS = ("numpy==1.26.4", "fastapi<0.124")
OPS = [ADD, MATMUL, ATTENTION, GRAPH]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return new_repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="module")
def programs(repository, tmp_path_factory):
    if not (python := ROOT / ".venv/python3.10/bin/python").exists():
        python = subprocess.getoutput(f"'{UV}' python find 3.10 2>/dev/null")
    if not python:
        pytest.skip("needs Python 3.10")
    source = f"git+{repository.as_uri()}#subdirectory=runtime"
    return new_environment(tmp_path_factory.mktemp("runtime") / "venv", python, source, *PINS)


def test_a_wheel_from_the_sdist_holds_all_but_the_flows_and_the_dashboard(repository, tmp_path):
    call(UV, "build", "--out-dir", tmp_path, repository / "runtime")
    wheel = zipfile.ZipFile(next(tmp_path.glob("tilefwk_runtime-*.whl")))
    files = call("git", "ls-files", "tilefwk", "storage", ":!tilefwk/dashboard", cwd=repository)
    wanted = {f"tilefwk/{name.removeprefix('tilefwk/')}" for name in files.split()}
    stand_ins = {"tilefwk/flows.py", "tilefwk/dashboard.py"}
    assert {name for name in wheel.namelist() if ".dist-info" not in name} == wanted | stand_ins
    (metadata,) = (wheel.read(name) for name in wheel.namelist() if name.endswith("/METADATA"))
    assert "postgres" in message_from_bytes(metadata).get_all("Provides-Extra")


def test_it_brings_no_framework_and_all_of_it_imports(programs, tmp_path):
    listed = call(UV, "pip", "list", "--format=json", "--python", programs / "python")
    names = {each["name"] for each in json.loads(listed)}
    assert names.isdisjoint({"prefect", "uvicorn", "plotly", "tilefwk"})
    program = """
import importlib, pathlib, tilefwk
root = pathlib.Path(tilefwk.__file__).parent
for path in root.rglob("*.py"):
    compile(path.read_bytes(), path, "exec")
    parts = path.relative_to(root).with_suffix("").parts
    if not {"examples", "migrations", "flows", "dashboard", "__init__"} & set(parts):
        try:
            importlib.import_module(".".join(["tilefwk", *parts]))
        except ModuleNotFoundError as error:
            assert error.name in ("torch", "torch_npu", "triton", "vllm"), error
"""
    call(programs / "python", "-c", program, cwd=tmp_path)


def test_it_gives_the_keys_and_winners_of_the_full_distribution(programs, tmp_path):
    path, own = write_ops(tmp_path, OPS), {"TILEFWK_HOME": str(tmp_path / "own")}
    full = run_json("tune", path, "--direct", env=own)
    tuned = json.loads(call(programs / "tilefwk", "tune", path, "--direct", "--json"))
    for ours, theirs in zip(tuned["kernels"], full["kernels"], strict=True):
        assert (ours["hash"], ours["tiling"]) == (theirs["hash"], theirs["tiling"])
    assert run_json("replay", path, "--strict")["time_us"] == pytest.approx(full["time_us"])
    assert call(programs / "tilefwk", "export", path, "--format", "json")


SERVER = """
import multiprocessing, sys, tilefwk
hits = tilefwk.load(sys.argv[1]).ops
cache = tilefwk.open_cache()
def work(rank):
    assert all(cache.lookup(op, "910B2").source == "cache" for op in hits)
    cache.lookup(tilefwk.make_op(kind="matmul", dtype="bf16", m=2 ** rank, n=64, k=64), "910B2")
work(8)
workers = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(8)]
for worker in workers: worker.start()
for worker in workers: worker.join()
sys.exit(any(worker.exitcode for worker in workers))
"""


def test_eight_forked_workers_serve_what_the_full_distribution_tuned(programs, tmp_path):
    run_json("tune", path := write_ops(tmp_path, OPS), "--direct", "--trials=0")
    command = [programs / "python", "-c", SERVER, path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    with Database() as database:
        assert [miss.count for miss in costliest_misses(database, 20)] == [1] * 9


@pytest.mark.parametrize("command", ["tune examples/qwen3-8b.yaml", "serve", "dashboard"])
def test_a_command_that_needs_the_rest_says_what_to_install(programs, tmp_path, command):
    call(programs / "tilefwk", "examples", cwd=tmp_path)
    words = [programs / "tilefwk", *command.split()]
    done = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "")
    assert "pip install ." in only_line(done.stderr)
