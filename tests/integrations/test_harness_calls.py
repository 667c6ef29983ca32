"""The harness's calls, against CPU torch and against the real torch-npu package."""

import copy
import json
import sys

import pytest

import tilefwk
from support import real_torch_npu
from tilefwk.kinds.registry import template_for, torch_call_of
from tilefwk.kinds.target import Target
from tilefwk.kinds.vector import OPS
from tilefwk.kinds.vector.record import infer_op
from tilefwk.kinds.vector.torch_call import CALLS
from tilefwk.tuning.device.harness import HarnessRunner
from tilefwk.tuning.device.settings import MeasureSettings

torch = pytest.importorskip("torch")

TORCH_NAMES = {"bf16": "torch.bfloat16", "int8": "torch.int8"}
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
    expected = infer_op(op.call()._asdict(), op.tensors()).outputs[0]
    assert (output.shape, output.dtype) == (expected.shape, torch_dtype(expected.dtype))
    assert output.isfinite().all()


HEADS = {"kind": "attention", "layout": "TND", "q_heads": 8, "kv_heads": 2, "head_dim": 128}
HEADS |= {"page_size": 128, "q_lens": [1, 1, 3], "kv_lens": [300, 20, 130]}
ROWS, ROW = [2, 4, 8, 64], [64]
FUSED_INPUTS = {
    **dict.fromkeys(("FastGelu", "SwiGlu", "DynamicQuant"), (ROWS,)),
    **dict.fromkeys(("RmsNorm", "GemmaRmsNorm"), (ROWS, ROW)),
    "AddRmsNorm": (ROWS, ROWS, ROW),
    "AddLayerNorm": (ROWS, ROWS, ROW, ROW),
    "RotaryPositionEmbedding": (ROWS, [1, 4, 1, 64], [1, 4, 1, 64]),
}
PRODUCTS = [{}, {"trans_a": True}, {"trans_b": True, "weight_format": "NZ"}, {"bias": True}]
ON_THE_REAL_PACKAGE = [
    *(
        {"kind": "vector", "op": name, "dtype": "bf16", "inputs": FUSED_INPUTS[name]}
        for name in CALLS
        if "torch_npu" in CALLS[name]
    ),
    *({"kind": "matmul", "dtype": "fp16", "m": 32, "n": 48, "k": 64} | each for each in PRODUCTS),
    *(HEADS | {"sparse_mode": mode} for mode in (0, 3)),
    HEADS | {"sparse_mode": 4, "pre_token": 100, "next_token": 0, "l2": "warm"},
]


@pytest.fixture(scope="module")
def real_replies(tmp_path_factory):
    """What the whole harness does for each op, and for two calls that the package must refuse."""
    workload = tilefwk.make_workload([tilefwk.make_op(**op) for op in ON_THE_REAL_PACKAGE], "910B2")
    requests, settings = [], MeasureSettings("true")
    for op in workload.ops:
        template = template_for(op, Target(workload.chip))
        requests.append(HarnessRunner(template, settings).request(template.default_tiling()))
    for change in ({"keywords": {"approximate": "tanh"}}, {"positional": [1.5]}):
        requests.append(broken := copy.deepcopy(requests[0]))
        broken["call"]["arguments"] |= change
    return real_torch_npu.replies(requests, tmp_path_factory.mktemp("cann"))


@pytest.mark.parametrize("index", range(len(ON_THE_REAL_PACKAGE)))
def test_the_real_torch_npu_takes_each_call(real_replies, index):
    op, reply = tilefwk.make_op(**ON_THE_REAL_PACKAGE[index]), real_replies["runs"][index]
    assert reply.get("time_us"), reply
    if op.kind == "vector":
        expected = infer_op(op.call()._asdict(), op.tensors()).outputs[0]
        assert reply["output"] == [list(expected.shape), TORCH_NAMES[expected.dtype]]
    elif op.kind == "matmul":
        assert reply["output"] == [[op.m, op.n], "torch.float16"]
    else:
        assert reply["output"] == [[5, 8, 128], "torch.bfloat16"]


def test_the_real_torch_npu_refuses_a_wrong_keyword_or_type(real_replies):
    keyword, kind = (each["error"] for each in real_replies["runs"][-2:])
    assert "approximate" in keyword or "argument" in keyword
    assert "Tensor" in kind


def test_the_probe_takes_no_placeholder_for_a_version(real_replies):
    found = {"device_count": 1, "chip": "Ascend910B2", "cann": "", "is_npu": True}
    assert found.items() <= real_replies["probe"].items()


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
