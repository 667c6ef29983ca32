"""Child processes that cannot outlive their parent, even if it gets SIGKILL.

The parent starts a keeper, this module, in a process group of its own, and the keeper starts the
command. However the parent ends, the pipe between them closes, and the keeper ends the group.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_LARGEST_LOG_BYTES = 5 * 2**20


def python_module(name: str, *arguments: object) -> list[str]:
    """-P keeps the working folder, where a user may have a flows/ package, off the path."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


@contextmanager
def kept_process(
    command: Sequence[str],
    log_file: Path,
    environment: Mapping[str, str],
    descriptors: Sequence[int] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs in the log's folder. Gives the keeper, which ends when the command does."""
    if log_file.exists() and log_file.stat().st_size > _LARGEST_LOG_BYTES:
        log_file.replace(log_file.with_suffix(".old.log"))
    with log_file.open("ab") as log:
        keeper = subprocess.Popen(
            python_module("tilefwk.flows.keeper", *command),
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            cwd=log_file.parent,
            env=environment,
            start_new_session=True,
        )
    try:
        yield keeper
    finally:
        keeper.communicate(b"\n")  # a byte, since a fork of this process may hold the pipe open
        with suppress(ProcessLookupError):  # a keeper that was killed has left its group behind
            os.killpg(keeper.pid, signal.SIGKILL)


def _keep(command: Sequence[str]) -> None:
    """Killing is safe: all state is in transactions, and a polite exit takes seconds."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)

    def end_with_parent() -> None:
        os.read(0, 1)
        child.kill()

    threading.Thread(target=end_with_parent, daemon=True).start()
    child.wait()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _keep(sys.argv[1:])
