"""One run on the device: hold it, hand over the request, and read the time."""

import copy
import fcntl
import json
import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from tilefwk.base.errors import TilefwkError
from tilefwk.measure.command import RunFailedError, command_words, run_command
from tilefwk.measure.replies import WRONG_RESULT, is_affirmed, owns_up, read_reply
from tilefwk.measure.settings import MeasureSettings, Program, Request

log = logging.getLogger(__name__)


class Device:
    def __init__(self, settings: MeasureSettings) -> None:
        self.settings = settings
        self.runs = 0
        self._warned: set[str] = set()

    def run(self, request: Request, check: bool, on_start: Callable[[], None]) -> float:
        """Microseconds, or RunFailedError. The check sees the folder as the run left it."""
        settings = self.settings
        with (
            self._held() as lock,
            tempfile.TemporaryDirectory(prefix="tilefwk-run-", ignore_cleanup_errors=True) as own,
        ):
            folder, file = Path(own, "output"), Path(own, "request.json")
            folder.mkdir(mode=0o700)
            request = request | {"device": settings.device, "output_folder": str(folder)}
            file.write_text(json.dumps(request, indent=1))
            on_start()
            self.runs += 1
            reading = read_reply(self._call(settings.measure, request, file, lock), folder)
            if check and settings.check is not None:
                self._check(settings.check, request, file, lock)
        if reading.warning:
            self.warn_once("clock", f"{reading.warning}, so times are too long and may drift")
        return reading.time_us

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning("%s", message)

    def _check(self, check: Program, request: Request, file: Path, lock: int) -> None:
        try:
            verdict = self._call(check, request, file, lock)
            is_right = is_affirmed(verdict) if callable(check) else not owns_up(verdict)
        except RunFailedError as failure:
            raise RunFailedError(f"{WRONG_RESULT} (the check {failure})") from None
        if not is_right:
            said = f"returned {verdict!r:.200}" if callable(check) else "says so"
            raise RunFailedError(f"{WRONG_RESULT} (the check {said})")

    def _call(self, program: Program, request: Request, file: Path, lock: int) -> object:
        seconds = self.settings.timeout
        if not callable(program):
            variables = {
                "TILEFWK_DEVICE": request["device"],
                "TILEFWK_OUTPUT": request["output_folder"],
            }
            words = command_words(program, "measure", self.settings.folder)
            return run_command(words, file, seconds, variables, lock, self.settings.folder)
        try:
            with self._alarm(seconds):
                return program(copy.deepcopy(request))
        except _TimeIsUp:
            raise RunFailedError(f"timed out after {seconds:g} s") from None
        except (Exception, SystemExit) as error:
            raise RunFailedError(f"raised {type(error).__name__}: {str(error)[:200]}") from error

    @contextmanager
    def _alarm(self, seconds: float) -> Iterator[None]:
        """A callable runs in the caller's thread, as that is the one with the device's context."""
        if threading.current_thread() is not threading.main_thread():
            self.warn_once("alarm", "outside the main thread, a callable has no timeout")
            yield
            return
        handler = signal.signal(signal.SIGALRM, _time_is_up)
        timer = signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, *timer)
            signal.signal(signal.SIGALRM, handler)

    @contextmanager
    def _held(self) -> Iterator[int]:
        """The lock is the machine's, whatever the user and the store."""
        device = self.settings.device
        lock = _open_lock(Path(tempfile.gettempdir(), f"tilefwk-device-{device}.lock"))
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.warn_once("lock", f"another process is measuring on device {device}; waiting")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # also for any child that still has it open
            os.close(lock)


class _TimeIsUp(BaseException):
    """Not an Exception, so that the callable's own handlers let it pass."""


def _time_is_up(*_: object) -> NoReturn:
    raise _TimeIsUp


def _open_lock(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in a shared folder, even if it exists.
    create = 0 if path.exists() else os.O_CREAT
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | create, 0o444)
    except OSError as error:
        problem = f"cannot open the device's lock {path} ({error.strerror})"
        raise TilefwkError(f"{problem}; make it readable, or remove it") from None
