"""Reading a serve script, resolving its settings, and writing it back."""

import json
import random
import shlex
import shutil
import subprocess

import pytest

import tilefwk
from support.reference import shared
from support.scripts import EXPERTS, QWEN, resolved, write_script
from tilefwk.base.errors import InputError
from tilefwk.workload.server.command import read_command
from tilefwk.workload.server.releases import choose_release
from tilefwk.workload.server.rewriting import script_with
from tilefwk.workload.server.script import open_script

CAUSES = {"08": "CARDS_PER_REPLICA is unset", "09": "64 query heads", "10": "has no experts"}
DRAFTS = """-sc '{"method": "ngram", "num_speculative_tokens": 2}'"""


@pytest.mark.parametrize("release", ["0.23", "0.35"])
def test_the_reference_commands(release):
    folder = shared("cases/commands")
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        if "refused" in expected:
            with pytest.raises(InputError, match=f"{name}, line .*{CAUSES[name[:2]]}"):
                tilefwk.load(folder / name, "910B3", release=release)
        else:
            server = open_script(folder / name, "910B3", {"release": release}).resolve().server
            assert {key: getattr(server, key) for key in expected} == expected, name


def test_settings_and_capture_sizes_equal_the_releases_own(tmp_path):
    lines = shared("vectors/capture_size_vectors.jsonl").read_text().splitlines()
    for expected in map(json.loads, lines):
        flags, soc = shlex.join(expected.pop("arguments")), expected.pop("soc")
        server = resolved(tmp_path, flags, soc=soc, release=expected["release"]).server.to_json()
        assert {key: server[key] for key in expected} == expected, flags
    assert len(lines) == 160


FORMS = [
    "if test -d .; then\n  N=12\n  vllm serve ./model -tp 4 --max-num-seqs $N\nfi",
    'A=(-tp 4); A+=(--max-num-seqs "12")\nvllm serve ./model "${A[@]}"',
    'A="-tp 4 --max-num-seqs 12"\nvllm serve ./model $A "$@"',
    'go() {\n  local n=$1\n  vllm serve ./model -tp 4 --max-num-seqs "$n"\n}\ngo 12',
    "vllm serve ./model -tp ${1:-4} --max-num-seqs $(( (2 + 4) * ${TWO:=2} ))",
    'if [ -z "$N" ]; then N=12; else N=3; fi\nvllm serve ./model -tp 4 --max-num-seqs $N',
    'M=b\nif [ $M = a ]; then N=1; elif [ "$M" = b ]; then N=12; else N=2; fi\n'
    "vllm serve ./model -tp 4 --max-num-seqs $N",
    'N=12\n[ -n "$FAST" ] && N=64\nvllm serve ./model -tp 4 --max-num-seqs $N',
    "vllm serve ./model -tp 4 > log 2>&1 --max-num-seqs 12",
    "vllm serve ./model \\\n  -tp 4 `# all cards` \\\n  --max-num-seqs 12",
    'cd "$(dirname "$0")" && exec vllm serve ./model -tp 4 --max-num-seqs 12',
    'CMD="vllm serve ./model -tp 4 --max-num-seqs 12"\necho vllm serve starts\neval "$CMD"',
    "bash -c 'vllm serve ./model -tp 4 --max-num-seqs 12'",
    "N=12; vllm serve ./model -tp 4 --max-num-seqs $N "
    '-cc "{\n \\"a\\": $N,\n \\"b\\": \\"${N}\\"}"',
    "for port in 1 2; do vllm serve ./model -tp 4 --max-num-seqs 12 --port $port; done",
    "vllm serve ./model -tp 4 --max-num-seqs 12 ${UNSET:+--enforce-eager} --x a\\ b ''",
    "vllm serve ./model -tp 4 \\\n  --max-num-seqs 12 \\\n",
    """C="$(\n printf \\\n '{"a":"%s","b":%d}\\n' "x y" 3\n)"\n"""
    'vllm serve ./model -cc "$C" $(printf "%s 4" -tp) --max-num-seqs 12',
]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("text", FORMS)
def test_the_words_are_those_that_bash_passes(tmp_path, text):
    stand_in = tmp_path / "vllm"
    stand_in.write_text(
        f"#!/bin/sh\n[ -e {tmp_path}/words ] || printf '%s\\0' \"$@\" > {tmp_path}/words"
    )
    stand_in.chmod(0o755)
    found = resolved(tmp_path, text)
    assert not (tmp_path / "words").exists()
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    subprocess.run(["bash", "serve.sh"], cwd=tmp_path, env=environment, check=True)
    words = [word.text for word in found.command.launch.words[found.command.program + 1 :]]
    assert words == (tmp_path / "words").read_text().split("\0")[:-1]
    assert (found.server.tensor_parallel, found.server.max_num_seqs) == (4, 12)


