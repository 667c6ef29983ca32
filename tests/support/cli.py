"""The command, run with its own process and streams, and small workloads to run it on."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from multiprocessing.util import get_temp_dir
from pathlib import Path

TILEFWK = str(Path(sys.executable).with_name("tilefwk"))

# Imports take most of a short command's time, so commands are forked from a process that has
# made them. Prefect is not among them, since it reads its settings when it is imported.
_FORKS = multiprocessing.get_context("forkserver")
_SOURCE = Path(find_spec("tilefwk").origin).parent
_FORKS.set_forkserver_preload(
    [
        *("optuna", "alembic.command", "numba", "scipy.optimize", "rich.progress", "pytest"),
        *("bs4", "psycopg", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite"),
        *(
            ".".join(path.relative_to(_SOURCE.parent).with_suffix("").parts)
            for room in ("cli", "kinds", "report", "schedules", "tuning", "upkeep", "workload")
            for path in sorted((_SOURCE / room).rglob("[!_]*.py"))
        ),
    ]
)
get_temp_dir()  # fixes the folder of its socket now, since a test's TMPDIR is too long for one
_MOST_SECONDS = 600

ADD = {"kind": "vector", "op": "Add", "dtype": "fp16", "inputs": [[96, 700], [96, 700]]}
MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 200, "n": 384, "k": 640}
ATTENTION = {
    "kind": "attention",
    "dtype": "bf16",
    "layout": "BSND",
    "q_heads": 8,
    "kv_heads": 2,
    "head_dim": 128,
    "q_lens": [300, 1, 1],
    "kv_lens": [300, 2900, 700],
    "sparse_mode": 3,
}
GRAPH = {
    "kind": "graph",
    "inputs": {
        "x": {"shape": [200, 640], "dtype": "fp16"},
        "w": {"shape": [640, 384], "dtype": "fp16"},
    },
    "nodes": [
        {"name": "y", "op": "MatMul", "inputs": ["x", "w"]},
        {"name": "s", "op": "Sigmoid", "inputs": ["y"]},
        {"name": "out", "op": "Mul", "inputs": ["s", "y"]},
    ],
    "outputs": ["out"],
}


def write_ops(folder, ops=(ADD, MATMUL, ATTENTION), soc="910B2", name="workload.json"):
    path = Path(folder, name)
    path.write_text(json.dumps({"soc": soc, "ops": list(ops)}))
    return path


def _command(words, environment, folder, output, errors):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None  # so that it follows this command's TMPDIR
    for descriptor, path in enumerate([output, errors], start=1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv = words
    from tilefwk.cli.main import main

    main()


def _forked(words, environment, folder):
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        process = _FORKS.Process(
            target=_command, args=(words, environment, folder, output.name, errors.name)
        )
        process.start()
        process.join(_MOST_SECONDS)
        process.kill()
        return subprocess.CompletedProcess(words, process.exitcode, output.read(), errors.read())


def run(*arguments, code=0, env=None, cwd=None, fresh=False):
    """Run the command, and assert its exit code and that it shows no traceback.

    `fresh` starts the installed program, for tests of start-up. So does a variable of Python's own.
    """
    words, environment = [TILEFWK, *map(str, arguments)], os.environ | (env or {})
    if fresh or any(name.startswith("PYTHON") for name in env or ()):
        done = subprocess.run(
            words,
            capture_output=True,
            text=True,
            env=environment,
            cwd=cwd,
            timeout=_MOST_SECONDS,
        )
    else:
        done = _forked(words, environment, cwd or Path.cwd())
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def only_line(stderr):
    """The one message. A progress bar's last state and blank lines do not count."""
    lines = [each for each in stderr.splitlines() if each and not each.startswith("Tuning ")]
    assert len(lines) == 1, stderr
    return lines[0]
