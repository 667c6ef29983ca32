import json
import pickle
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.graphs import chain, graph_fields, graphs, make_graph, target
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_GRAPH_NODES
from tilefwk.kinds.graph.kernels import fuse, unfused
from tilefwk.kinds.graph.record import FUSION_SETTINGS
from tilefwk.kinds.registry import parse_op

QKV = {"q": [2, 5, 4, 64], "k": [2, 9, 2, 64], "v": [2, 9, 2, 64]}


def only_kernel(*arguments, **options):
    graph = make_graph(*arguments, **options)
    (kernel,) = unfused(graph, target()).kernels
    return kernel, graph.dataflow.outputs[0].tensor.shape


def test_names_spellings_and_unsorted_nodes_do_not_change_the_identity():
    one = make_graph("s = Add x y; out = ReduceSum s", out={"axis": -1})
    other = make_graph("b = reduce_sum a; a = add q p", outputs="b", b={"axis": [1]})
    assert one.identity() == other.identity()
    assert hash(one) == hash(other)


def test_wiring_shapes_attributes_and_outputs_change_the_identity():
    text = "s = Sub x y; t = Mul s x; out = ReduceSum t"
    variants = [
        graph_fields(text),
        graph_fields(text.replace("s x", "s y")),
        graph_fields(text.replace("Mul", "Add")),
        graph_fields(text, outputs="out t"),
        graph_fields(text, shapes={"y": [40]}),
        graph_fields(text, dtype="fp16"),
        graph_fields(text, out={"axis": 0}),
        graph_fields(text) | {"l2": "warm"},
    ]
    assert len({json.dumps(parse_op(each).identity()) for each in variants}) == len(variants)


@settings(max_examples=25)
@given(graphs())
def test_a_stored_identity_reads_back_and_fuses_alike(graph):
    again = parse_op(json.loads(json.dumps(graph.identity(), sort_keys=True)))
    assert again.identity() == graph.identity()
    one, other = fuse(graph, target()), fuse(again, target())
    assert [each.identity() for each in one.kernels] == [each.identity() for each in other.kernels]
    assert one.dependencies == other.dependencies
    assert pickle.loads(pickle.dumps(graph)) == graph


def test_fusion_settings_and_forcing_flags_are_hashed():
    graph, default = make_graph("s = Add x y; out = Relu s"), AutoFuseConfig()
    forced = replace(default, force_tiling_case="0")
    changed = [replace(default, **{name: 3}) for name in FUSION_SETTINGS]
    for config in (*changed, forced, replace(forced, force_template_op_name="s+out")):
        assert graph.hashed_settings(config) != graph.hashed_settings(default)
    for config in (
        replace(forced, force_template_op_name="gelu"),
        replace(default, max_iter_num=5),
    ):
        assert graph.hashed_settings(config) == graph.hashed_settings(default)
    assert graph.baseline_settings(replace(default, att_accuracy_level=0)) != (
        graph.baseline_settings(default)
    )


@pytest.mark.parametrize(
    ("a", "b", "attributes", "expected", "shape"),
    [
        ([2, 5, 16], [8, 16], {"trans_b": True}, (10, 8, 16, 1, "none"), (2, 5, 8)),
        ([2, 3, 5, 16], [2, 3, 16, 8], {}, (5, 8, 16, 6, "none"), (2, 3, 5, 8)),
        ([5, 16], [3, 16, 8], {}, (5, 8, 16, 3, "a"), (3, 5, 8)),
        ([3, 16, 5], [1, 1, 16, 8], {"trans_a": True}, (5, 8, 16, 3, "b"), (1, 3, 5, 8)),
        ([5, 16], [2, 16, 8], {"group_tokens": [1, 4]}, (5, 8, 16, 1, "none"), (5, 8)),
    ],
)
def test_a_matmul_takes_its_sizes_from_its_inputs(a, b, attributes, expected, shape):
    op, output = only_kernel("c = MatMul a b", shapes={"a": a, "b": b}, c=attributes)
    assert ((op.m, op.n, op.k, op.batch, op.shared), output) == (expected, shape)


def test_attention_takes_its_heads_and_lengths_from_its_inputs():
    op, shape = only_kernel("o = Attention q k v", shapes=QKV, dtype="bf16", o={"kv_lens": [9, 3]})
    assert (op.batch, op.q_heads, op.kv_heads, op.q_lens, op.kv_lens) == (2, 4, 2, 5, (9, 3))
    assert shape == (2, 5, 4, 64)