def test_nothing_is_run_and_unknown_values_matter_only_in_settings(tmp_path):
    text = f"""touch {tmp_path}/ran
        IP=$(touch {tmp_path}/ran)
        vllm serve ./model --host $IP --port $2 -tp 4 $MORE \\
          --kv-transfer-config '{{"kv_role": "kv_consumer", "kv_port": '$PORT'}}'"""
    found = resolved(tmp_path, text)
    assert (found.server.kv_role, found.command.unread) == (
        "consumer",
        ("the variable MORE is unset",),
    )
    assert not (tmp_path / "ran").exists()


def test_a_backslash_may_end_the_file(tmp_path):
    assert resolved(tmp_path, "vllm serve ./model -tp 4 \\").server.tensor_parallel == 4


def test_a_manuals_placeholders_swallow_no_flag(tmp_path):
    text = "--host <host_ip> \\\n --port <port> \\\n -tp 4 --x=<y> --max-num-seqs 12"
    server = resolved(tmp_path, text).server
    assert (server.tensor_parallel, server.max_num_seqs) == (4, 12)


@pytest.mark.parametrize("flags", ["", "-ep"])
def test_ranks_that_share_a_prompt_share_the_experts(tmp_path, flags):
    by_data, by_prompt = (resolved(tmp_path, f"-{x} 4 {flags}", EXPERTS) for x in ("dp", "pcp"))
    assert by_prompt.pool.size_bytes == 4 * by_data.pool.size_bytes


@pytest.mark.parametrize("release", ["0.23", "0.35"])
def test_the_settings_of_a_model_that_cannot_be_read_are_checked(tmp_path, release):
    flags = "-tp 3 -ep -dcp 3 --block-size 32 --max-num-seqs 12 --spec-method mtp --enforce-eager"
    path = write_script(tmp_path, flags, {"model_type": "novel", "d_model": 512})
    workload = tilefwk.load(path, "910_9392", release=release)
    eager, _ = workload.server.findings  # the other is about the collectives
    assert (workload.ops, workload.server.run, workload.server.kv_pool_tokens) == ((), None, None)
    assert "eager mode" in eager.action
    assert "d_model: tilefwk knows neither the family 'novel'" in workload.skipped[0].reason


