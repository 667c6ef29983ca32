"""The process in which a `misses` schedule tunes Triton kernels.

It imports the modules that the schedule names, and nothing that a store names. Its one argument is
a request's file; `schedules/kernel_modules.py` writes that, and reads the outcomes.
"""

import json
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, StoreError, TilefwkError
from tilefwk.integrations.triton import patch_triton
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.failures import reason_of
from tilefwk.integrations.triton.source import jitted_by_value
from tilefwk.kinds.registry import parse_op
from tilefwk.kinds.target import Target
from tilefwk.kinds.triton import TritonOp
from tilefwk.schedules.kernel_modules import NEEDS_MODULE, write_outcome
from tilefwk.schedules.summary import FAILED, INVALID, TUNED

NEEDS_INPUTS = "needs `inputs`"


def main(request_file: Path) -> None:
    request = json.loads(request_file.read_text())
    patch_triton()
    scopes = [_load(name) for name in request["modules"]]
    deadline = time.monotonic() + request["seconds"]
    for miss in request["misses"]:
        write_outcome(request_file, miss["bucket"], "")
        outcome, problem = _attempt(miss["request"], scopes)
        write_outcome(request_file, miss["bucket"], outcome, problem)
        if outcome == TUNED and time.monotonic() > deadline:
            return


def _load(name: str) -> dict[str, Any]:
    try:
        if not name.endswith(".py"):
            return vars(import_module(name))
        sys.path.insert(0, str(Path(name).absolute().parent))
        return vars(import_module(Path(name).stem))
    except (Exception, SystemExit) as error:  # noqa: BLE001 (the user's code)
        sys.exit(f"{name} cannot be imported ({reason_of(error)})")


def _attempt(request: dict[str, Any], scopes: list[dict[str, Any]]) -> tuple[str, str]:
    try:
        op, target = parse_op(request["op"]), Target.from_json(request["target"])
        if not isinstance(op, TritonOp) or not op.arguments:
            raise InputError("it holds no launch")
    except (KeyError, TypeError, ValueError) as error:
        return INVALID, f"the queued request cannot be read ({error})"
    try:
        return _tune(op, target, scopes)
    except StoreError:
        raise
    except Exception as error:  # noqa: BLE001 (no one kernel may stop the rest)
        is_ours = isinstance(error, TilefwkError)
        return FAILED, " ".join(str(error).split()) if is_ours else reason_of(error)


def _tune(op: TritonOp, target: Target, scopes: list[dict[str, Any]]) -> tuple[str, str]:
    from tilefwk.integrations.triton.autotuner import autotuners
    from tilefwk.integrations.triton.judging import leaves_its_tensors
    from tilefwk.integrations.triton.recorded import rebuilt_launch
    from tilefwk.integrations.triton.tuning import tune

    named = [tuner for tuner in autotuners if tuner.base_fn.__name__ == op.op]
    why_not = f"no module of this schedule has a kernel {op.op}"
    functions = jitted_by_value(each for scope in scopes for each in scope.values() if named)
    for tuner in named:
        if tuner.source != op.source:
            why_not = "its source here is not the server's"
            continue
        launch, made_up = rebuilt_launch(tuner, op.arguments, functions)
        problem = tuner.problem(launch)
        ours = (problem.op if op.rules else problem.op.under_first_rules()).identity()
        theirs = op.identity()
        differing = [name for name in ours if ours[name] != theirs[name]]
        differing += ["toolchain"] * (problem.target.toolchain not in ("", target.toolchain))
        if differing:
            why_not = f"it differs from the server's in: {', '.join(differing)}"
            continue
        grids = dict(zip(map(id, problem.configs), op.arguments["grids"], strict=True))
        # The device is the server's, which may have named its chip in `patch_triton`.
        launch, problem = replace(launch, grids=grids), replace(problem, target=target)
        if indices := [name for name in made_up if name in dataflow_of(tuner.fn).read]:
            return NEEDS_INPUTS, f"made-up integers in {', '.join(indices)} would prove nothing"
        if leaves_its_tensors(launch) and not tuner.inputs:
            return NEEDS_INPUTS, "the server's addresses mean nothing in this process"
        tuned = tune(problem, launch, may_repeat=True)
        if tuned.doubt:
            return NEEDS_INPUTS, tuned.doubt
        return (FAILED, tuned.why_unstored) if tuned.why_unstored else (TUNED, "")
    return NEEDS_MODULE, why_not


if __name__ == "__main__":
    main(Path(sys.argv[1]))
