"""A device as the loop sees it: the machine's lock on it, its thread, and a count of its runs."""

import fcntl
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar

from tilefwk.base.errors import InputError, TilefwkError

VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
_ResultT = TypeVar("_ResultT")
_LOCK_POLL_SECONDS = 0.005

log = logging.getLogger(__name__)


class Device:
    def __init__(
        self, name: str, cards: Sequence[str] | None = None, *, is_one_of_many: bool = False
    ) -> None:
        """`name` is what a runner is told. `cards` are what a run locks, as the machine numbers
        them: by default `name`, several for a job that spans them, and none for an interpreter."""
        self.name, self.is_one_of_many = name, is_one_of_many
        # They are locked in one order, so that no two jobs deadlock.
        self._cards = [name] if cards is None else sorted(cards)
        self.machine_name = ",".join(self._cards) or name
        self.runs = 0
        self.warned: set[str] = set()
        self._stopped = threading.Event()
        self._thread = ThreadPoolExecutor(1, f"device {name}") if is_one_of_many else None

    def submit(self, work: Callable[[], _ResultT]) -> Future[_ResultT]:
        """Does the work in this device's own thread; for a lone device, in the caller's."""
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

    def require_running(self) -> None:
        if self._stopped.is_set():
            raise CancelledError

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            log.warning("%s", message)

    @contextmanager
    def held(self) -> Iterator[tuple[int, ...]]:
        """Waits for the locks of its cards, which all users and stores of the machine share."""
        with ExitStack() as stack:
            locks = tuple(stack.enter_context(self._locked(each)) for each in self._cards)
            self.require_running()
            yield locks

    @contextmanager
    def _locked(self, card: str) -> Iterator[int]:
        lock = _open_lock(Path(tempfile.gettempdir(), f"tilefwk-device-{card}.lock"))
        try:
            while not _take_lock(lock, fcntl.LOCK_NB):
                message = f"another process is measuring on device {card}; waiting"
                self.warn_once(f"lock {card}", message)
                if not self._thread and _take_lock(lock):  # Ctrl-C ends this wait
                    break
                self._stopped.wait(_LOCK_POLL_SECONDS)
                self.require_running()
            yield lock
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # also for any child that still has it open
            os.close(lock)


def machine_name(name: str) -> str:
    """Returns the machine's number for a device, which CANN counts among the visible ones."""
    visible = os.environ.get(VISIBLE_DEVICES, "").replace(",", " ").split()
    if not (visible and all(map(str.isdecimal, [name, *visible]))):
        return name
    if int(name) >= len(visible):
        fix = f"{VISIBLE_DEVICES} leaves {len(visible)}, numbered from 0"
        raise InputError(f"there is no device {name}", fix, "device")
    return str(int(visible[int(name)]))


@contextmanager
def open_devices(names: Sequence[str]) -> Iterator[list[Device]]:
    """Gives a device for each name. Leaving ends whatever still runs on them, as after Ctrl-C."""
    devices = [Device(each, [machine_name(each)], is_one_of_many=len(names) > 1) for each in names]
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


def _open_lock(path: Path) -> int:
    # Linux refuses O_CREAT on another user's file in a shared folder, even if it exists.
    create = 0 if path.exists() else os.O_CREAT
    try:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | create, 0o444)
    except OSError as error:
        problem = f"cannot open the device's lock {path} ({error.strerror})"
        raise TilefwkError(f"{problem}; make it readable, or remove it") from None