def test_variables_come_from_the_environment_and_from_sourced_files(tmp_path, monkeypatch):
    monkeypatch.setenv("CARDS", "4")
    (tmp_path / "site.env").write_text("SEATS=12\n")
    text = "source site.env\nvllm serve ./model --tensor-par $CARDS --max-num-seq $SEATS"
    server = resolved(tmp_path, text).server
    assert (server.tensor_parallel, server.max_num_seqs) == (4, 12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-tp $2", r"line 1: the variable \$2 is unset, so --tensor-parallel-size has no value"),
        ("-tp $(nproc)", r"\$\(nproc\) on line 1 would have to be run"),
        ("-tp $((CARDS / 2))", "CARDS is unset"),
        ('N=4\nif [ "$A" = 1 ]; then N=8; fi\nvllm serve ./model -tp $N', "condition on line 2"),
        ("vllm serve ./model -tp 4\nvllm serve ./model -tp 8", "two different .* lines 1 and 2"),
        ("case $1 in a) N=4;; b) N=8;; esac\nvllm serve ./model -tp $N", "condition on line 1"),
        ("#!/bin/sh\n# vllm serve ./model", "starts no `vllm serve`"),
        ('-tp 4 -cc \'{"a": 1}', "line 1: this is not valid shell"),
        ('-tp 4 -cc {"cudagraph_mode":"FULL"}', "put single quotes around it"),
        ("-tp 4 \\ \n --max-num-seqs 3", "blank after the backslash"),
        ("-tp 4 \u2013max-num-seqs 3", "plain dash"),
        ("-tp 4 --max-num 3", "short for several flags"),
        ("-tp <cards> --port 1", "<cards> on line 1 is a placeholder, so --tensor-parallel-size"),
        ("-tp $(printf %x 16)", "would have to be run"),
        ("--port 1\n  -tp 4\n  --max-num-seqs 3 -tp 4", "61.0 GiB.* from line 3 on, which are cut"),
        ("-tp four", "cannot be 'four'"),
        ("-tp 4 --max-num-seqs", "has no value"),
        ("-tp 4 --enforce-eager true", "stray word 'true'"),
        ("vllm serve Qwen/Absent", "neither a folder here nor in a local cache; pass --model"),
        ("f() { f; }; f; vllm serve ./model", "nests too deep"),
        ("A=x\n" + "A=$A$A\n" * 40 + "vllm serve ./model", "grows too long"),
        ("-tp 4 --max-num-seqs 64 --max-num-batched-tokens 32", "below the 64"),
        ("-tp 4 --max-num-batched-tokens 4K --no-enable-chunked-prefill", "tokens 40960"),
        ("-tp 4 --max-model-len 64k", "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1"),
        ("-tp 4 --cudagraph-capture-sizes 1 8 --max-cudagraph-capture-size 16", "not the list's"),
        ("-tp 4 --cudagraph-capture-sizes 1 -cc.cudagraph_capture_sizes+ 2", "both given"),
        ("-tp 4 -cc.cudagraph_mode=FULL_DECODE", "did you mean FULL_DECODE_ONLY"),
        ("-tp 4 -dcp 2", "more tensor-parallel ranks than the 8 KV heads"),
        (f"-tp 4 --max-num-seqs 1 {DRAFTS}", "--cudagraph-capture-sizes 3"),
        ("VLLM_ASCEND_ENABLE_FLASHCOMM1=1 vllm serve ./model", "size above 1"),
        (f"-tp 4 --additional-config.enable_flashcomm1 true {DRAFTS}", "multiple of 4 .* of 3"),
        ("export ASCEND_LAUNCH_BLOCKING=1\nvllm serve ./model -tp 4", "unset ASCEND_LAUNCH"),
        ("-tp 1", "the weights take 61.0 GiB"),
        ("-tp 2 --gpu-memory-utilization 0.55", "cannot hold one request"),
        ("-tp 4 --gpu-memory-utilization 90", "such as 0.92"),
    ],
)
def test_refusals_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"serve.sh.*{message}"):
        resolved(tmp_path, text)


def test_what_only_one_release_refuses(tmp_path):
    unknown_key = """-tp 4 --additional-config '{"weight_nz_mod": 2}'"""
    assert resolved(tmp_path, unknown_key, release="0.23").server.switches["weight_nz_mode"] == 1
    with pytest.raises(InputError, match="did you mean weight_nz_mode"):
        resolved(tmp_path, unknown_key, release="0.35")
    one_request = resolved(tmp_path, f"-tp 4 --max-num-seqs 1 {DRAFTS}", release="0.35")
    assert one_request.server.largest_captured_batch == 1
    with pytest.raises(InputError, match="FlashComm 1 needs expert parallelism"):
        resolved(tmp_path, "-tp 4 --additional-config.enable_flashcomm1=true", EXPERTS)


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("-O0", "graph_mode", "NONE"),
        ("-O 1", "graph_mode", "PIECEWISE"),
        ("--additional-config.xlite_graph_config.enabled true", "graph_mode", "FULL_DECODE_ONLY"),
        ("--performance-mode throughput", "max_num_seqs", 512),
        ("--performance-mode interactivity --max-num-seqs 5", "capture_sizes", (1, 2, 3, 4, 5)),
        ("--additional-config.enable_flashcomm1 1 --max-num-seqs 16", "capture_sizes", (4, 8, 16)),
        ("--no-enable-chunked-prefill --max-model-len 8K", "max_num_batched_tokens", 8192),
        ("--spec-method ngram --spec-tokens 3", "draft_tokens", 3),
        (DRAFTS, "async_scheduling", False),
        ("--num-gpu-blocks-override 1000", "kv_pool_tokens", 128_000),
        (
            """--hf-overrides '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0,
            "original_max_position_embeddings": 32768}}'""",
            "max_model_len",
            131_072,
        ),
    ],
)
def test_settings_beyond_the_vectors(tmp_path, flags, field, value):
    assert getattr(resolved(tmp_path, f"-tp 4 {flags}").server, field) == value


