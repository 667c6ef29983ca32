"""The compiler's verdict on every launch of a script, or of a project's pytest files."""

import logging
import math
import os
import re
import runpy
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from traceback import walk_tb
from typing import TYPE_CHECKING, Any

from tilefwk.base.errors import InputError, TilefwkError
from tilefwk.base.hardware import Chip
from tilefwk.integrations.triton import patch_triton, watch_tuners
from tilefwk.integrations.triton.compiler import CompilerVerdict, check_triton, require_compiler
from tilefwk.integrations.triton.failures import first_error, reason_of
from tilefwk.integrations.triton.source import is_triton, plain_value, python_function
from tilefwk.integrations.triton.stand_ins import required_chip, stand_in_for_npu

if TYPE_CHECKING:
    from tilefwk.integrations.triton.blocks import BlockAdvice
    from tilefwk.integrations.triton.launch import TritonLaunch

_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")
_TEST_IN_SOURCE = re.compile(rb"^(def test|class Test|class .*TestCase)", re.MULTILINE)

log = logging.getLogger(__name__)


@dataclass
class CheckedLaunch:
    fields: dict[str, Any]  # the config; of a plain launch, its constexprs
    request: dict[str, Any]
    programs: int  # of its largest grid
    verdict: CompilerVerdict = field(init=False)
    advice: "BlockAdvice | None" = None

    @property
    def exceeds_grid(self) -> bool:
        return self.programs > (self.verdict.most_programs or math.inf)

    @property
    def passes(self) -> bool:
        return self.verdict.passes and not self.exceeds_grid


@dataclass
class CheckedKernel:
    name: str
    chip: Chip
    is_tuned: bool
    launches: dict[str, CheckedLaunch] = field(default_factory=dict)  # distinct ones

    @property
    def fits(self) -> bool:
        """A tuner needs one config that passes; a plain kernel has to pass at every launch."""
        return (any if self.is_tuned else all)(each.passes for each in self.launches.values())


@dataclass(frozen=True)
class CheckedScript:
    kernels: list[CheckedKernel]
    failure: str | None  # why the script did not reach its end


def check_script(
    script: Path, arguments: Sequence[str], chip: Chip | None, *, run: bool, timeout: float
) -> CheckedScript:
    """Runs a script and judges its launches. With `run`, the interpreter also carries them out.

    It changes Triton and torch for good, so it is for a command's process.
    """
    os.environ["TRITON_INTERPRET"] = str(int(run))  # Triton reads it at its import
    require_compiler()
    stand_in_for_npu(chip)
    patch_triton()
    recorder = _Recorder(chip, run)
    if not run and (torch := sys.modules.get("torch")):
        torch.testing.assert_close = lambda *_, **__: None  # so that later launches are reached
    sys.path.insert(0, str(Path.cwd()))
    with redirect_stdout(sys.stderr):
        if _holds_tests(script):
            failure = _run_tests([str(script), *arguments], recorder)
        else:
            failure = _run_script(script, arguments, recorder)
            if failure and recorder.count and not run:
                failure += "; its kernels were not run, so add --run if it reads their results"
    kernels = list(recorder.kernels.values())
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pairs = [(kernel, each) for kernel in kernels for each in kernel.launches.values()]
        list(pool.map(lambda pair: _judge(pair[1], pair[0].chip, timeout), pairs))
        list(pool.map(partial(_advise, timeout=timeout), kernels))
    return CheckedScript(kernels, failure)


def _judge(launch: CheckedLaunch, chip: Chip, timeout: float) -> None:
    try:
        launch.verdict = check_triton(soc=chip, timeout=timeout, **launch.request)
    except InputError as error:  # such as an argument that the launch leaves out
        if error.place == "timeout":
            raise
        launch.verdict = CompilerVerdict("error", require_compiler(), message=error.problem)


def _advise(kernel: CheckedKernel, timeout: float) -> None:
    """Advises on each plain launch that is too large; for a tuner, on its nearest miss."""
    from tilefwk.integrations.triton.blocks import advise

    failed = (each for each in kernel.launches.values() if not (kernel.fits or each.verdict.passes))
    large = [each for each in failed if each.verdict.verdict != "error"]
    large.sort(key=lambda each: each.verdict.required_bytes or 0)
    for each in large[:1] if kernel.is_tuned else large:
        each.advice = advise(each.request, each.verdict, kernel.chip, timeout)


