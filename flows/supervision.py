"""Child processes that cannot outlive their parent, even if it gets SIGKILL.

dumb-init runs the command, and passes signals on to all of its processes. Linux sends it SIGTERM
when the thread that started it ends.
"""

import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import files
from pathlib import Path
from typing import TypeAlias

Process: TypeAlias = "subprocess.Popen[bytes]"

_LARGEST_LOG_BYTES = 5 * 2**20
# Killing is safe: all state is in transactions, and a polite exit takes seconds.
_KILL_ON_SIGTERM = ("--rewrite", f"{signal.SIGTERM:d}:{signal.SIGKILL:d}")


def python_module(name: str, *arguments: object) -> list[str]:
    """Return the command that runs a module. -P keeps a user's own flows/ folder off the path."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


@contextmanager
def supervised(
    command: Sequence[str],
    log_file: Path,
    environment: Mapping[str, str],
    descriptors: Sequence[int] = (),
) -> Iterator[Process]:
    """Run a command in the log's folder, and give a process that ends when the command does."""
    if log_file.exists() and log_file.stat().st_size > _LARGEST_LOG_BYTES:
        log_file.replace(log_file.with_suffix(".old.log"))
    end_with_parent = None
    if sys.platform == "linux":
        from pyprctl import set_pdeathsig

        (init,) = (each.locate() for each in files("dumb-init") or () if each.name == "dumb-init")
        command = [str(init), *_KILL_ON_SIGTERM, *command]
        end_with_parent = partial(set_pdeathsig, signal.SIGTERM)
    with log_file.open("ab") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=log_file.parent,
            env=environment,
            pass_fds=descriptors,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
    try:
        yield process
    finally:
        while process.poll() is None:  # a signal is lost if the command has not begun yet
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(1)
