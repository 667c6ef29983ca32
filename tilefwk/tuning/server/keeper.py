"""python keeper.py FOLDER COMMAND...: runs a command, and ends all that it starts.

It does so when its standard input closes, which also happens if its parent gets SIGKILL. Linux
hands it every orphan of the command, so neither `nohup`, `setsid` nor `&` hides a process. It exits
by itself once none is left, and removes FOLDER if its parent is gone.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
_GRACE_SECONDS = 3  # vLLM is gone within 2 s of SIGTERM
_POLL_SECONDS = 0.05


def _has_children() -> bool:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.send_signal(number)


def main(folder: str, *command: str) -> None:
    parent = os.getppid()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit())
    try:
        # In a session of its own, so that a script's `kill 0` does not reach us.
        subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        while _has_children() and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
            pass
    finally:
        deadline = time.monotonic() + _GRACE_SECONDS
        _signal_all(signal.SIGTERM)
        while _has_children():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() > deadline:
                _signal_all(signal.SIGKILL)
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
