"""Every vector op, by its CANN name, as a formula over the primitives.

A signature is `inputs -> outputs`. An input with `=` is optional. An output is
`name:dtype:extent`, where dtype may name an input, and extent is one of `full` (the default),
`reduced` (without the reduced axes), `stat` (with them, as 1) and `across` (only them).
In a formula, `x[0]` and `x[1]` are the halves of x along the axis, a pair is a result in halves,
and `position` is the index along the reduced axes. Attribute values such as epsilon change no
tiling, so the formulas fix them.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from tilefwk.base.caching import cached_property

Form: TypeAlias = Literal[
    "map",
    "dropout",
    "reduce",
    "softmax",
    "norm",
    "channels",
    "halves",
    "expand",
    "slice",
    "concat",
    "split",
    "transpose",
]
"""How an op's shapes and attributes relate."""


class Result(NamedTuple):
    name: str
    dtype: str = ""  # empty: the promoted type of the inputs
    extent: str = "full"


@dataclass(frozen=True)
class Definition:
    form: Form
    signature: str
    formula: str
    lowers: bool = False  # AutoFuse can compile it
    exact: bool = False  # needs no more precision than its inputs have

    @cached_property
    def parameters(self) -> dict[str, float | None]:
        """The inputs by name, with the value that stands for an omitted one."""
        parts = (each.strip().partition("=") for each in self.signature.split("->")[0].split(","))
        return {name: float(default) if default else None for name, _, default in parts if name}

    @cached_property
    def results(self) -> tuple[Result, ...]:
        listed = self.signature.split("->")[1].split(",")
        return tuple(Result(*each.strip().split(":")) for each in listed)

    @property
    def is_variadic(self) -> bool:
        return "*x" in self.parameters


def _map(inputs: str, expression: str, dtype: str = "") -> Definition:
    return Definition("map", f"{inputs} -> y:{dtype}", f"y = {expression}", lowers=True)


def _exact(inputs: str, expression: str, dtype: str = "") -> Definition:
    return replace(_map(inputs, expression, dtype), exact=True)


def _stock(inputs: str, expression: str, dtype: str = "") -> Definition:
    return replace(_map(inputs, expression, dtype), lowers=False)


def _reduce(expression: str, lowers: bool = True) -> Definition:
    return Definition("reduce", "x -> y::reduced", f"y = {expression}", lowers)


def _move(form: Form, inputs: str = "x", expression: str = "x") -> Definition:
    return Definition(form, f"{inputs} -> y", f"y = {expression}", lowers=True, exact=True)


def _arg(reduction: str, with_value: bool) -> Definition:
    formula = f"y = {reduction}(x); index = min(where(x == y, position, 2**31))"
    return Definition("reduce", f"x -> index:int32:reduced{', y::reduced' * with_value}", formula)


_GELU_GATE = "sigmoid(1.595769 * (x + 0.044715 * x * x * x))"
_SOFTMAX = "e = exp(x - max(x)); y = e / sum(e)"
_RMS_NORM = "rstd = rsqrt(mean(x * x) + 1e-6); y = x * rstd * gamma"
_LAYER_NORM = (
    "mu = mean(x); d = x - mu; rstd = rsqrt(mean(d * d) + 1e-5); y = d * rstd * gamma + beta"
)
_CHANNEL_NORM = Definition(
    "channels", "x, gamma=1, beta=0 -> y:x, mu:fp32:reduced, rstd:fp32:reduced", _LAYER_NORM
)
_VARIANCE = "mean((x - mean(x)) * (x - mean(x)))"
_QUANTISE = "scale = max(abs(y)) / 127; q = round(y * reciprocal(scale))"
_ADAM = "m = 0.9 * m + 0.1 * grad; v = 0.999 * v + 0.001 * grad * grad; u = m / (sqrt(v) + 1e-8)"

