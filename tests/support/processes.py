"""Commands in the background, with every process that they start."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx
import psutil

from support.cli import TILEFWK

_SLOW = {"seconds": 300, "pause_seconds": 0.2}  # Prefect's servers, on a busy machine


@contextmanager
def started(*arguments, program=TILEFWK, **options):
    """In a session of its own, like a terminal's job. It does not outlive the test."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [program, *map(str, arguments)]
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=120, pause_seconds=0.02):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause_seconds)
    return found


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def listening_ports(processes):
    sockets = [each for process in processes for each in process.net_connections()]
    return [each.laddr.port for each in sockets if each.status == "LISTEN"]


def assert_strangers_are_refused(prefect_port):
    """Another user of the machine, one who guesses, and the page of another site."""
    url, variable = f"http://127.0.0.1:{prefect_port}/api/variables/", {"name": "a", "value": 1}
    foreign = {"host": "other.example", "origin": "http://other.example"}
    with httpx.Client(timeout=120, trust_env=False) as client:
        for how in ({}, {"auth": ("tilefwk", "")}, {"headers": foreign}):
            assert client.post(url, json=variable, **how).status_code == 401


class Command:
    def __init__(self, process, out, err):
        self.process, self._out, self._err = process, out, err
        self.descendants = set()

    @property
    def stdout(self):
        return os.pread(self._out.fileno(), 2**24, 0).decode()

    @property
    def stderr(self):
        return os.pread(self._err.fileno(), 2**24, 0).decode()

    def has_ended(self):
        if self.process.poll() is None:
            self.descendants.update(descendants(self.process))
        return self.process.poll() is not None

    def until(self, condition):
        def is_met():
            assert not self.has_ended(), self.stderr
            return condition()

        return wait_until(is_met, **_SLOW)

    def result(self):
        wait_until(self.has_ended, **_SLOW)
        assert self.process.returncode == 0, self.stderr
        return json.loads(self.stdout)

    def end_with(self, signal_number):
        """Gives the exit code, once nothing that it started is left."""
        assert not self.has_ended(), self.stderr
        self.process.send_signal(signal_number)
        self.process.wait(60)
        wait_until(lambda: not self.survivors(), 20)
        assert "Traceback" not in self.stderr
        return self.process.returncode

    def survivors(self):
        return [each for each in self.descendants if not has_ended(each)]


@contextmanager
def followed(*arguments, env=None, **options):
    """A started command whose output can be read while it runs, and whose children are noted."""
    options["env"] = os.environ | (env or {})
    with (
        tempfile.TemporaryFile() as out,
        tempfile.TemporaryFile() as err,
        started(*arguments, stdout=out, stderr=err, **options) as process,
    ):
        yield Command(process, out, err)
