"""The runner of the user's own command or callable, which gets one request for each run."""

import copy
import json
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from tilefwk.base.processes import run_process
from tilefwk.kinds.protocols import RequestOrder
from tilefwk.kinds.template import Template
from tilefwk.space import Tiling
from tilefwk.storage.measurements import WRONG_RESULT
from tilefwk.tuning.device.replies import is_affirmed, owns_up, read_reply
from tilefwk.tuning.device.runner import Reading, Run, RunFailedError, Runner
from tilefwk.tuning.device.settings import MeasureSettings, Program, Request, command_words

_PLACEHOLDER = "{}"
_NO_TIMEOUT = "outside the main thread, as with several devices, a callable has no timeout"


class ProgramRunner(Runner):
    def __init__(self, template: Template[Any], settings: MeasureSettings) -> None:
        super().__init__(template)
        self._settings, self.is_in_process = settings, callable(settings.measure)
        self.program_digest, self.check_digest = settings.measure_digest, settings.check_digest

    def request(self, tiling: Tiling) -> Request:
        template = self.template
        op, launch = template.op, template.launch(tiling)
        return {
            "name": op.label,
            "op": op.identity(),
            "chip": asdict(template.chip),
            "tiling": template.describe(tiling),
            "order": list(template.order(tiling)) if isinstance(template, RequestOrder) else None,
            "is_default": tiling == template.default_tiling(),
            "launch": asdict(launch) | {"tiling_data": launch.tiling_data.hex()},
        }

    def run(self, run: Run) -> Reading:
        """Runs the program and then the check, which sees the folder as the program left it."""
        measure, check = self._settings.measure, self._settings.check
        with tempfile.TemporaryDirectory(prefix="tilefwk-run-", ignore_cleanup_errors=True) as own:
            folder, file = Path(own, "output"), Path(own, "request.json")
            folder.mkdir(mode=0o700)
            request = self.request(run.tiling) | {
                "device": run.device,
                "output_folder": str(folder),
            }
            file.write_text(json.dumps(request, indent=1))
            reading = read_reply(self._call(measure, request, file, run), folder)
            if run.wants_check and check is not None:
                self._check(check, request, file, run)
                reading = replace(reading, is_checked=True)
        if self.is_in_process and not _has_signals():
            return replace(reading, warning=reading.warning or _NO_TIMEOUT)
        return reading

    def _check(self, check: Program, request: Request, file: Path, run: Run) -> None:
        try:
            verdict = self._call(check, request, file, run)
            is_right = is_affirmed(verdict) if callable(check) else not owns_up(verdict)
        except RunFailedError as failure:
            raise RunFailedError(f"{WRONG_RESULT} (the check {failure})") from None
        if not is_right:
            said = f"returned {verdict!r:.200}" if callable(check) else "says so"
            raise RunFailedError(f"{WRONG_RESULT} (the check {said})")

    def _call(self, program: Program, request: Request, file: Path, run: Run) -> object:
        """Returns what a command printed, or what a callable returned."""
        seconds, folder = self._settings.timeout, self._settings.folder
        if callable(program):
            try:
                with _alarm(seconds):
                    return program(copy.deepcopy(request))
            except _TimeIsUp:
                raise RunFailedError(f"timed out after {seconds:g} s") from None
            except (Exception, SystemExit) as error:
                raise RunFailedError.of(error) from error
        words = command_words(program, "measure", folder)
        arguments = [word.replace(_PLACEHOLDER, str(file)) for word in words]
        ended = run_process(
            [*words, str(file)] if arguments == words else arguments,
            seconds,
            variables={"TILEFWK_DEVICE": run.device, "TILEFWK_OUTPUT": request["output_folder"]},
            folder=folder,
            inherited_files=run.locks,
            limits_output=True,
            on_poll=run.on_poll,
        )
        if ended.failure:
            raise RunFailedError(ended.failure)
        return ended.output


class _TimeIsUp(BaseException):
    """Not an Exception, so that the callable's own handlers let it pass."""


def _time_is_up(*_: object) -> NoReturn:
    raise _TimeIsUp


def _has_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """Interrupts a callable, which runs in the caller's thread: that has the device's context."""
    if not _has_signals():
        yield
        return
    handler = signal.signal(signal.SIGALRM, _time_is_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
