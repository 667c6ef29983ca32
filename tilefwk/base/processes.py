"""Running a child process for a limited time, in a process group that is ended whole."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from tilefwk.base.limits import MAX_REPLY_BYTES

_POLL_SECONDS = 0.05
_LAST_WORDS = 300  # characters


@dataclass(frozen=True)
class Ended:
    """How a process ended, with the last `MAX_REPLY_BYTES` of each of its streams."""

    code: int | None  # None if it never started, or was stopped; negative after a signal
    failure: str  # such as "exited with 3: its last line"; empty if it exited with 0
    output: str = ""
    errors: str = ""


def run_process(
    words: Sequence[str],
    seconds: float,
    *,
    variables: Mapping[str, str] | None = None,
    folder: str | None = None,
    inherited_files: Sequence[int] = (),
    limits_output: bool = False,
    on_poll: Callable[[], None] = lambda: None,
) -> Ended:
    """Runs a program without a shell, and then kills whatever it has left running.

    `variables` are added to our environment. With `limits_output`, printing more than is kept
    stops it. `on_poll` is called while it runs, and stops it by raising.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | dict(variables or {}),
                cwd=folder,
                pass_fds=inherited_files,
                start_new_session=True,
            )
        except OSError as error:
            return Ended(None, f"could not be started ({error.strerror})")
        try:
            stopped = _wait(process, seconds, [output, errors] if limits_output else [], on_poll)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            code = process.wait()
        printed, complaints = _tail(output), _tail(errors)
    if stopped or not code:
        return Ended(None if stopped else 0, stopped, printed, complaints)
    ending = f"exited with {code}" if code > 0 else f"died ({signal.strsignal(-code)})"
    last_words = (complaints.strip() or printed.strip()).rpartition("\n")[2][-_LAST_WORDS:]
    return Ended(code, f"{ending}: {last_words}" if last_words else ending, printed, complaints)


def _wait(
    process: subprocess.Popen[bytes],
    seconds: float,
    limited: Sequence[IO[bytes]],
    on_poll: Callable[[], None],
) -> str:
    """Returns why the process must be stopped, or an empty text once it has ended by itself."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if any(_size(file) > MAX_REPLY_BYTES for file in limited):
            return f"printed more than {MAX_REPLY_BYTES // 2**20} MiB"
        if process.returncode is not None:
            return ""
        on_poll()
        if time.monotonic() > deadline:
            return f"timed out after {seconds:g} s"


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _tail(file: IO[bytes]) -> str:
    file.seek(max(0, _size(file) - MAX_REPLY_BYTES))
    return file.read().decode(errors="replace")
