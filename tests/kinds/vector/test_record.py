"""Vector ops as people write them."""

import pytest

from support.template_contract import make_template
from tilefwk.base.errors import InputError
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.registry import parse_op
from tilefwk.kinds.vector import infer_op

SUM = {"kind": "vector", "op": "ReduceSum", "dtype": "fp32", "inputs": [[8, 16]], "axis": 1}


def fused(*nodes, outputs=("b",), inputs=([8, 8],)):
    named = [{"name": name, **node} for name, node in zip("abc", nodes, strict=False)]
    return SUM | {"op": "Fused", "axis": None, "inputs": inputs, "nodes": named, "outputs": outputs}


@pytest.mark.parametrize(
    "spelling",
    [
        {"op": "ReduceSumD"},
        {"op": "reduce_sum"},
        {"axis": -1},
        {"axis": [1]},
        {"dtype": ["FLOAT"]},
        {"out_dtype": "fp32"},
        {"autofuse": True},
    ],
    ids=str,
)
def test_equal_problems_have_one_identity(spelling):
    assert parse_op(SUM | spelling).identity() == parse_op(SUM).identity()


def test_the_names_of_fused_nodes_do_not_matter():
    one = fused({"op": "Exp", "inputs": [0]}, {"op": "Neg", "inputs": ["a"]})
    other = fused({"op": "Exp", "inputs": [0], "name": "e"}, {"op": "Neg", "inputs": ["e:0"]})
    assert parse_op(one) == parse_op(other)
    assert hash(parse_op(one)) == hash(parse_op(other))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"op": "ReduceSun"}, "did you mean ReduceSum"),
        ({"axis": 2}, "rank 2 has no axis 2"),
        ({"axis": [1, -1]}, "named twice"),
        ({"op": "Exp"}, "Exp has no axis"),
        ({"inputs": [[8, -1]]}, r"inputs\[0\]\[1\]"),
        ({"inputs": [[2**30, 2**30]]}, "too large"),
        ({"inputs": [[0, 2**40, 2**40]]}, "too large"),
        ({"dtype": ["fp32", "fp16"]}, "2 dtypes for 1 inputs"),
        ({"op": "RmsNorm"}, "give the shapes of x, gamma"),
        ({"op": "RmsNorm", "inputs": [[8, 16], [16]], "axis": 0}, "does not match the axes"),
        ({"op": "Add", "axis": None, "inputs": [[8, 16], [8]]}, "do not broadcast"),
        ({"op": "SwiGlu", "inputs": [[8, 15]]}, "cannot halve"),
        ({"op": "Slice", "axis": None, "shape": [8, 9], "offsets": [0, 8]}, "does not lie inside"),
        ({"op": "Concat", "inputs": [[8, 16], [9, 16]]}, "differ outside axis 1"),
        (fused({"op": "Exp", "inputs": ["b"]}, {"op": "Neg", "inputs": ["a"]}), "nor an earlier"),
        (fused({"op": "Exp", "inputs": [0]}, {"op": "SwiGlu", "inputs": ["a"]}), "cannot be fused"),
        (
            fused(
                {"op": "Softmax", "inputs": [0]}, {"op": "ReduceSum", "inputs": ["a"], "axis": 0}
            ),
            "different axes",
        ),
    ],
)
def test_a_bad_op_is_refused_with_its_cause(change, words):
    with pytest.raises(InputError, match=words):
        parse_op(SUM | change)


def test_flags_apply_only_to_what_autofuse_compiles():
    norm = SUM | {"op": "RmsNorm", "inputs": [[8, 16], [16]]}
    graph = fused({"op": "Exp", "inputs": [0]}, {"op": "Softmax", "inputs": ["a"]})
    applies = [make_template(each).apply for each in (SUM, graph, norm, SUM | {"autofuse": False})]
    assert applies == ["flags", "flags", "own-kernel", "own-kernel"]


def test_outputs_and_class_are_inferred():
    x, gamma = Tensor((8, 16), "bf16"), Tensor((16,), "fp32")
    norm = infer_op({"op": "RmsNorm"}, [x, gamma])
    assert norm.outputs == (x, Tensor((8, 1), "fp32"))
    assert infer_op({"op": "Add"}, [x, gamma]).outputs == (Tensor((8, 16), "fp32"),)
    assert infer_op({"op": "Mul"}, [x, Tensor((), "fp32")]).outputs == (x,)
    assert infer_op({"op": "ReduceMax", "axis": -2}, [x]).reduced_axes == (0,)
    assert not infer_op({"op": "Concat"}, [x, x]).fusible
