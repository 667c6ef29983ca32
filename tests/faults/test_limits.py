"""Just past each limit, the real command refuses quickly and in little memory."""

import json
import resource
from pathlib import Path

import pytest

from support.cli import ADD, ATTENTION, GRAPH, MATMUL, only_line, run_json, write_ops
from support.processes import started
from tilefwk.base import limits

ROOT = Path(__file__).parents[2]
MOST_BYTES, MOST_SECONDS = 500 * 10**6, 2
PROFILE_HEADER = "Name,Type,Duration(us),Input Shapes,Input Data Types,Output Shapes\n"
INDEXER = {"kind": "sparse_indexer_grad", "q_heads": 64, "topk": 2048, "kv_lens": 4096}
CUSTOM = {"kind": "custom", "op": "mine", "parameters": {"tile": [1, 2]}}
LONGEST = limits.MAX_SEQUENCE_TOKENS
LARGE_CHIP = """[version]\nSoC_version=Ascend910B2
[SoCInfo]\ncube_core_cnt=24\nvector_core_cnt=48\nl2_size=201326592
[AICoreSpec]\ncube_freq=1800\nub_size=67108864\nl1_size=524288
l0_a_size=65536\nl0_b_size=65536\nl0_c_size=131072"""


def workload(*ops, soc="910B2"):
    return json.dumps({"soc": soc, "ops": ops})


def chain(length, first):
    names = [first, *(f"n{index}" for index in range(length))]
    return [{"name": b, "op": "Exp", "inputs": [a]} for a, b in zip(names, names[1:], strict=False)]  # noqa: RUF007


def split_case(cores=8, height=128, **base):
    case = json.loads((ROOT / "examples" / "split.jsonl").read_text().splitlines()[0])
    case["base_info"] |= base
    case["split_param"]["m_base_size"] = height
    return json.dumps(case | {"core_num": cores})


