"""Names that people bring from CANN, PyTorch or another op kind."""

import pytest

import tilefwk
from support.template_contract import make_template
from tilefwk.base.errors import InputError
from tilefwk.kinds.pinning import pinned_tiling

MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 512, "n": 512, "k": 512}
ADD = {"kind": "vector", "op": "Add", "dtype": "fp16", "inputs": [[6400, 128], [128]]}
LENGTHS = {"q_heads": 8, "head_dim": 128, "q_lens": 512, "kv_lens": 512}
ATTENTION = {"kind": "attention", **LENGTHS}
INDEXER = {"kind": "sparse_indexer_grad", "topk": 512, **LENGTHS}


@pytest.mark.parametrize("fields", [MATMUL, ADD, ATTENTION, INDEXER])
def test_every_kind_takes_its_block_count_by_either_name(fields):
    template = make_template(fields)
    tiling = pinned_tiling(template, {"block_dim": 4})
    assert tiling == pinned_tiling(template, {"cores": 4})
    assert template.launch(tiling).block_dim == 4
    with pytest.raises(InputError, match="given twice"):
        pinned_tiling(template, {"block_dim": 4, "cores": 8})


def test_a_pin_may_use_the_names_of_the_vendors_struct():
    template = make_template(MATMUL)
    assert template.describe(pinned_tiling(template, {"baseM": 48}))["base_m"] == 48


def test_every_block_of_a_second_wave_gets_work():
    template = make_template(ADD)
    assert template.describe(pinned_tiling(template, {"block_dim": 100}))["tile_rows"] == 64


@pytest.mark.parametrize("fields", [ATTENTION, INDEXER])
@pytest.mark.parametrize(("name", "number"), [("defaultMask", 0), ("Right-Down Causal", 3)])
def test_both_kinds_know_the_same_mask_names(fields, name, number):
    assert tilefwk.make_op(**fields, sparse_mode=name).sparse_mode == number


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        (ATTENTION | {"block_size": 128}, "did you mean page_size?"),
        (ATTENTION | {"causal": True}, "did you mean sparse_mode?"),
        (ADD | {"op": "Softmax", "dim": 0}, "did you mean axis?"),
        (ADD | {"op": "RmsNorm", "epsilon": 1e-6}, "changes no tiling"),
        (ADD | {"inputs": [64, 128]}, "a list, in square brackets"),
    ],
)
def test_a_foreign_key_gets_the_right_advice(fields, fix):
    with pytest.raises(InputError) as caught:
        tilefwk.make_op(**fields)
    assert fix in caught.value.fix


def test_a_graph_splits_and_multiplies_under_other_names():
    nodes = [
        {"name": "halves", "op": "Chunk", "inputs": ["x"]},
        {"name": "y", "op": "mat_mul", "inputs": ["halves", "halves:1"]},
    ]
    graph = {"kind": "graph", "inputs": {"x": {"shape": [64, 128], "dtype": "fp16"}}}
    (output,) = tilefwk.make_op(**graph, nodes=nodes, outputs=["y"]).dataflow.outputs
    assert output.tensor.shape == (64, 64)
    with pytest.raises(InputError, match="for a constant, use Muls"):
        tilefwk.make_op(**graph, nodes=[nodes[1] | {"inputs": ["x", 0.5]}], outputs=["y"])
