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
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

from tilefwk.base.errors import TilefwkError
from tilefwk.tuning.device.command import RunFailedError, command_words, run_command
from tilefwk.tuning.device.replies import WRONG_RESULT, is_affirmed, owns_up, read_reply
from tilefwk.tuning.device.settings import MeasureSettings, Program, Request

_ResultT = TypeVar("_ResultT")
_LOCK_POLL_SECONDS = 0.005

log = logging.getLogger(__name__)


class Device:
    def __init__(self, settings: MeasureSettings, name: str | None = None) -> None:
        self.settings, self.name = settings, name or settings.devices[0]
        self.runs = 0
        self.warned: set[str] = set()
        self._stopped = threading.Event()
        self._thread = ThreadPoolExecutor(1, f"device {name}") if settings.devices[1:] else None

    def submit(self, work: Callable[[], _ResultT]) -> Future[_ResultT]:
        """A lone device works in the caller's thread; each of several, always in its own."""
        if self._thread:
            return self._thread.submit(work)
        future: Future[_ResultT] = Future()
        try:
            future.set_result(work())
        except Exception as error:  # noqa: BLE001 (the future raises it)
            future.set_exception(error)
        return future

    def stop(self) -> None:
        """Kills its command and starts no other. A callable's run goes on to its end."""
        self._stopped.set()

    def join(self) -> None:
        if self._thread:
            self._thread.shutdown()

    def run(self, request: Request, check: bool, on_start: Callable[[], None]) -> float:
        """Microseconds, or RunFailedError. The check sees the folder as the run left it."""
        settings = self.settings
        with (
            self._held() as lock,
            tempfile.TemporaryDirectory(prefix="tilefwk-run-", ignore_cleanup_errors=True) as own,
        ):
            folder, file = Path(own, "output"), Path(own, "request.json")
            folder.mkdir(mode=0o700)
            request = request | {"device": self.name, "output_folder": str(folder)}
            file.write_text(json.dumps(request, indent=1))
            self._require_running()
            on_start()
            self.runs += 1
            reading = read_reply(self._call(settings.measure, request, file, lock), folder)
            if check and settings.check is not None:
                self._check(settings.check, request, file, lock)
        if reading.warning:
            message = (
                f"on device {self.name}, {reading.warning}, so times are too long and may drift"
            )
            self.warn_once(f"clock {self.name}", message)
        return reading.time_us

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning("%s", message)

    def _require_running(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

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
            return run_command(
                words, file, seconds, variables, lock, self.settings.folder, self._require_running
            )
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
            self.warn_once(
                "alarm",
                "outside the main thread, as with several devices, a callable has no timeout",
            )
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
        device = self.name
        lock = _open_lock(Path(tempfile.gettempdir(), f"tilefwk-device-{device}.lock"))
        try:
            while not _take_lock(lock, fcntl.LOCK_NB):
                message = f"another process is measuring on device {device}; waiting"
                self.warn_once(f"lock {device}", message)
                if not self._thread and _take_lock(lock):  # Ctrl-C ends this wait
                    break
                self._stopped.wait(_LOCK_POLL_SECONDS)
                self._require_running()
            yield lock
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # also for any child that still has it open
            os.close(lock)


@contextmanager
def open_devices(settings: MeasureSettings) -> Iterator[list[Device]]:
    """Leaving ends whatever still runs on them, as after Ctrl-C."""
    devices = [Device(settings, name) for name in settings.devices]
    for device in devices:
        device.warned = devices[0].warned
    try:
        yield devices
    finally:
        for device in devices:
            device.stop()
        for device in devices:
            device.join()


def _take_lock(lock: int, flags: int = 0) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
    except BlockingIOError:
        return False
    return True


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