OPS: dict[str, Definition] = {
    # Arithmetic
    "Add": _exact("a, b", "a + b"),
    "Sub": _exact("a, b", "a - b"),
    "Mul": _exact("a, b", "a * b"),
    "RealDiv": _exact("a, b", "a / b"),
    "Maximum": _exact("a, b", "maximum(a, b)"),
    "Minimum": _exact("a, b", "minimum(a, b)"),
    "FloorDiv": _map("a, b", "floor(a / b)"),
    "FloorMod": _map("a, b", "a - floor(a / b) * b"),
    "TruncateMod": _map("a, b", "a - truncate(a / b) * b"),
    "Pow": _map("a, b=2", "pow(a, b)"),
    "SquaredDifference": _map("a, b", "(a - b) * (a - b)"),
    "AddN": _map("*x", "x"),
    "Adds": _exact("x", "x + 2"),
    "Muls": _exact("x", "x * 2"),
    "Axpy": _map("a, b, alpha=2", "a + alpha * b"),
    "Addcmul": _map("x, a, b, value=2", "x + value * a * b"),
    "Addcdiv": _map("x, a, b, value=2", "x + value * a / b"),
    "Lerp": _map("a, b, weight", "a + weight * (b - a)"),
    "ClipByValue": _exact("x, low=-1, high=1", "minimum(maximum(x, low), high)"),
    "Neg": _exact("x", "-x"),
    "Abs": _exact("x", "abs(x)"),
    "Sign": _exact("x", "sign(x)"),
    "Square": _exact("x", "x * x"),
    "Sqrt": _map("x", "sqrt(x)"),
    "Rsqrt": _map("x", "rsqrt(x)"),
    "Reciprocal": _map("x", "reciprocal(x)"),
    "Exp": _map("x", "exp(x)"),
    "Expm1": _map("x", "exp(x) - 1"),
    "Log": _map("x", "log(x)"),
    "Log1p": _map("x", "log(x + 1)"),
    "Log2": _map("x", "1.442695 * log(x)"),
    "Log10": _map("x", "0.4342945 * log(x)"),
    "Erf": _map("x", "erf(x)"),
    "Sin": _map("x", "sin(x)"),
    "Cos": _map("x", "cos(x)"),
    "Tan": _map("x", "sin(x) / cos(x)"),
    "Trunc": _map("x", "truncate(x)"),
    "Floor": _map("x", "floor(x)"),
    "Ceil": _map("x", "-floor(-x)"),
    "Round": _map("x", "round(x)"),
    # Comparing and selecting
    "Equal": _exact("a, b", "a == b", "bool"),
    "NotEqual": _exact("a, b", "a != b", "bool"),
    "Less": _exact("a, b", "a < b", "bool"),
    "LessEqual": _exact("a, b", "a <= b", "bool"),
    "Greater": _exact("a, b", "a > b", "bool"),
    "GreaterEqual": _exact("a, b", "a >= b", "bool"),
    "LogicalAnd": _exact("a, b", "minimum(a, b)", "bool"),
    "LogicalOr": _exact("a, b", "maximum(a, b)", "bool"),
    "LogicalXor": _exact("a, b", "a != b", "bool"),
    "LogicalNot": _exact("x", "1 - x", "bool"),
    "IsNan": _exact("x", "x != x", "bool"),
    "IsFinite": _exact("x", "x - x == 0", "bool"),
    "Select": _exact("mask, a, b", "where(mask, a, b)"),
    "MaskedFill": _exact("x, mask, value=0", "where(mask, value, x)", "x"),
    "DropOutDoMask": Definition(
        "dropout", "x, mask, keep=0.9 -> y:x", "y = where(mask, x * reciprocal(keep), 0)"
    ),
    # Activations and their gradients
    "Relu": _exact("x", "relu(x)"),
    "Relu6": _exact("x", "minimum(relu(x), 6)"),
    "LeakyRelu": _exact("x", "maximum(x, 0.01 * x)"),
    "PRelu": _exact("x, slope", "relu(x) + slope * minimum(x, 0)"),
    "Elu": _map("x", "relu(x) + exp(minimum(x, 0)) - 1"),
    "Selu": _map("x", "1.050701 * relu(x) + 1.758099 * (exp(minimum(x, 0)) - 1)"),
    "Sigmoid": _map("x", "sigmoid(x)"),
    "HardSigmoid": _map("x", "minimum(relu(x + 3), 6) / 6"),
    "LogSigmoid": _map("x", "-log(1 + exp(-x))"),
    "Softsign": _map("x", "x / (abs(x) + 1)"),
    "Tanh": _map("x", "tanh(x)"),
    "Softplus": _map("x", "log(1 + exp(x))"),
    "Swish": _map("x", "x * sigmoid(x)"),
    "HardSwish": _map("x", "x * minimum(relu(x + 3), 6) / 6"),
    "Gelu": _map("x", f"x * {_GELU_GATE}"),
    "FastGelu": _map("x", "x * sigmoid(1.702 * x)"),
    "Mish": _map("x", "x * tanh(log(1 + exp(x)))"),
    "ReluGrad": _exact("dy, x", "where(x > 0, dy, 0)"),
    "LeakyReluGrad": _exact("dy, x", "where(x > 0, dy, 0.01 * dy)"),
    "SigmoidGrad": _map("s, dy", "dy * s * (1 - s)"),
    "TanhGrad": _map("t, dy", "dy * (1 - t * t)"),
    "SiluGrad": _map("dy, x", "dy * sigmoid(x) * (1 + x * (1 - sigmoid(x)))"),
    "FastGeluGrad": _map("dy, x", "dy * sigmoid(1.702*x) * (1 + 1.702*x * (1 - sigmoid(1.702*x)))"),
    "GeluGrad": _map(
        "dy, x, unread=0",
        f"dy * {_GELU_GATE} * (1 + x * (1 - {_GELU_GATE}) * (1.595769 + 0.214064 * x * x))",
    ),
    # Casts, copies and fills
    "Cast": _exact("x", "x"),
    "TensorMove": _exact("x", "x"),
    "ZerosLike": _exact("x", "0"),
    "OnesLike": _exact("x", "1"),
    "Fill": _move("expand", "x=1"),
    "BroadcastTo": _move("expand"),
    "Slice": _move("slice"),
    "Concat": _move("concat", "*x"),
    "Split": _move("split"),
    "Transpose": _move("transpose"),
    # Reductions
    "ReduceSum": _reduce("sum(x)"),
    "ReduceMean": _reduce("mean(x)"),
    "ReduceMax": _reduce("max(x)"),
    "ReduceMin": _reduce("min(x)"),
    "ReduceProd": _reduce("prod(x)"),
    "ReduceAny": _reduce("max(x)"),
    "ReduceAll": _reduce("min(x)"),
    "SquareSum": _reduce("sum(x * x)"),
    "LpNorm": _reduce("sqrt(sum(x * x))", lowers=False),
    "LpNormReduce": _reduce("sum(x * x)", lowers=False),
    "LpNormUpdate": _stock("x", "sqrt(x)"),
    "ReduceLogSumExp": _reduce("log(sum(exp(x - max(x)))) + max(x)", lowers=False),
    "ReduceVar": _reduce(_VARIANCE, lowers=False),
    "ReduceStd": _reduce(f"sqrt({_VARIANCE})", lowers=False),
    "ArgMax": _arg("max", with_value=False),
    "ArgMin": _arg("min", with_value=False),
    "ArgMaxWithValue": _arg("max", with_value=True),
    "ArgMinWithValue": _arg("min", with_value=True),
    # Softmax
    "Softmax": Definition("softmax", "x -> y", _SOFTMAX),
    "LogSoftmax": Definition("softmax", "x -> y", "d = x - max(x); y = d - log(sum(exp(d)))"),
    "ScaledMaskedSoftmax": Definition(
        "softmax", "x, mask=0 -> y:x", f"x = where(mask, -10000, 0.125 * x); {_SOFTMAX}"
    ),
    "SoftmaxGrad": Definition("softmax", "y, dy -> dx", "dx = y * (dy - sum(y * dy))"),
    "LogSoftmaxGrad": Definition("softmax", "dy, y -> dx", "dx = dy - exp(y) * sum(dy)"),
    "L2Normalize": Definition("softmax", "x -> y", "y = x * rsqrt(sum(x * x) + 1e-12)"),
    # Norms, over the axes that gamma spans
    "RmsNorm": Definition("norm", "x, gamma -> y:x, rstd:fp32:stat", _RMS_NORM),
    "GemmaRmsNorm": Definition(
        "norm", "x, gamma -> y:x, rstd:fp32:stat", f"gamma = gamma + 1; {_RMS_NORM}"
    ),
    "AddRmsNorm": Definition(
        "norm", "a, b, gamma, beta=0 -> y:a, rstd:fp32:stat, x:a", f"x = a + b; {_RMS_NORM} + beta"
    ),
    "LayerNorm": Definition(
        "norm", "x, gamma, beta=0 -> y:x, mu:fp32:stat, rstd:fp32:stat", _LAYER_NORM
    ),
    "AddLayerNorm": Definition(
        "norm",
        "a, b, gamma, beta, bias=0 -> y:a, mu:fp32:stat, rstd:fp32:stat, x:a",
        f"x = a + b + bias; {_LAYER_NORM}",
    ),
    "RmsNormGrad": Definition(
        "norm",
        "dy, x, rstd, gamma -> dx:x, dgamma:fp32:across",
        "n = x * rstd; g = dy * gamma; dx = (g - n * mean(g * n)) * rstd;"
        "dgamma = sum_across(dy * n)",
    ),
    "LayerNormGrad": Definition(
        "norm",
        "dy, x, rstd, mu, gamma -> dx:x, dgamma:fp32:across, dbeta:fp32:across",
        "n = (x - mu) * rstd; g = dy * gamma; dx = (g - mean(g) - n * mean(g * n)) * rstd;"
        "dgamma = sum_across(dy * n); dbeta = sum_across(dy)",
    ),
    # Norms of a (batch, channels, ...) tensor, with a gamma and a beta for each channel
    "GroupNorm": _CHANNEL_NORM,
    "InstanceNorm": _CHANNEL_NORM,
    "BatchNorm": _CHANNEL_NORM,
    # Quantisation
    "AscendQuant": _stock("x, scale=2, offset=0", "round(x * scale + offset)", "int8"),
    "Quantize": _stock("x, scale, offset=0", "round(x / scale + offset)", "int8"),
    "AscendAntiQuant": _stock("x, scale=2, offset=0", "(x + offset) * scale", "fp16"),
    "DynamicQuant": Definition(
        "softmax", "x, smooth=1 -> q:int8, scale:fp32:reduced", f"y = x * smooth; {_QUANTISE}"
    ),
    "AddRmsNormQuant": Definition(
        "norm",
        "a, b, gamma, scale, offset=0 -> q:int8, x:a",
        f"x = a + b; {_RMS_NORM}; q = round(y / scale + offset)",
    ),
    "AddRmsNormDynamicQuant": Definition(
        "norm",
        "a, b, gamma, smooth=1, beta=0 -> q:int8, x:a, scale:fp32:reduced",
        f"x = a + b; {_RMS_NORM} * smooth + beta; {_QUANTISE}",
    ),
    "RmsNormQuant": Definition(
        "norm",
        "x, gamma, beta=0, scale=2, offset=0 -> q:int8",
        f"{_RMS_NORM} + beta; q = round(y * scale + offset)",
    ),
    "RmsNormDynamicQuant": Definition(
        "norm",
        "x, gamma, smooth=1, beta=0 -> q:int8, scale:fp32:reduced",
        f"{_RMS_NORM} * smooth + beta; {_QUANTISE}",
    ),
    # Gated units and rotary embeddings
    "SwiGlu": Definition("halves", "x -> y", "y = x[0] * sigmoid(x[0]) * x[1]"),
    "Glu": Definition("halves", "x -> y", "y = x[0] * sigmoid(x[1])"),
    "GeGlu": Definition("halves", "z -> y", f"x = z[1]; y = z[0] * x * {_GELU_GATE}"),
    "DequantSwigluQuant": Definition(
        "halves",
        "x, weight_scale=1, token_scale=1, smooth=1 -> q:int8, scale:fp32:reduced",
        "a = x[0] * weight_scale[0] * token_scale; b = x[1] * weight_scale[1] * token_scale;"
        f"y = a * sigmoid(a) * b * smooth; {_QUANTISE}",
    ),
    "SwiGluGrad": Definition(
        "halves",
        "dy, x -> dx",
        "s = sigmoid(x[0]); a = x[0] * s; dx = (dy * x[1] * (s + a * (1 - s)), dy * a)",
    ),
    "RotaryPositionEmbedding": Definition(
        "halves", "x, c, s -> y:x", "y = (x[0] * c[0] - x[1] * s[0], x[1] * c[1] + x[0] * s[1])"
    ),
    "RotaryPositionEmbeddingGrad": Definition(
        "halves", "d, c, s -> y:d", "y = (d[0] * c[0] + d[1] * s[1], d[1] * c[1] - d[0] * s[0])"
    ),
    # Routing and cache writes. Indices only choose where rows go, so the formulas leave them out.
    "MoeGatingTopK": Definition(
        "softmax", "x, bias=0 -> y:fp32, best:fp32:reduced", f"{_SOFTMAX}; best = max(y + bias)"
    ),
    "MoeInitRouting": replace(_move("expand"), lowers=False),
    "MoeFinalizeRouting": Definition("reduce", "x, weight=1 -> y:x:reduced", "y = sum(x * weight)"),
    "CacheWrite": replace(_exact("x", "x"), lowers=False),
    "KvRmsNormRopeCache": Definition("norm", "x, gamma -> y:x", _RMS_NORM),
    # Optimiser steps
    "ApplyGradientDescent": Definition("map", "w, grad -> w:w", "w = w - 0.001 * grad"),
    "ApplyMomentum": Definition(
        "map", "w, m, grad -> w:w, m:m", "m = 0.9 * m + grad; w = w - 0.001 * m"
    ),
    "ApplyAdam": Definition("map", "w, m, v, grad -> w:w, m:m, v:v", f"{_ADAM}; w = w - 0.001 * u"),
    "ApplyAdamW": Definition(
        "map", "w, m, v, grad, step=1 -> w:w, m:m, v:v", f"{_ADAM}; w = 0.9999 * w - 0.001 * u"
    ),
}
FUSED = "Fused"
