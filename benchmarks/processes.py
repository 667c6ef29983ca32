"""Whole commands, with their times and peak memory."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import REFERENCE, SOC
from benchmarks.kernels import Fields

P01 = REFERENCE / "data" / "profiles" / "p01_llm_train_cann83_kernel_details.csv"
TILEFWK = Path(sys.executable).with_name("tilefwk")
# A child's peak memory starts at its parent's, so a small process of its own launches each one.
_LAUNCHER = """import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - started, sum(usage[:2]), usage.ru_maxrss, file=sys.stderr)
sys.exit(status != 0)"""


@dataclass(frozen=True)
class Finished:
    seconds: float  # by the wall clock
    cpu_seconds: float
    peak_bytes: int
    output: str


def run(*command: object, **variables: str) -> Finished:
    words = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    done = subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    seconds, cpu_seconds, peak_kib = done.stderr.split()[-3:]
    return Finished(float(seconds), float(cpu_seconds), 1024 * int(peak_kib), done.stdout)


def first_tune(*arguments: object, **variables: str) -> Finished:
    """Tune into an empty store."""
    with TemporaryDirectory() as home:
        return run(TILEFWK, "tune", *arguments, TILEFWK_HOME=home, **variables)


def write_workload(path: Path, ops: Sequence[Fields]) -> Path:
    path.write_text(json.dumps({"soc": SOC, "ops": list(ops)}))
    return path
