"""`tune-server` as a user runs it, on a stand-in for vLLM that starts at once."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from support import cli
from support.dashboard import client_of
from support.reference import ROOT
from support.scripts import QWEN, write_script, write_traffic
from support.vllm_engine import record
from tilefwk.storage.database import Database
from tilefwk.storage.recordings import read_servers
from tilefwk.workload.server.shell import wrapping_line

SCRIPT = """#!/bin/bash
cd "$(dirname "${BASH_SOURCE[0]}")"
export VLLM_API_KEY=known VLLM_SERVER_DEV_MODE=1 TILEFWK_RECORD=1
# Tuned by hand.
nohup vllm serve ./model --host 0.0.0.0 --port 8000 --api-key known \\
    --max-num-seqs 1 > server.log 2>&1 &
"""
NPU_SMI = """#!/bin/sh
[ "$2" = -m ] && printf 'NPU ID  Chip ID  Chip Logic ID  Chip Name\\n4 0 0 Ascend 910B4\\n5 0 1 Ascend 910B4\\n' && exit
echo '| NPU   Name  | Health | Power(W) |
| 4     910B4 | OK     | 90.1     |
| NPU     Chip | Process id | Process name | Process memory(MB) |
| No running processes found in NPU 4                           |
| 5       0    | 4242       | python       | 30000              |'
"""  # noqa: E501


class Machine:
    def __init__(self, folder):
        self.folder, self.script = (
            folder,
            write_script(folder, SCRIPT, QWEN | {"num_hidden_layers": 2}),
        )
        self.traffic = write_traffic(folder, [(20 + at, 3) for at in range(16)])
        quick = ROOT / "tests/support/quick_vllm.py"
        self.install("vllm", f'#!/bin/sh\nexec {sys.executable} -S {quick} "$@"\n')

    def install(self, name, text):
        (path := self.folder / "bin" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def words(self, *options):
        load = "--traffic", self.traffic, "--clients", 8
        return ["tune-server", self.script, *load, "--direct", *options]

    def tune(self, *options):
        return cli.run_json(*self.words(*options))

    def refusal(self, *options, code=2):
        said = cli.run(*self.words(*options), code=code).stderr
        assert not self.starts
        return cli.only_line(said)

    @property
    def starts(self):
        path = self.folder / "starts"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def survivors(self):
        return [pid for start in self.starts for pid in start["pids"] if psutil.pid_exists(pid)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("STARTS", str(tmp_path / "starts"))
    monkeypatch.setenv("STEP_MS", "40")  # sleep, so that a loaded machine hides no gain
    found = Machine(tmp_path)
    yield found
    assert not found.survivors


def results_of(found):
    return {each["settings"]: each["result"] for each in found["trials"]}


def test_a_gain_is_confirmed_written_explained_and_never_sought_twice(machine, tmp_path):
    (tmp_path / "server.log").write_text("yesterday")
    machine.script.chmod(0o700)
    # 1 is the script itself, and 4,096 requests need more than the default 2,048 tokens.
    options = "--vary", "--max_num_seqs=1,8,4096", "-o", tmp_path / "tuned.sh"
    done = cli.run(*machine.words(*options, "--json"))
    found = json.loads(done.stdout)
    assert done.stderr.startswith("Up to 16 starts on the CPU") and "minutes" in done.stderr
    assert found["settings"] == {"max-num-seqs": 8} and found["is_confirmed"]
    assert found["gain"] > 1.5 and found["worth"] == {"max-num-seqs": found["gain"]}
    assert (found["timing"], found["measured_on"], found["agreement"]) == ("measured", "cpu", 1)
    assert list(results_of(found)) == ["the script as it is", "--max-num-seqs 8"]
    assert "max-num-seqs=4096 alone gets no start" in found["warnings"][1]
    assert found["starts"] == len(machine.starts) >= 6
    assert (tmp_path / "tuned.sh").read_text() == SCRIPT.replace("seqs 1", "seqs 8")
    assert (tmp_path / "tuned.sh").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "server.log").read_text() == "yesterday"

    keys = {start["environment"]["VLLM_API_KEY"] for start in machine.starts}
    assert len(keys) == len(machine.starts) and min(map(len, keys)) > 40
    for start in machine.starts:
        assert start["port"] != 8000 and start["folder"] == str(tmp_path)
        assert not {"--api-key", *keys} & {*start["words"]}
        assert not {"VLLM_SERVER_DEV_MODE", "TILEFWK_RECORD"} & start["environment"].keys()

    machine.script.write_text(SCRIPT.replace("# Tuned by hand.", "").replace("8000", "8001"))
    assert machine.tune(*options) == found | {"starts": 0}
    assert "Confirmed: " in cli.run(*machine.words(*options)).stdout
    explained = cli.run_json("explain", found["hash"])
    assert (explained["route"], explained["gain"]) == ("settings", found["gain"])
    assert [each["tiling"] for each in explained["configs"]] == [{}, {"max-num-seqs": 8}]
    assert "the CPU's" in cli.run("explain", found["hash"]).stdout

    for page in ("/runs/1", f"/kernels/{found['hash']}"):
        assert "on the CPU" in client_of().get(page).text
    assert "measured on the CPU" in client_of().get("/").text
    (verdict,) = cli.run_json("explain", machine.script)["server"]["measured"]
    assert all(each in verdict for each in ("the CPU", found["hash"], "--max-num-seqs 8"))
    assert found["hash"] in cli.run("explain", machine.script).stdout
    assert not cli.run_json("explain", tmp_path / "tuned.sh")["server"]["measured"]

    cli.run("cache", "verify")
    cli.run("cache", "export", tmp_path / "bundle")
    elsewhere = {"TILEFWK_HOME": str(tmp_path / "other")}
    cli.run("cache", "import", tmp_path / "bundle", env=elsewhere)
    assert cli.run_json(*machine.words(*options), env=elsewhere) == found | {"starts": 0}
    assert len(machine.starts) == found["starts"]


def test_each_way_to_fail_puts_a_candidate_out_with_its_cause(machine):
    causes = {
        "start": "failed to start: ValueError: no such backend",
        "memory": "failed to start, out of memory: RuntimeError: NPU out of memory.",
        "never-ready": "was not ready after the 8 s of --timeout",
        "hang": "hung, with no token for 8 s",
        "die": "RuntimeError: ACL stream synchronize failed",
        "request": "failed a request (HTTP 500",
        "stream": "EngineCore had an issue",
        "short": "failed a request (it gave 2 of 3 tokens)",
        "collapse": "wrong result: only 0% of its answers agree",
    }
    machine.script.write_text(SCRIPT.replace("seqs 1", "seqs 8"))
    options = "--vary", f"FAULT={','.join(causes)}", "--timeout", 8, "--starts", 24
    found = machine.tune(*options)
    assert found["settings"] == {} and found["gain"] == 1 and not found["is_confirmed"]
    for fault, cause in causes.items():
        result = results_of(found)[f"export FAULT={fault}"]
        assert result.startswith("out: ") and cause in result
    assert machine.tune(*options)["starts"] == 0


def test_fast_wrong_answers_lose_and_rounding_does_not(machine):
    machine.script.write_text(
        SCRIPT.replace("seqs 1", "seqs 8").replace("# T", "export STEP_MS=200 #")
    )
    found = machine.tune("--vary", "STEP_MS=1", "--vary", "FAULT=rounding,collapse")
    assert found["settings"]["STEP_MS"] == 1 and found["settings"].get("FAULT") != "collapse"
    fast = {
        each["settings"].partition("; export STEP_MS=1")[0]: each
        for each in found["trials"]
        if "STEP_MS" in each["settings"]
    }
    assert fast["export FAULT=collapse"]["result"].startswith("out: wrong result")
    assert 0.25 < fast["export FAULT=rounding"]["agreement"] < 1


def test_a_losing_replay_is_cut_short(machine):
    machine.script.write_text(SCRIPT.replace("seqs 1", "seqs 8"))
    machine.traffic = write_traffic(machine.folder, [(20 + at, 2) for at in range(64)])
    found = machine.tune("--vary", "max-num-seqs=1")
    assert results_of(found) == {"the script as it is": "winner", "--max-num-seqs 1": "cut short"}
    assert found["starts"] == 2


def test_a_killed_tune_leaves_no_process_and_loses_no_run(machine):
    words = machine.words("--vary", "FAULT=stubborn")
    tune = subprocess.Popen([cli.TILEFWK, *map(str, words)], stderr=subprocess.DEVNULL)
    while len(machine.starts) < 2 and tune.poll() is None:
        time.sleep(0.05)
    assert machine.survivors
    tune.kill()
    tune.wait()
    folder = Path(machine.starts[-1]["environment"]["PYTHONPATH"].split(":")[-1])
    deadline = time.monotonic() + 60
    while (machine.survivors or folder.exists()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not machine.survivors and not folder.exists()

    said = cli.run(*machine.words("--vary", "FAULT=start")).stderr
    assert "Start 1, export FAULT=start" in said  # the script's own run was kept


def test_a_script_that_fails_as_it_is_ends_the_tune_with_its_log(machine):
    machine.script.write_text(SCRIPT.replace("# T", "export FAULT=memory #"))
    said = cli.run(*machine.words(), code=1).stderr.splitlines()[-1]
    assert "the script as it is failed to start, out of memory" in said
    assert "See root cause" in Path(said.rpartition(" ")[2]).read_text()
    assert len(machine.starts) == 1


@pytest.mark.parametrize(
    "serve",
    [
        "vllm serve ./model < /dev/null > server.log 2>&1 &",
        "while true; do vllm serve ./model 2>&1 | tee server.log; echo > server.pid; done",
        "start() { exec vllm serve ./model || echo > server.pid; }\nstart",
    ],
)
def test_nothing_after_the_serve_command_runs_and_the_rest_is_announced(machine, serve):
    machine.script.write_text(f"touch before\n{serve}\necho $! > server.pid\n")
    for name in ("server.log", "server.pid"):
        (machine.folder / name).write_text("the real one's")
    said = cli.run(*machine.words("--vary", "FAULT=start")).stderr
    assert "Each start first runs the script's touch (line 1)." in said
    assert (machine.folder / "before").exists() and len(machine.starts) == 2
    for name in ("server.log", "server.pid"):
        assert (machine.folder / name).read_text() == "the real one's"


def test_busy_devices_are_refused_and_free_ones_are_used(machine):
    machine.install("npu-smi", NPU_SMI)
    machine.script.write_text(SCRIPT.replace("--port", "-tp 2 --port"))
    assert "device 1 is in use by process 4242" in machine.refusal(code=1)
    machine.script.write_text(SCRIPT.replace("seqs 1", "seqs 8"))
    found = machine.tune("--vary", "FAULT=start")
    assert (found["measured_on"], found["soc"]) == ("910B4", "Ascend910B4")
    assert "CPU" not in str(found["notes"])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("docker run image vllm serve ./model", "starts a container; install tilefwk-runtime"),
        ("sudo vllm serve ./model", "under sudo"),
        ("vllm serve ./model --nnodes 2", "several nodes"),
        ("vllm serve ./model -dp 2 --data-parallel-size-local 1", "several nodes"),
        ("vllm serve ./model --distributed-executor-backend ray", "several nodes"),
        ("for p in 1 2; do vllm serve ./model --port $p & done", "several servers"),
        ("set -e\npkill -f no-such-name\nvllm serve ./model", "line 2: the script ends other"),
        ("OLD=$(cat no.pid)\nkill -9 $OLD\nvllm serve ./model", "line 2: the script ends other"),
        ("set -e\nbash stop.sh\nvllm serve ./model", "line 2: the script ends other"),
        ("set -e\n. ./stop.sh\nvllm serve ./model", "line 2: the script ends other"),
        ("bash -c 'vllm serve ./model'", "outside `bash -c`"),
        ("set -e\nexec > real.log 2>&1\nvllm serve ./model", "line 2: at every start"),
        ("set -e\nrm -f real.log\nvllm serve ./model", "line 2: the script removes"),
        ("mv real.log old.log\nvllm serve ./model", "line 1: the script removes"),
        ("exec > >(tee real.log)\nvllm serve ./model", "line 1: at every start"),
        ("{\nvllm serve ./model\n} > real.log", "line 1: at every start"),
        ("main() { vllm serve ./model; }\nmain | tee real.log", "line 2: at every start"),
        ("a() { vllm serve ./model; }\nb() { a; }\nb &\necho $! > pid", "line 3: at every start"),
        ("(vllm serve ./model) &\necho $! > pid", "line 1: at every start"),
    ],
)
def test_a_script_that_cannot_be_confined_is_refused(machine, text, said):
    machine.script.write_text(text)
    (machine.folder / "stop.sh").write_text("pkill -f no-such-name\n")
    assert said in machine.refusal()


@pytest.mark.parametrize(
    "text",
    [
        "nohup vllm serve m > log 2>&1 &\necho $! > pid",
        "cd . && vllm serve m 2>&1 | tee log &",
        "exec vllm serve m > log",
        "exec 2>&1\nexec >> log\nvllm serve m",
        "say() { echo hi; }\nsay > note\nmain() { vllm serve m > log & }\nmain",
    ],
)
def test_a_redirection_that_a_start_never_reaches_is_no_fault(text):
    at = text.index("vllm")
    assert wrapping_line(text, SimpleNamespace(span=(at, at + 4))) == 0


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (("--vary", "max-num-seqs"), "--vary: 'max-num-seqs' is not a setting with values"),
        (("--vary", "host=127.0.0.2"), "host is no setting to tune"),
        (("--vary", "x=[1,"), "is not JSON"),
        (("--starts", 3), "--starts: 3 is not allowed"),
        (("--max-tpot", 0), "--max-tpot: 0.0 is not allowed"),
        (("-o", "missing/tuned.sh"), "cannot go there"),
    ],
)
def test_a_bad_option_is_refused_before_any_start(machine, options, said):
    assert said in machine.refusal(*options)


def test_a_schedule_replays_the_recorded_traffic_within_its_budget(machine, monkeypatch):
    monkeypatch.setenv("STEP_MS", "0")
    record(monkeypatch, 300)
    with Database(read_only=True) as database:
        (server,) = read_servers(database)
    machine.script.write_text(SCRIPT.replace("--port", f"--served-model-name {server.name} --port"))
    add = "schedule", "add", "night", "server", machine.script, "--every", "1d", "--replace"
    add += "--vary", "FAULT=start", "--requests", 8
    cli.run(*add, "--budget", "0s")
    assert "budget ended" in cli.run("schedule", "run", "night", "--direct", code=1).stderr
    assert not machine.starts
    cli.run(*add)
    summary = cli.run_json("schedule", "run", "night", "--direct")
    assert "No gain was confirmed" in summary["headline"] and "Starts: 2." in summary["headline"]
    assert "no such backend" in summary["rows"][1]["result"]
    assert "Starts: 0." in cli.run("schedule", "run", "night", "--direct").stdout
