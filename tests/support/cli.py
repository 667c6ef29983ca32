"""The installed command, run as users run it, and small workloads to run it on."""

import json
import os
import subprocess
import sys
from pathlib import Path

TILEFWK = str(Path(sys.executable).with_name("tilefwk"))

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


def run(*arguments, code=0, env=None, cwd=None):
    """Asserts the exit code, and that no traceback is shown."""
    done = subprocess.run(
        [TILEFWK, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=600,
        check=False,
    )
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