def test_a_lone_node_is_the_op_that_a_workload_would_list():
    kernel, _ = only_kernel("y = RmsNorm x gamma", shapes={"gamma": [40]})
    listed = {"kind": "vector", "op": "RmsNorm", "dtype": "fp32", "inputs": [[24, 40], [40]]}
    assert kernel.identity() == parse_op(listed).identity()


def test_views_change_the_shape_and_take_no_kernel():
    text = "r = Relu x; a = Reshape r; b = Unsqueeze a; c = Squeeze b"
    views = {"a": {"shape": [1, -1, 8]}, "b": {"axis": -1}, "c": {"axis": 0}}
    assert only_kernel(text, **views)[1] == (120, 8, 1)


def test_a_node_that_no_output_needs_is_left_out_with_a_warning(caplog):
    graph = make_graph("spare = Exp y; out = Relu x")
    assert graph.identity() == make_graph("out = Relu x").identity()
    assert "spare" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            graph_fields("a = Add x c; b = Relu a; c = Relu b"),
            r"nodes\[0\].*a reads c reads b reads a",
        ),
        (graph_fields("a = Relu a"), "cycle"),
        (graph_fields("a = Relu x; a = Neg x"), r"nodes\[1\].*taken"),
        (graph_fields("sum = Relu x", outputs="summ"), "outputs.*did you mean sum"),
        (graph_fields("a = Relu x") | {"inputs": {}}, r"nodes\[0\] \(a\), inputs: 'x' is neither"),
        (graph_fields("a = Relu x; b = Neg a:1"), "no output 1"),
        (graph_fields("a = Matmull x y"), "op: unknown op.*MatMul"),
        (graph_fields("a = ReduceSum x", a={"axes": 1}), "axes.*did you mean axis"),
        (graph_fields("a = Add x y", shapes={"y": [7]}), r"nodes\[0\].*do not broadcast"),
        (graph_fields("a = MatMul x y"), "k is 40 and 24"),
        (graph_fields("a = MatMul x y z", a={"trans_b": True}), r"give it \[24\]"),
        (graph_fields("a = MatMul x y", a={"m": 4}), "no key 'm'"),
        (graph_fields("a = MatMul x y", shapes={"x": [2, 4, 4], "y": [3, 4, 4]}), "batch axes"),
        (graph_fields("a = Attention q k v"), "not in layout BSND"),
        (graph_fields("a = Attention q k q", shapes=QKV), "do not go together"),
        (graph_fields("a = Attention q k v", None, QKV, "bf16", a={"kv_lens": 10}), "kv_lens"),
        (graph_fields("a = Reshape x", a={"shape": [7, -1]}), "multiply to 960"),
        (graph_fields("a = Squeeze x", a={"axis": 0}), "not 1"),
        (graph_fields("a = Reshape x", a={"shape": [-1]}), "computes nothing"),
        (
            graph_fields("a = Relu x", shapes={"x": [2**30] * 2}),
            "inputs.x: this tensor is too large",
        ),
        (graph_fields("a = Relu x", shapes={"x": [-1]}), r"inputs.x.shape\[0\]"),
        (graph_fields("a = Relu x") | {"tiling": {"block_dim": 4}}, "no tiling"),
        (graph_fields(chain(MAX_GRAPH_NODES + 1)), "nodes: 2001 nodes are over the limit"),
        ({"kind": "grahp"}, "did you mean graph"),
    ],
)
def test_a_bad_graph_gets_an_error_with_its_place(fields, message):
    with pytest.raises(InputError, match=message):
        parse_op(fields)


JUNK = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 2**70, 0.5, "", "TND", "int8", {}]),
    lambda inner: st.lists(inner, max_size=3),
    max_leaves=4,
)
KEYS = ["axis", "shape", "perm", "trans_a", "group_tokens", "layout", "q_lens", "out_dtype", "op"]


@settings(max_examples=400)
@given(
    st.sampled_from(["MatMul k v", "Attention q k v", "Reshape q", "Unsqueeze q", "ReduceSum q"]),
    st.dictionaries(st.sampled_from(KEYS), JUNK, max_size=2),
    st.lists(st.integers(0, 3), max_size=4),
)
def test_any_attributes_and_shapes_give_kernels_or_an_input_error(node, attributes, shape):
    shapes = dict.fromkeys("qkv", shape)
    fields = graph_fields(f"a = {node}; b = Relu a", None, shapes, "fp16", a=attributes)
    try:
        graph = parse_op(fields)
    except InputError as error:
        assert error.place
    else:
        assert fuse(graph, target()).kernels
        assert parse_op(graph.identity()).identity() == graph.identity()
