"""The vector ops that one function of torch or torch_npu runs as one stock kernel.

An entry is the function and then its arguments. Each is an input by its name in the table of ops,
an attribute in capitals, or a JSON value; `name=` before it makes it a keyword.
"""

import json
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.kinds.protocols import TorchCall
from tilefwk.kinds.vector.record import VectorOp
from tilefwk.kinds.vector.shapes import infer
from tilefwk.kinds.vector.table import FUSED

_F, _ATEN = "torch.nn.functional", "torch.ops.aten"
_UNARY = (
    *("Neg", "Abs", "Sign", "Sqrt", "Rsqrt", "Reciprocal", "Exp", "Expm1", "Log", "Log1p", "Log2"),
    *("Log10", "Erf", "Sin", "Cos", "Tan", "Trunc", "Floor", "Ceil", "Round", "Square", "IsNan"),
    *("IsFinite", "Relu", "Sigmoid", "Tanh"),
)
_ACTIVATIONS = ("Relu6", "Elu", "Selu", "HardSigmoid", "Softplus", "HardSwish", "Mish")
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Maximum", "Minimum", "Pow", "Less")},
    **{"RealDiv": "div", "FloorDiv": "floor_divide", "FloorMod": "remainder"},
    **{"TruncateMod": "fmod", "Equal": "eq", "NotEqual": "ne", "LessEqual": "le", "Greater": "gt"},
    **{"GreaterEqual": "ge", "LogicalAnd": "logical_and", "LogicalOr": "logical_or"},
    "LogicalXor": "logical_xor",
}
_REDUCTIONS = {
    **{"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax", "ReduceMin": "amin"},
    **{"ReduceAny": "any", "ReduceAll": "all", "ReduceLogSumExp": "logsumexp"},
    **{"ReduceVar": "var", "ReduceStd": "std"},
}
CALLS = {
    **{name: f"torch.{name.lower()} x" for name in _UNARY},
    **{name: f"{_F}.{name.lower()} x" for name in _ACTIVATIONS},
    **{name: f"torch.{function} a b" for name, function in _BINARY.items()},
    **{name: f"torch.{each} x AXES keepdim=KEEP" for name, each in _REDUCTIONS.items()},
    "Adds": "torch.add x 2",
    "Muls": "torch.mul x 2",
    "Axpy": "torch.add a b alpha=2",
    "Addcmul": "torch.addcmul x a b value=2",
    "Addcdiv": "torch.addcdiv x a b value=2",
    "Lerp": "torch.lerp a b weight",
    "ClipByValue": "torch.clamp x low high",
    "LogicalNot": "torch.logical_not x",
    "Select": "torch.where mask a b",
    "MaskedFill": "torch.Tensor.masked_fill_ x mask value",
    "LeakyRelu": f"{_F}.leaky_relu x",
    "Swish": f"{_F}.silu x",
    "Gelu": f'{_F}.gelu x approximate="tanh"',
    "Glu": f"{_F}.glu x AXIS",
    "ReluGrad": f"{_ATEN}.threshold_backward dy x 0",
    "SigmoidGrad": f"{_ATEN}.sigmoid_backward dy s",
    "TanhGrad": f"{_ATEN}.tanh_backward dy t",
    "SiluGrad": f"{_ATEN}.silu_backward dy x",
    "GeluGrad": f'{_ATEN}.gelu_backward dy x approximate="tanh"',
    "Cast": "torch.Tensor.to x DTYPE copy=true",
    "TensorMove": "torch.clone x",
    "ZerosLike": "torch.zeros_like x",
    "OnesLike": "torch.ones_like x",
    "BroadcastTo": "torch.expand_copy x SHAPE",
    "Concat": "torch.cat *x AXIS",
    "Transpose": "torch.permute_copy x PERM",
    "LpNorm": "torch.linalg.vector_norm x 2 AXES keepdim=KEEP",
    "Softmax": "torch.softmax x AXIS",
    "LogSoftmax": "torch.log_softmax x AXIS",
    "SoftmaxGrad": f"{_ATEN}._softmax_backward_data dy y AXIS DTYPE",
    "LayerNorm": f"{_F}.layer_norm x NORMALISED gamma beta",
    "GroupNorm": f"{_F}.group_norm x GROUPS gamma beta",
    "FastGelu": "torch_npu.fast_gelu x",
    "RmsNorm": "torch_npu.npu_rms_norm x gamma",
    "GemmaRmsNorm": "torch_npu.npu_gemma_rms_norm x gamma",
    "AddRmsNorm": "torch_npu.npu_add_rms_norm a b gamma",
    "AddLayerNorm": "torch_npu.npu_add_layer_norm a b gamma beta 1e-5 true",
    "SwiGlu": "torch_npu.npu_swiglu x AXIS",
    "RotaryPositionEmbedding": "torch_npu.npu_rotary_mul x c s",
    "DynamicQuant": "torch_npu.npu_dynamic_quant x",
}
_DTYPES = {"fp16", "bf16", "fp32", "int8", "uint8", "int16", "int32", "int64", "bool"}


def torch_call(op: VectorOp) -> TorchCall:
    if op.op not in CALLS:
        what = "a fused kernel" if op.op == FUSED else op.op
        raise InputError(f"the harness knows no function of torch that runs {what} by itself")
    function, *words = CALLS[op.op].split()
    _require_one_kernel(op, words)
    pairs = [word.rpartition("=")[::2] for word in words]
    arguments = {
        "function": function,
        "inputs": list(zip(op.inputs, op.dtype, strict=True)),
        "positional": [_argument(op, word) for name, word in pairs if not name],
        "keywords": {name: _argument(op, word) for name, word in pairs if name},
    }
    return TorchCall("function", arguments, op.model_copy(update={"autofuse": False}))


def _require_one_kernel(op: VectorOp, words: list[str]) -> None:
    given = dict(zip(op.call().definition.parameters, op.dtype, strict=False))
    if unpassed := [name for name in given if name not in words]:
        raise InputError(f"torch's {op.op} takes no tensor for {unpassed[0]}")
    if not {*op.dtype, op.out_dtype} <= _DTYPES or any(0 in shape for shape in op.inputs):
        raise InputError("the harness cannot make tensors of these types or sizes")
    plain = op.call()._replace(out_dtype=None)
    is_cast = op.op != "Cast" and infer(plain, op.tensors()).call.out_dtype != op.out_dtype
    dtypes = {*op.dtype} if "*x" in given else {given[name] for name in given if name != "mask"}
    if is_cast or len(dtypes) > 1:
        raise InputError(f"with these types, torch would run a cast beside {op.op}")
    if "AXIS" in words and len(op.axis or ()) != 1:
        raise InputError(f"torch's {op.op} works along one axis")


def _argument(op: VectorOp, word: str) -> Any:
    definition, axes = op.call().definition, op.axis or ()
    if word == "*x":
        return [{"input": index} for index in range(len(op.inputs))]
    if word in definition.parameters:
        index = list(definition.parameters).index(word)
        omitted = definition.parameters[word] if definition.form == "map" else None
        return {"input": index} if index < len(op.inputs) else omitted
    attributes = {
        "AXES": axes,
        "AXIS": next(iter(axes), None),
        "KEEP": op.keep_dims,
        "DTYPE": {"dtype": op.out_dtype},
        "SHAPE": op.shape,
        "PERM": op.perm,
        "GROUPS": op.groups,
        "NORMALISED": op.inputs[0][len(op.inputs[0]) - len(axes) :],
    }
    return attributes[word] if word in attributes else json.loads(word)
