"""Running the shipped harness on the stand-in for torch_npu, in few imports of torch."""

import json
import os
import runpy
import select
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

STAND_IN = Path(__file__).with_name("stand_in")
_CLIENT = Path(__file__).with_name("forked_harness.sh")


class StandIn:
    """Sets how the device behaves, and reads what each of its processes did."""

    def __init__(self, folder, monkeypatch):
        self._log, self._monkeypatch = folder / "stand-in.jsonl", monkeypatch
        monkeypatch.setenv("PYTHONPATH", str(STAND_IN))
        self.behaves()

    def behaves(self, **settings):
        self._log.write_text("")
        self._monkeypatch.setenv("STAND_IN_NPU", json.dumps(settings | {"log": str(self._log)}))

    @property
    def runs(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]


@contextmanager
def forking_harness(folder):
    """A command that stands for the harness's. Each run is a new process, forked from one that
    has imported torch but not torch_npu."""
    os.mkfifo(pipe := folder / "requests")
    with subprocess.Popen([sys.executable, __file__, pipe]) as server:
        try:
            yield ("sh", str(_CLIENT), str(pipe))
        finally:
            server.kill()


def _serve(pipe):
    import torch

    torch.set_num_threads(1)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with os.fdopen(os.open(pipe, os.O_RDWR)) as requests:
        for line in requests:
            if not os.fork():
                _run(*line.split())


def _run(client, ending, *arguments):
    """With the client's environment and output, as if it were that process."""
    process, code = Path("/proc", client), 1
    threading.Thread(target=_end_with, args=[os.pidfd_open(int(client))], daemon=True).start()
    try:
        os.environ.clear()
        variables = (process / "environ").read_bytes().split(b"\0")
        os.environb.update(each.split(b"=", 1) for each in variables if each)
        for stream in (1, 2):
            os.dup2(os.open(process / f"fd/{stream}", os.O_WRONLY | os.O_APPEND), stream)
        sys.argv[1:], sys.path[0] = arguments, os.environ["PYTHONPATH"]
        runpy.run_module("tilefwk.integrations.harness", run_name="__main__")
        code = 0
    except BaseException as error:  # noqa: BLE001
        print(error, file=sys.stderr, flush=True)
    finally:
        Path(ending).write_text(f"{code}\n")
        os._exit(0)


def _end_with(client):
    select.select([client], [], [])
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
