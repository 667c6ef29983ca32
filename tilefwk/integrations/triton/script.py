"""The compiler's verdict on every config of the tuned kernels that a script launches."""

import logging
import os
import runpy
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.integrations.triton import patch_triton
from tilefwk.integrations.triton.compiler import Verdict, check_triton, require_compiler
from tilefwk.integrations.triton.failures import reason_of
from tilefwk.integrations.triton.source import value_digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedKernel:
    name: str
    soc: str
    configs: list[tuple[dict[str, Any], Verdict]]

    @property
    def fits(self) -> bool:
        return any(verdict.verdict == "fits" for _, verdict in self.configs)


@dataclass(frozen=True)
class CheckedScript:
    kernels: list[CheckedKernel]
    failure: str | None  # why the script did not reach its end


def check_script(
    script: Path, arguments: Sequence[str], chip: Chip | None, *, run: bool, timeout: float
) -> CheckedScript:
    """It changes Triton for good, so it is for a command's process. `run` interprets launches."""
    os.environ["TRITON_INTERPRET"] = "1"  # which needs no driver; Triton reads it at its import
    require_compiler()
    patch_triton()
    from triton.runtime import driver, interpreter

    from tilefwk.integrations.triton.autotuner import Autotuner, autotuners
    from tilefwk.integrations.triton.launch import Launch

    launched: dict[str, tuple[Any, Chip, list[dict[str, Any]]]] = {}

    def note(tuner: Autotuner, /, *args: Any, **kwargs: Any) -> None:
        problem = tuner.problem(launch := Launch(tuner.fn, args, kwargs))
        requests = [launch.specialised(config) for config in problem.configs]
        name = value_digest([_pairs(each) for each in requests])
        launched.setdefault(name, (problem.op, _required(chip or tuner.chip), requests))
        tuner.best_config = problem.configs[0]
        launch.serve(tuner.best_config)

    Autotuner.run = note  # type: ignore[method-assign]
    driver.set_active(StandInDriver(chip))
    if not run:
        interpreter.GridExecutor.__call__ = lambda *args, **kwargs: None
    failure, names = _run_script(script, arguments)
    idle = {tuner.base_fn.__name__ for tuner in autotuners if tuner.base_fn.__name__ in names}
    for name in sorted(idle - {op.op for op, _, _ in launched.values()}):
        log.warning("the script never launches %s, so it is not checked", name)

    def checked(request: dict[str, Any], soc: Chip) -> Verdict:
        return check_triton(soc=soc, timeout=timeout, **request)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        begun = [
            (op, soc, pool.map(checked, requests, [soc] * len(requests)))
            for op, soc, requests in launched.values()
        ]
        kernels = [
            CheckedKernel(op.label, soc.name, list(zip(op.configs, verdicts, strict=True)))
            for op, soc, verdicts in begun
        ]
    return CheckedScript(kernels, failure)


class StandInDriver:
    """Answers what a host function asks of Triton's driver, such as the number of cores."""

    def __init__(self, chip: Chip | None) -> None:
        self._chip = chip
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("npu", _required(self._chip).name, 0)

    def _properties(self, device: object) -> dict[str, int]:
        chip = _required(self._chip)
        return {"num_aicore": chip.cube_cores, "num_vectorcore": chip.vector_cores}


def _required(chip: Chip | None) -> Chip:
    if chip is None:
        raise InputError("the chip is not known", "give one such as 910B2", "--soc")
    return chip


def _pairs(value: Any) -> Any:
    return [(k, _pairs(v)) for k, v in value.items()] if isinstance(value, dict) else value


def _run_script(script: Path, arguments: Sequence[str]) -> tuple[str | None, dict[str, Any]]:
    """Why it failed, and its globals. What it prints goes to standard error."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.absolute().parent))
    try:
        with redirect_stdout(sys.stderr):
            return None, runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        return (f"it exited with {ending.code}" if ending.code else None), {}
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 (the user's code)
        frames = walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(script)]
        return "".join(f"line {line}: " for line in lines[-1:]) + reason_of(error), {}
