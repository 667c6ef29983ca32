"""The installed command as a process that a test watches and signals."""

import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from support.cli import TILEFWK


@contextmanager
def started(*arguments, **options):
    """In a session of its own, like a terminal's job. It does not outlive the test."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [TILEFWK, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def only_line(stderr):
    """The one message. A progress bar's last state and blank lines do not count."""
    lines = [each for each in stderr.splitlines() if each and not each.startswith("Tuning ")]
    assert len(lines) == 1, stderr
    return lines[0]
