"""Commands in the background, with every process that they start."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

from support.cli import MATMUL, TILEFWK
from tilefwk.storage.database import Database
from tilefwk.storage.runs import read_runs


def eventually(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return found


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
        with suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.process.poll() is not None

    def until(self, condition):
        def is_met():
            assert not self.has_ended(), self.stderr
            return condition()

        return eventually(is_met)

    def result(self):
        eventually(self.has_ended)
        assert self.process.returncode == 0, self.stderr
        return json.loads(self.stdout)

    def end_with(self, signal_number):
        """Gives the exit code, once nothing that it started is left."""
        assert not self.has_ended(), self.stderr
        self.process.send_signal(signal_number)
        self.process.wait(60)
        eventually(lambda: not self.survivors(), 20)
        assert "Traceback" not in self.stderr
        return self.process.returncode

    def survivors(self):
        alive = []
        for each in self.descendants:
            with suppress(psutil.NoSuchProcess):
                if each.is_running() and each.status() != psutil.STATUS_ZOMBIE:
                    alive.append(each)
        return alive


@contextmanager
def started(*arguments, program=TILEFWK, env=None, cwd=None):
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        words, environment = [program, *map(str, arguments)], os.environ | (env or {})
        process = subprocess.Popen(words, stdout=out, stderr=err, env=environment, cwd=cwd)
        try:
            yield Command(process, out, err)
        finally:
            process.kill()
            process.wait()


def matmuls(count, n=384):
    return [MATMUL | {"m": 200 + 16 * index, "n": n} for index in range(count)]


def newest_run(*conditions):
    with Database(read_only=True) as database:
        return next(iter(read_runs(database, *conditions, most=1)), None)


def is_searching(command):
    """Whether this command's run has stored a kernel."""
    run = newest_run()
    return run and run.process_id == command.process.pid and run.kernels_searched


def winners(report):
    return [(each["hash"], each["tiling"], each["time_us"]) for each in report["kernels"]]


def winners_here(path, folder):
    """Of a direct run in this process, on an empty store."""
    import tilefwk

    url = f"sqlite:///{folder}/direct.db"
    return winners(tilefwk.tune(tilefwk.load(path), direct=True, url=url).to_json())
