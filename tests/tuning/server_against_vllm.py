"""`tune-server` on a real vLLM server on the CPU. `make test-vllm` runs this file."""

import json
import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import closing

import pytest

from support import cli
from support.scripts import write_traffic
from support.vllm_server import FLAGS, environment, tiny_model
from tilefwk.tuning.server.launch import Address, launched
from tilefwk.tuning.server.replay import replay
from tilefwk.workload.server.command import read_command
from tilefwk.workload.server.traffic import Request

REQUESTS = [Request(16 + 3 * at, 24 + at % 9) for at in range(32)]


@pytest.fixture
def script(tmp_path):
    """It sets up its own environment, as a user's does."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    own = {name: text for name, text in environment().items() if os.environ.get(name) != text}
    lines = ["#!/bin/bash", *(f"export {name}={shlex.quote(text)}" for name, text in own.items())]
    lines.append(f"vllm serve {tiny_model()} --host 127.0.0.1 --port {port} {' '.join(FLAGS)} \\")
    path = tmp_path / "serve.sh"
    path.write_text("\n".join([*lines, "  --max-num-seqs 1\n"]))
    path.chmod(0o700)
    return path, port


def test_a_script_with_one_sequence_is_tuned_once_and_then_serves(script, tmp_path):
    (path, port), tuned = script, tmp_path / "tuned.sh"
    words = [cli.TILEFWK, "tune-server", path, "--traffic", write_traffic(tmp_path, REQUESTS)]
    words += ["--clients", "8", "--starts", "12", "--direct", "--json", "-o", tuned]
    first, second = (json.loads(subprocess.check_output(words)) for _ in range(2))
    print(*first["notes"], sep="\n")

    assert first["is_confirmed"] and first["gain"] > 1.5 and first["settings"]["max-num-seqs"] > 1
    assert (first["timing"], first["measured_on"]) == ("measured", "cpu")
    assert first["agreement"] == 1  # in float32
    assert 6 <= first["starts"] <= 12
    assert second == first | {"starts": 0}

    with (tmp_path / "log").open("w") as log:
        server = subprocess.Popen([tuned], stdout=log, stderr=log, start_new_session=True)
    try:
        while Address(port, "").get("/health") is None:
            assert server.poll() is None
            time.sleep(0.5)
        sent = replay(Address(port, ""), REQUESTS[:8], 8, 256, silence_seconds=300, on_poll=tuple)
        assert len(sent.answers) == 8
    finally:
        os.killpg(server.pid, signal.SIGKILL)


def test_a_trial_obeys_only_its_key_and_vllms_own_load_tool_changes_the_lengths(script, tmp_path):
    command, trace = read_command(script[0]), tmp_path / "trace.jsonl"
    lines = (
        {"timestamp": 0, "input_length": prompt, "output_length": output}
        | {"hash_ids": [*range(100 * at, 100 * at + 8)]}
        for at, (prompt, output) in enumerate(REQUESTS)
    )
    trace.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    with launched(command, {"max-num-seqs": 8}, tmp_path / "log", 600, (), tuple) as (address, _):
        for method, path in (
            *(("POST", each) for each in ("/v1/completions", "/invocations", "/tokenize")),
            *(("GET", each) for each in ("/metrics", "/health", "/docs")),
        ):
            with closing(address.connect(60)) as connection:
                connection.request(method, path)
                assert connection.getresponse().status == 401, path

        words = f"""vllm bench serve --host 127.0.0.1 --port {address.port} --model {tiny_model()}
            --dataset-name timed_trace --dataset-path {trace} --no-self-timed --num-prompts 32
            --max-concurrency 8 --ignore-eos --temperature 0 --save-result --save-detailed
            --result-filename {tmp_path}/result.json""".split()
        started, variables = time.monotonic(), environment(OPENAI_API_KEY=address.key)
        subprocess.run(words, env=variables | {"PYTHONHASHSEED": "0"}, check=True)
        seconds = time.monotonic() - started
    result = json.loads((tmp_path / "result.json").read_text())
    ratio = result["total_input_tokens"] / sum(each.prompt_tokens for each in REQUESTS)
    print(f"Prompts {ratio:.2f}x as long; {seconds - result['duration']:.0f} s beside the load")
    assert result["completed"] == 32 and ratio > 1.1
