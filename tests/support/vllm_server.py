"""A real `vllm serve` on the CPU, through the stand-in platform in the folder `vllm`.

`make vllm-0.23.0` installs that release, and the present source as tilefwk-runtime beside it.
"""

import json
import os
import random
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest

STAND_IN = Path(__file__).with_name("vllm")
INSTALLED = Path(__file__).parents[2] / ".venv" / "vllm"
PYTHON = INSTALLED / "bin" / "python"
FLAGS = ("--enforce-eager", "--dtype", "float32", "--max-model-len", "1024")

_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM aims a socket at a public address to learn its own
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # half the start of "spawn"
    "PYTHONDONTWRITEBYTECODE": "",
}
# For the newer runner, and for drafts. With the empty one, vLLM accepts a Triton without a device.
INTERPRETED = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
_LONGEST_START_SECONDS = 600
_open = build_opener(ProxyHandler({})).open


def environment(release="0.23.0", **variables):
    """The variables under which the command `vllm` is that release, on the stand-in platform."""
    if not (INSTALLED / release).is_dir():
        pytest.skip(f"vLLM {release} is not installed: run `make vllm-{release}`")
    is_newer = release == "0.35.0"
    path = [STAND_IN, INSTALLED / release]
    path += [INSTALLED.parent / "upstream-triton"] * (is_newer or "TRITON_INTERPRET" in variables)
    paths = {
        "PYTHONPATH": os.pathsep.join(map(str, path)),
        "PATH": os.pathsep.join([str(INSTALLED / release / "bin"), os.environ["PATH"]]),
    }
    runner = {"VLLM_USE_V2_MODEL_RUNNER": str(int(is_newer))} | (INTERPRETED if is_newer else {})
    return os.environ | _QUIET | paths | runner | variables


def tiny_model(architecture="llama"):
    """The folder of a random model of two layers, `llama` or `hybrid`. It is made only once."""
    folder = INSTALLED / f"tiny-{architecture}"
    if not (folder / "model.safetensors").exists():
        command = [PYTHON, STAND_IN / "tiny.py", folder, architecture]
        subprocess.run(command, env=environment(), check=True, capture_output=True)
    return folder


def requests(count, tokens=(8, 40), seed=0):
    """Pairs of a prompt and the length of its answer. One prompt in six is long."""
    draw = random.Random(seed)
    sizes = [draw.randint(*(300, 500) if draw.random() < 1 / 6 else (8, 40)) for _ in range(count)]
    return [(draw.choices(range(2, 256), k=size), draw.randint(*tokens)) for size in sizes]


class Server:
    def __init__(self, model, log, *flags, release="0.23.0", **variables):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.log = Path(log)
        address = "--host", "127.0.0.1", "--port", str(self.port)
        command = [PYTHON, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model, *address]
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *FLAGS, *flags],
                env=environment(release, **variables),
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            self._await_start()
        except BaseException:  # also on Ctrl-C, which does not reach another session
            self.stop()
            raise

    def _await_start(self):
        deadline = time.monotonic() + _LONGEST_START_SECONDS
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-6000:]}")
            time.sleep(0.2)

    def call(self, path, body=None, timeout=600):
        data, kind = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = Request(f"http://127.0.0.1:{self.port}{path}", data, kind)
        with _open(request, timeout=timeout) as reply:
            return reply.read().decode()

    def is_healthy(self):
        with suppress(OSError):
            return self.call("/health", timeout=5) == ""
        return False

    def complete(self, prompt, tokens, options=None):
        """The tokens of a greedy answer."""
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, **(options or {})}
        reply = self.call("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
        return json.loads(reply)["choices"][0]["token_ids"]

    def replay(self, requests, clients=16):
        with ThreadPoolExecutor(clients) as pool:
            return list(pool.map(lambda request: self.complete(*request), requests))

    def stop(self):
        """Asks the front end first, and then ends whatever is left of its process group."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
