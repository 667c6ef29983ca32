"""Tuning the misses of Triton kernels, in a process that imports the modules which hold them."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tilefwk.base.errors import InputError
from tilefwk.base.processes import run_process
from tilefwk.schedules.summary import FAILED
from tilefwk.storage.usage import Miss

NEEDS_MODULE = "needs its --module"
_WORKER = "tilefwk.integrations.triton.backlog"
_GRACE_SECONDS = 1800  # for the kernel that is under way when the budget ends


def checked_module(name: str) -> str:
    """Name a module as a schedule keeps it: a dotted name, or the absolute path of a file."""
    if name.endswith(".py") or "/" in name:
        if not (path := Path(name).expanduser().absolute()).is_file() or path.suffix != ".py":
            raise InputError(f"there is no Python file {name[:200]}", "check the path", "--module")
        return str(path)
    if not all(part.isidentifier() for part in name.split(".")):
        fix = "give a name as for `import`, or a file's path; repeat the option for several"
        raise InputError(f"{name[:60]!r} is not valid", fix, "--module")
    return name


def tune_in_modules(
    misses: Sequence[Miss], modules: Sequence[str], folder: str | None, deadline: float
) -> dict[str, tuple[str, str]]:
    """The outcome and the problem, by bucket. A kernel that kills the process costs only itself."""
    outcomes: dict[str, tuple[str, str]] = {}
    waiting = sorted(misses, key=lambda miss: -miss.count)  # none has a time yet
    while waiting and (not outcomes or time.monotonic() < deadline):
        reported, ending = _run_worker(waiting, modules, folder, deadline - time.monotonic())
        died = FAILED, f"its process {ending}"
        if ending and not reported:
            return outcomes | {miss.bucket: died for miss in waiting}
        outcomes |= {bucket: each if each[0] else died for bucket, each in reported.items()}
        waiting = [miss for miss in waiting if miss.bucket not in outcomes and ending]
    return outcomes


def write_outcome(request_file: Path, bucket: str, outcome: str, problem: str = "") -> None:
    """Append a kernel's outcome to the worker's file.

    The worker writes an empty one before each kernel, so that a crash has a name.
    """
    with request_file.with_suffix(".outcomes").open("a") as file:
        print(json.dumps([bucket, outcome, problem]), file=file)


def _run_worker(
    misses: Sequence[Miss], modules: Sequence[str], folder: str | None, seconds: float
) -> tuple[dict[str, tuple[str, str]], str | None]:
    """What it reported, and its last words if it did not end well."""
    with tempfile.TemporaryDirectory(prefix="tilefwk-misses-") as own:
        request_file = Path(own, "request.json")
        request = {"modules": modules, "seconds": seconds, "misses": list(map(vars, misses))}
        request_file.write_text(json.dumps(request))
        (reports := request_file.with_suffix(".outcomes")).touch()
        words = [sys.executable, "-m", _WORKER, str(request_file)]
        ended = run_process(words, max(seconds, 0) + _GRACE_SECONDS, folder=folder)
        lines = map(json.loads, reports.read_text().splitlines())
        return {
            bucket: (outcome, problem) for bucket, outcome, problem in lines
        }, ended.failure or None