def test_the_pool_is_near_the_reference_prototypes(tmp_path):
    found = resolved(tmp_path, "-tp 4 -q ascend --gpu-memory-utilization 0.9")
    assert found.server.kv_pool_tokens == pytest.approx(747_264, rel=0.01)


def test_a_release_that_was_not_run_takes_the_nearest_rules(monkeypatch):
    assert (choose_release().name, choose_release("v0.27.1rc1").rules.release) == ("0.23", "0.23")
    assert "those of the nearest release, 0.35" in choose_release("0.30").warning
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.35.0rc1")
    assert (choose_release().name, choose_release().origin) == ("0.35", "installed here")


@pytest.mark.parametrize(
    ("variable", "folder"),
    [
        ("HF_HOME", "hub/models--Qwen--Qwen3.5/snapshots/abc"),
        ("HF_HUB_CACHE", "models--Qwen--Qwen3.5/snapshots/abc"),
        ("MODELSCOPE_CACHE", "models/Qwen/Qwen3___5"),
        ("HOME", ".cache/modelscope/hub/models/Qwen/Qwen3.5"),
    ],
)
def test_the_config_comes_from_a_local_cache(tmp_path, monkeypatch, variable, folder):
    (tmp_path / folder).mkdir(parents=True)
    (tmp_path / folder / "config.json").write_text(json.dumps(QWEN))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    path = write_script(tmp_path, f"export {variable}={tmp_path}\nvllm serve Qwen/Qwen3.5 -tp 4")
    assert open_script(path, "910B3", {}).config_path.parent == tmp_path / folder
    given = open_script(path, "910B3", {"model": tmp_path / "model"})
    assert given.config_path.parent == tmp_path / "model"


SCRIPT = """#!/bin/bash
# Our server \u670d\u52a1
export HCCL_OP_EXPANSION_MODE="AI_CPU"  # why not
N=12
nohup vllm serve ./model \\
    -tp 4 \\
    --max_num_seqs $N \\
    --enforce-eager \\
    -cc.cudagraph_mode=FULL \\
    --port $PORT > log 2>&1 &
"""


def test_a_script_is_written_back_with_only_the_changes(tmp_path):
    changes = {
        "max-num-seqs": 16,
        "enforce-eager": None,
        "max-num-batched-tokens": "4K",
        "compilation-config.cudagraph_capture_sizes": [1, 16],
        "HCCL_OP_EXPANSION_MODE": "AIV",
        "TASK_QUEUE_ENABLE": "a b",
    }
    joined = """'{"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 16]}'"""
    expected = (
        SCRIPT.replace('"AI_CPU"', "AIV")
        .replace("nohup", "nohup env TASK_QUEUE_ENABLE='a b'")
        .replace("$N \\\n    --enforce-eager", "16")
        .replace("-cc.cudagraph_mode=FULL", f"--compilation-config {joined}")
        .replace("$PORT", "$PORT \\\n    --max-num-batched-tokens 4K")
    )
    assert script_with(read_command(write_script(tmp_path, SCRIPT)), changes) == expected


def test_any_written_script_resolves_as_its_changes_do(tmp_path):
    choices = {
        "max-num-seqs": [7, 64],
        "tensor-parallel-size": [8],
        "enforce-eager": [True, False, None],
        "compilation-config.cudagraph_mode": ["PIECEWISE", None],
        "cudagraph-capture-sizes": [[1, 5]],
        "additional-config.weight_nz_mode": [2],
        "HCCL_OP_EXPANSION_MODE": ["AIV", None],
    }
    generator, written = random.Random(0), 0
    for text in [SCRIPT, *FORMS] * 3:
        script = open_script(write_script(tmp_path, text), "910B3", {})
        changes = {
            name: generator.choice(choices[name]) for name in generator.sample([*choices], 3)
        }
        if "eval" in text or "bash -c" in text:
            with pytest.raises(InputError, match="cannot be changed in this script's text"):
                script_with(script.command, changes | {"max-num-seqs": 7})
            continue
        again = resolved(tmp_path, script_with(script.command, changes))
        assert again.server == script.resolve(changes).server, (text, changes)
        written += again.server != script.resolve().server
    assert written > 30