class _Recorder:
    """Takes the place of every launch, tuned or plain."""

    def __init__(self, chip: Chip | None, run: bool) -> None:
        from triton.runtime.interpreter import InterpretedFunction
        from triton.runtime.jit import JITFunction, KernelInterface

        self._chip, self.runs_kernels, self._is_serving = chip, run, False
        self.kernels: dict[object, CheckedKernel] = {}
        self.count = 0  # of launches, equal ones too
        self.launched: set[object] = set()  # the functions that jitted ones wrap

        def plain_run(jitted: Any) -> Any:
            return partial(self._note_plain, jitted)

        # A property, since 3.2.0's interpreter sets `run` on each function.
        JITFunction.run = InterpretedFunction.run = property(plain_run, lambda *_: None)
        InterpretedFunction.__getitem__ = KernelInterface.__getitem__
        watch_tuners(lambda tuner: setattr(tuner, "run", partial(self._note_tuned, tuner)))

    def _note_plain(self, jitted: Any, /, *args: Any, **kwargs: Any) -> None:
        import triton
        from triton.runtime.interpreter import GridExecutor

        from tilefwk.integrations.triton.launch import TritonLaunch

        if not self._is_serving:
            bare = triton.Config({}, num_warps=None, num_stages=None, num_ctas=None)
            noted = self._noted(TritonLaunch(jitted, args, kwargs), bare)
            kernel = CheckedKernel(jitted.fn.__name__, required_chip(self._chip), is_tuned=False)
            self._keep(jitted.fn, kernel, noted)
        if self.runs_kernels and not kwargs["warmup"]:
            given = {name: each for name, each in kwargs.items() if name in jitted.arg_names}
            GridExecutor(jitted.rewrite(), jitted.arg_names, kwargs["grid"])(*args, **given)

    def _note_tuned(self, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        from tilefwk.integrations.triton.autotuner import Autotuner, pruned_configs
        from tilefwk.integrations.triton.launch import TritonLaunch, config_fields

        launch, name = TritonLaunch(tuner.fn, args, kwargs), tuner.base_fn.__name__
        chip = required_chip(self._chip or getattr(tuner, "chip", None))
        if isinstance(tuner, Autotuner):
            problem = tuner.problem(launch)
            name, configs = problem.op.label, list(problem.configs)
        else:
            configs = pruned_configs(tuner, launch)
        noted = [self._noted(launch, each, config_fields(each)) for each in configs]
        identity = tuner.base_fn, *(_identity(each) for each in noted)
        self._keep(identity, CheckedKernel(name, chip, is_tuned=True), *noted)
        tuner.best_config, self._is_serving = configs[launch.safest_first(configs)[0]], True
        try:
            launch.serve(tuner.best_config)
        finally:
            self._is_serving = False

    def _noted(self, launch: "TritonLaunch", config: Any, fields: Any = None) -> CheckedLaunch:
        self.launched.add(python_function(launch.kernel))
        request = launch.specialised(config)
        if fields is None:
            constants, typed = request["constants"].items(), request["signature"]
            fields = {name: plain_value(each) for name, each in constants if name not in typed}
        return CheckedLaunch(fields, request, math.prod(launch.grid(config) or ()))

    def _keep(self, identity: object, kernel: CheckedKernel, *launches: CheckedLaunch) -> None:
        self.count += 1
        kept = self.kernels.setdefault(identity, kernel).launches
        for each in launches:
            first = kept.setdefault(_identity(each), each)
            first.programs = max(first.programs, each.programs)


def _identity(launch: CheckedLaunch) -> str:
    return repr([launch.fields, {**launch.request, "kernel": None}])


def _holds_tests(path: Path) -> bool:
    if path.is_dir() or "::" in path.name:
        return True
    return bool(_TEST_FILE.fullmatch(path.name) and _TEST_IN_SOURCE.search(path.read_bytes()))


def _run_script(script: Path, arguments: Sequence[str], recorder: _Recorder) -> str | None:
    """Returns why the script failed, if it did."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.absolute().parent))
    try:
        names = runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        return f"it exited with {ending.code}" if ending.code else None
    except InputError:
        raise
    except Exception as error:  # noqa: BLE001 (the user's code)
        frames = walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_code.co_filename == str(script)]
        return "".join(f"line {line}: " for line in lines[-1:]) + reason_of(error)
    for name, each in names.items():
        if is_triton(each, "Autotuner") and each.base_fn not in recorder.launched:
            log.warning("the script never launches %s, so it is not checked", name)
    return None


def _run_tests(arguments: list[str], recorder: _Recorder) -> str | None:
    """Returns which tests failed before any launch. After one, they lack only its results."""
    try:
        import pytest
    except ImportError:
        raise TilefwkError("these are tests, which need pytest; run `pip install pytest`") from None
    idle: list[str] = []

    class Watcher:
        count = 0

        def pytest_runtest_logstart(self) -> None:
            self.count = recorder.count

        def pytest_collectreport(self, report: Any) -> None:
            self.count = recorder.count
            self.pytest_runtest_logreport(report)

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.failed and recorder.count == self.count:
                crash = getattr(report.longrepr, "reprcrash", None)
                why = crash.message if crash else report.longreprtext.strip().rpartition("\n")[2]
                idle.append(f"{report.nodeid}: {first_error(why)}")

    quiet = ["-q", "--tb=line", "--no-summary", "--continue-on-collection-errors"]
    code = pytest.main([*quiet, "-p", "no:cacheprovider", *arguments], plugins=[Watcher()])
    if code == pytest.ExitCode.TESTS_FAILED and not recorder.runs_kernels:
        print("No kernel was run, so a test that fails after its launch is no fault.")
    for line in idle:
        log.warning("no launch was reached in %s", line)
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return f"pytest exited with {int(code)}"
    return f"{len(idle)} tests or files failed before any launch" if idle else None
