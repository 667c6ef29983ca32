"""The harness's calls of vector operators, against CPU torch."""

import json
import sys

import pytest

import tilefwk
from tilefwk.kinds.registry import torch_call_of
from tilefwk.kinds.vector import OPS
from tilefwk.kinds.vector.record import infer_op
from tilefwk.kinds.vector.torch_call import CALLS

torch = pytest.importorskip("torch")

SHAPE = [2, 4, 6]
SPECIAL = {
    "Select": {"dtype": ["bool", "fp32", "fp32"]},
    "MaskedFill": {"dtype": ["fp32", "bool"], "inputs": [SHAPE] * 2},
    "Cast": {"out_dtype": "bf16"},
    "BroadcastTo": {"shape": [3, *SHAPE]},
    "Concat": {"inputs": [SHAPE] * 3, "axis": 1},
    "Transpose": {"perm": [2, 0, 1]},
    "LayerNorm": {"inputs": [SHAPE, [4, 6]]},
    "GroupNorm": {"inputs": [SHAPE, [4], [4]], "groups": 2},
    "ReduceSum": {"axis": [0, 2], "keep_dims": True},
    "ReduceAny": {"dtype": "bool"},
    "ReduceAll": {"dtype": "bool"},
}


@pytest.mark.parametrize("name", [name for name in CALLS if "torch_npu" not in CALLS[name]])
def test_each_function_gives_the_ops_output(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", object())
    from tilefwk.integrations.harness.function import prepared
    from tilefwk.integrations.harness.tensors import torch_dtype

    required = [each for each in OPS[name].parameters.values() if each is None]
    fields = {"dtype": "fp32", "inputs": [SHAPE] * max(1, len(required))} | SPECIAL.get(name, {})
    op = tilefwk.make_op(kind="vector", op=name, **fields)
    output = prepared("cpu", **json.loads(json.dumps(torch_call_of(op).arguments)))()
    expected = infer_op(vars(op.call()), op.tensors()).outputs[0]
    assert (output.shape, output.dtype) == (expected.shape, torch_dtype(expected.dtype))
    assert output.isfinite().all()


@pytest.mark.parametrize("name", [name for name in CALLS if "torch_npu" in CALLS[name]])
def test_each_function_of_torch_npu_gets_all_required_inputs(name):
    required = [each for each, default in OPS[name].parameters.items() if default is None]
    assert CALLS[name].split()[1 : 1 + len(required)] == required


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"op": "Add", "dtype": ["fp16", "fp32"], "inputs": [SHAPE] * 2}, "a cast"),
        ({"op": "Exp", "out_dtype": "fp32"}, "a cast"),
        ({"op": "Softmax", "axis": [1, 2]}, "one axis"),
        ({"op": "Abs", "inputs": [[0, 4]]}, "types or sizes"),
        ({"op": "DynamicQuant", "inputs": [SHAPE, [6]]}, "no tensor for smooth"),
    ],
)
def test_what_is_not_one_stock_kernel_is_refused(fields, reason):
    op = tilefwk.make_op(**{"kind": "vector", "dtype": "fp16", "inputs": [SHAPE]} | fields)
    with pytest.raises(tilefwk.InputError, match=reason):
        torch_call_of(op)
