"""Empty and absurd input gives a result or one line, in every command."""

import json
import math
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefwk
from support.cli import ADD, ATTENTION, GRAPH, MATMUL, only_line, run, write_ops
from tilefwk.cli.main import build_app

COMMANDS = [
    "estimate --json",
    "tune --direct --trials=0 --evaluations=6",
    "replay --execute --strict",
    "explain",
    "explain --kernel=0",
    "export --format=json",
    "export --format=csv",
    "cache verify",
]
INDEXER = {"kind": "sparse_indexer_grad", "q_heads": 8, "topk": 512, "q_lens": 4, "kv_lens": 600}
SMALL = ATTENTION | {"q_lens": [3, 1], "kv_lens": [40, 7]}


def vector(op, *inputs, **fields):
    return {"kind": "vector", "op": op, "dtype": "fp32", "inputs": inputs} | fields


def graph(rows=8, **changes):
    inputs = {"x": {"shape": [rows, 16], "dtype": "fp16"}, "w": {"shape": [16, 8], "dtype": "fp16"}}
    return GRAPH | {"inputs": inputs} | changes


EMPTY = {
    "no rows": vector("Add", [0, 8], [0, 8]),
    "no columns": vector("SoftmaxV2", [8, 0]),
    "sum of nothing": vector("ReduceSum", [8, 0], axis=1),
    "mean of nothing": vector("ReduceMean", [0]),
    "norm of no rows": vector("RmsNorm", [0, 8], [8]),
    "scalar": vector("Exp", []),
    "mean of a scalar": vector("ReduceMean", []),
    "sum of a scalar": vector("ReduceSum", []),
    "concat with an empty part": vector("ConcatD", [0, 8], [3, 8], axis=0),
    **{f"no {axis}": MATMUL | {axis: 0} for axis in ("m", "n", "k", "batch")},
    "no tokens for any expert": MATMUL | {"m": 0, "group_tokens": [0, 0]},
    "a request without queries": SMALL | {"q_lens": [0, 1]},
    "a request without keys": SMALL | {"kv_lens": [0, 7]},
    "no queries": SMALL | {"q_lens": 0},
    "no keys": SMALL | {"kv_lens": 0, "page_size": 128},
    "no tokens to train on": SMALL | {"q_lens": 0, "kv_lens": 0, "backward": True},
    "an indexer request without queries": INDEXER | {"layout": "TND", "q_lens": [0, 4]},
    "a graph without rows": graph(0),
    "no measured time": MATMUL | {"m": 1, "measured_us": 0, "name": "\0\n"},
}
CYCLE = [{"name": a, "op": "Add", "inputs": ["x", b]} for a, b in [("out", "b"), ("b", "out")]]
ABSURD = {
    "negative size": [vector("Exp", [-1, 8])],
    "negative length": [SMALL | {"kv_lens": [-5, 7]}],
    "huge size": [MATMUL | {"m": 10**400}],
    "NaN size": [MATMUL | {"m": math.nan}],
    "NaN time": [MATMUL | {"measured_us": math.nan}],
    "huge time": [MATMUL | {"measured_us": 1e308, "count": 1000}],
    "infinite count": [MATMUL | {"count": math.inf}],
    "NaN pin": [ADD | {"tiling": {"block_dim": math.nan}}],
    "cycle": [graph(nodes=CYCLE)],
    "self loop": [graph(nodes=[{"name": "out", "op": "Exp", "inputs": ["out"]}])],
    "no nodes": [graph(nodes=[], outputs=[])],
    "fused cycle": [ADD | {"op": "Fused", "nodes": CYCLE, "outputs": ["out"]}],
}


def call(command, path):
    """In this process, where anything but an InputError fails the test."""
    words = command.split() + [str(path)] * (not command.startswith("cache"))
    assert not build_app(words[0])(words, standalone_mode=False)


@pytest.mark.parametrize("name", EMPTY)
def test_an_empty_op_goes_through_every_command(tmp_path, capsys, name):
    path = write_ops(tmp_path, [EMPTY[name]])
    for command in COMMANDS:
        call(command, path)
    printed = capsys.readouterr().out
    assert "matches" in printed
    assert not {"nan", "inf", "nanx", "infx", "nan%", "inf%"} & set(printed.lower().split())


@pytest.mark.parametrize(
    "op",
    [
        {"kind": "attention", "q_heads": 1, "head_dim": 16, "q_lens": 400_000, "kv_lens": 400_000},
        MATMUL | {"m": 0, "k": 0, "n": 2**31 - 1, "batch": 2**31 - 1},
        MATMUL | {"m": 1, "k": 1, "n": 1, "batch": 2**23},
        vector("Exp", [4096, 4096], tiling={"tile_rows": 1, "tile_cols": 8}),
    ],
    ids=["scores", "huge but empty", "tiny products", "tiny tiles"],
)
def test_small_tensors_that_hold_endless_work_are_not_executed(tmp_path, op):
    (kernel,) = tilefwk.replay(tilefwk.load(write_ops(tmp_path, [op])), execute=True).kernels
    assert kernel.executed == "too large"


def test_an_empty_list_of_ops_goes_through_every_command(tmp_path, capsys):
    path = write_ops(tmp_path, [])
    call(COMMANDS[0], path)
    assert json.loads(capsys.readouterr().out)["kernels"] == []
    for command in COMMANDS[1:]:
        with suppress(tilefwk.InputError):
            call(command, path)


@pytest.mark.parametrize("name", ABSURD)
def test_absurd_input_is_refused_by_every_command(tmp_path, home, name):
    path = write_ops(tmp_path, ABSURD[name])
    for command in COMMANDS[:-1]:
        with pytest.raises(tilefwk.InputError, match=r"workload\.json.*; "):
            call(command, path)
    assert not home.exists()


def test_a_cycle_is_one_line_that_names_its_nodes(tmp_path):
    line = only_line(run("tune", write_ops(tmp_path, ABSURD["cycle"]), "--direct", code=2).stderr)
    assert ("cycle" in line, "out" in line) == (True, True)


def places(value, path=()):
    """The path to every number in an op."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places(inner, (*path, key))
    elif isinstance(value, int):
        yield path


BASES = [
    SMALL | {"prefix": 0, "page_size": 0, "head_dim_v": 128},
    SMALL | {"sparse_mode": 4, "pre_token": 8, "next_token": 0},
    MATMUL | {"batch": 1, "count": 1},
    vector("ReduceMean", [4, 8, 2], axis=1),
    vector("Mul", [4, 8], [8], tiling={"block_dim": 1, "tile_rows": 2}),
    INDEXER | {"cmp_ratio": 1, "batch": 1},
    graph(),
]
EXTREMES = [0, 1, -1, 2**16, 2**24, 2**31 - 1, 2**31, 2**36, 2**63, -(2**63), 0.5]


@settings(max_examples=80)
@given(st.sampled_from(BASES), st.data())
def test_any_number_at_an_extreme_is_refused_or_gives_sane_times(tmp_path, base, data):
    op = json.loads(json.dumps(base))
    for *outer, last in data.draw(
        st.lists(st.sampled_from(list(places(op))), min_size=1, max_size=2)
    ):
        holder = op
        for key in outer:
            holder = holder[key]
        holder[last] = data.draw(st.sampled_from(EXTREMES))
    with suppress(tilefwk.InputError):
        (kernel,) = tilefwk.estimate(tilefwk.load(write_ops(tmp_path, [op]))).kernels
        assert 0 <= kernel.bound_us <= kernel.time_us < math.inf
