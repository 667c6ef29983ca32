"""Running the user's command: without a shell, in a process group that can be ended whole."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_REPLY_BYTES

PLACEHOLDER = "{}"
_SHELL_WORDS = {"|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1"}
_POLL_SECONDS = 0.05
_TAIL_BYTES = 200


class RunFailedError(Exception):
    """One run gave no time. It costs that candidate, and never ends the tune."""


def command_words(command: object, place: str, folder: str | None) -> list[str]:
    """Raises InputError unless the first word is a program that can be run."""
    if not isinstance(command, str | os.PathLike | list | tuple):
        raise InputError(f"{command!r} is not valid", "give a command or a callable", place)
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise InputError(f"the command cannot be read ({error})", "check it", place) from None
    words = [os.fspath(words)] if isinstance(words, os.PathLike) else list(map(str, words))
    if words and folder and os.sep in words[0]:
        words[0] = str(Path(folder, words[0]))
    if not words or not shutil.which(words[0]):
        problem = f"there is no executable program {''.join(words[:1])!r}"
        fix = "check its path and its execute permission"
        if words and shutil.which(local := f"./{words[0]}"):
            fix = f"write {local} for the one in this folder"
        raise InputError(problem, fix, place)
    if shell_words := _SHELL_WORDS.intersection(words):
        problem = f"no shell runs the command, so {min(shell_words)!r} would be an argument"
        raise InputError(problem, "put the line into a script", place)
    return words


def run_command(
    words: Sequence[str],
    request_file: Path,
    timeout_seconds: float,
    variables: Mapping[str, str],
    lock: int,
    folder: str | None,
    on_poll: Callable[[], None],
) -> str:
    """Its standard output. It inherits `lock`, so the device stays held if we are killed.

    `on_poll` is called while it runs, and ends it by raising.
    """
    arguments = [word.replace(PLACEHOLDER, str(request_file)) for word in words]
    if arguments == list(words):
        arguments.append(str(request_file))
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=os.environ | dict(variables),
                cwd=folder,
                pass_fds=[lock],
                start_new_session=True,
            )
        except OSError as error:
            raise RunFailedError(f"could not be started ({error.strerror})") from None
        try:
            code = _wait(process, timeout_seconds, [output, errors], on_poll)
        finally:  # also after a clean exit: whatever it left running may be using the device
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if code:
            ending = f"exited with {code}" if code > 0 else f"died ({signal.strsignal(-code)})"
            last_words = _last_line(errors) or _last_line(output)
            raise RunFailedError(f"{ending}: {last_words}" if last_words else ending)
        output.seek(0)
        return output.read(MAX_REPLY_BYTES).decode(errors="replace")


def _wait(
    process: subprocess.Popen[bytes],
    seconds: float,
    files: Sequence[IO[bytes]],
    on_poll: Callable[[], None],
) -> int:
    deadline = time.monotonic() + seconds
    while True:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_SECONDS)
        if any(_size(file) > MAX_REPLY_BYTES for file in files):
            raise RunFailedError(f"printed more than {MAX_REPLY_BYTES // 2**20} MiB")
        if process.returncode is not None:
            return process.returncode
        on_poll()
        if time.monotonic() > deadline:
            raise RunFailedError(f"timed out after {seconds:g} s")


def _size(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size


def _last_line(file: IO[bytes]) -> str:
    file.seek(max(0, _size(file) - _TAIL_BYTES))
    return file.read().decode(errors="replace").strip().rpartition("\n")[2]