def aliases(_):
    levels = [f"  a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(9)]
    return "\n".join(["anchors:", "  a0: &a0 [1]", *levels, "ops: *a9"])


# limit: the input, given the first value past it; a word of the refusal; the command
PAST = {
    "MAX_PROFILE_BYTES": (lambda n: (PROFILE_HEADER * 2, n), "MiB"),
    "MAX_WORKLOAD_BYTES": (lambda n: workload(MATMUL).ljust(n), "MiB"),
    "MAX_SCRIPT_BYTES": (lambda n: "vllm serve model".ljust(n), "MiB"),
    "MAX_SCRIPT_STEPS": (
        lambda n: f"for a in {'1 ' * 500}; do {'A=1; ' * (n // 1000 + 1)}done; vllm serve m",
        "too long",
    ),
    "MAX_WORKLOAD_VALUES": (lambda n: workload([1] * n), "values"),
    "MAX_LINE_CHARACTERS": (lambda n: PROFILE_HEADER + "x" * n, "characters"),
    "MAX_NESTING": (lambda n: "ops: " + "[" * n * 3000, "nest"),
    "MAX_YAML_ALIAS_NODES": (aliases, "aliases"),
    "MAX_OPS": (lambda n: workload(*(MATMUL | {"m": m} for m in range(n))), "ops"),
    "MAX_OPS in a log": (
        lambda n: (
            '{"soc": "910B2", "q_heads": 8, "head_dim": 128}\n'
            + "".join(f'{{"q_lens": 1, "kv_lens": [{each}]}}\n' for each in range(n))
        ),
        "ops",
    ),
    "MAX_OPS by merge keys": (
        lambda n: (
            f"soc: 910B2\nanchors: {{a: &a {json.dumps(MATMUL)}}}\nops:\n"
            + "".join(f"- {{<<: *a, m: {each}}}\n" for each in range(n))
        ),
        "ops",
    ),
    "MAX_COUNT": (lambda n: workload(MATMUL | {"count": n}), "count"),
    "MAX_RANK": (lambda n: workload(ADD | {"inputs": [[1] * n] * 2}), "inputs"),
    "MAX_ELEMENTS": (lambda n: workload(ADD | {"inputs": [[n // 2 + 1, 2]] * 2}), "elements"),
    "MAX_SEQUENCE_TOKENS": (lambda n: workload(ATTENTION | {"kv_lens": n}), "kv_lens"),
    "MAX_BATCH": (lambda n: workload(ATTENTION | {"q_lens": [1] * n}), "lengths"),
    "MAX_HEADS": (lambda n: workload(ATTENTION | {"q_heads": n}), "q_heads"),
    "MAX_ATTENTION_ROWS": (
        lambda _: workload(ATTENTION | {"q_lens": LONGEST, "kv_lens": 16, "batch": 32}),
        "rows of queries",
    ),
    "MAX_ATTENTION_SCORES": (
        lambda _: workload(
            ATTENTION | {"q_lens": LONGEST, "kv_lens": LONGEST, "q_heads": 64, "kv_heads": 64}
        ),
        "scores",
    ),
    "MAX_MATMUL_AXIS": (lambda n: workload(MATMUL | {"k": n}), ".k|, k"),
    "MAX_EXPERTS": (lambda n: workload(MATMUL | {"group_tokens": [1] * n}), "group_tokens"),
    "MAX_INDEXER_TOKENS": (lambda n: workload(INDEXER | {"q_lens": n}), "q_lens"),
    "MAX_VECTOR_INPUTS": (lambda n: workload(ADD | {"op": "AddN", "inputs": [[8]] * n}), "inputs"),
    "MAX_FUSED_NODES": (
        lambda n: workload(ADD | {"op": "Fused", "nodes": chain(n, 0), "outputs": ["n0"]}),
        "nodes",
    ),
    "MAX_BLOCKS": (lambda n: workload(ADD | {"tiling": {"block_dim": n}}), "blocks"),
    "MAX_GRAPH_NODES": (lambda n: workload(GRAPH | {"nodes": chain(n, "x")}), "nodes"),
    "MAX_GOLDEN_TILES": (
        lambda _: workload(
            ADD | {"op": "ReduceSum", "inputs": [[10**6] * 2], "axis": 1}, soc="large.ini"
        ),
        "Golden",
        "estimate --set=autofuse_att_algorithm=Golden",
    ),
    "MAX_CUSTOM_PARAMETERS": (
        lambda n: workload(CUSTOM | {"parameters": {f"p{each}": [1] for each in range(n)}}),
        "parameters",
    ),
    "MAX_CUSTOM_VALUES": (
        lambda n: workload(CUSTOM | {"parameters": {"tile": list(range(n))}}),
        "values",
    ),
    "MAX_FORMULA_CHARACTERS": (
        lambda n: workload(CUSTOM | {"constraints": ["tile < " + "1" * n]}),
        "characters",
    ),
    "MAX_FORMULA_BITS": (
        lambda n: workload(CUSTOM | {"constraints": [f"tile < {n} ** {n} ** {n}"]}),
        "too large|bits",
    ),
    "MAX_SPLIT_CORES": (split_case, "core_num", "split"),
    "MAX_SPLIT_ROW_HEIGHT": (lambda n: split_case(height=n), "m_base_size", "split"),
    "MAX_SPLIT_ROWS": (lambda n: split_case(height=1, s1_size=n), "rows", "split"),
    "MAX_SEARCH_TRIALS": (lambda _: workload(MATMUL), "trials", "tune --direct --trials={}"),
    "MAX_SEARCH_EVALUATIONS": (
        lambda _: workload(MATMUL),
        "evaluations",
        "tune --direct --evaluations={}",
    ),
    "MAX_WORKERS": (lambda _: workload(MATMUL), "workers", "tune --direct --workers={}"),
}


def refusal(*arguments):
    """The line, and the CPU seconds, which unlike the clock's do not depend on other tests."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with started(*arguments) as process:
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        _, stderr = process.communicate(timeout=120)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert process.returncode == 2, stderr
    return only_line(stderr), sum(after[:2]) - sum(before[:2])


@pytest.fixture(scope="module")
def start_up_seconds(tmp_path_factory):
    """Which without compiled bytecode, as in a fresh checkout, is seconds by itself."""
    return refusal("estimate", tmp_path_factory.mktemp("none") / "missing.yaml")[1]


@pytest.mark.parametrize("name", PAST)
def test_input_past_a_limit_is_refused_at_once(tmp_path, home, start_up_seconds, name):
    make, words, *command = PAST[name]
    (tmp_path / "large.ini").write_text(LARGE_CHIP)
    too_many = getattr(limits, name.split()[0]) + 1
    text, size = made if isinstance(made := make(too_many), tuple) else (made, None)
    with (path := tmp_path / "input").open("w") as file:
        file.write(text)
        file.truncate(size)  # sparse, so it takes no room
    line, seconds = refusal(*(command or ["estimate"])[0].format(too_many).split(), path)
    assert any(word in line.removeprefix(f"error: {path}") for word in words.split("|")), line
    assert len(line) < 600
    assert seconds - start_up_seconds < MOST_SECONDS
    assert not home.exists()


def test_a_million_token_context_estimates_tunes_and_replays(tmp_path):
    context = {"kv_lens": [2**20, 5], "q_heads": 32, "kv_heads": 8, "page_size": 128}
    path = write_ops(tmp_path, [ATTENTION | context | {"q_lens": [q, 1]} for q in (1, 2**20)])
    estimated = run_json("estimate", path)
    tuned = run_json("tune", path, "--direct", "--trials=0", "--evaluations=6")
    replayed = run_json("replay", path, "--strict", "--execute")
    assert replayed["time_us"] == tuned["time_us"] <= tuned["default_us"] == estimated["time_us"]
    assert {kernel["executed"] for kernel in replayed["kernels"]} == {"too large"}


def test_the_manual_gives_every_limit_with_its_value():
    rows = (ROOT / "docs" / "limits.md").read_text().splitlines()
    stated = {cells[1].strip(" `"): cells[2] for row in rows if len(cells := row.split("|")) > 3}
    for name, value in vars(limits).items():
        if name.isupper():
            assert stated.get(name, "").strip() == f"{value:,.0f}", f"docs/limits.md: {name}"
