"""The table's formulas against plain NumPy, and each gradient against finite differences."""

import numpy as np
import pytest

from support.template_contract import make_template

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.standard_normal((2, 3, 4, 6))
GAMMA, BETA = RANDOM.standard_normal((2, 6))


def run(op, *inputs, **attributes):
    shapes = [each.shape for each in inputs]
    fields = {"kind": "vector", "op": op, "dtype": "fp32", "inputs": shapes, **attributes}
    return make_template(fields).run_untiled(inputs)


def rms(x):
    return np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def gradient(function, point, upstream):
    steps = 1e-6 * np.eye(point.size).reshape(-1, *point.shape)
    slopes = [((function(point + h) - function(point - h)) * upstream).sum() for h in steps]
    return np.reshape(slopes, point.shape) / 2e-6


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "wanted"),
    [
        ("Sub", (X, Y[:, :1]), {}, X - Y[:, :1]),
        ("AddN", (X, Y, GAMMA), {}, X + Y + GAMMA),
        ("Greater", (X, GAMMA), {}, X > GAMMA),
        ("Cast", (3 * X,), {"out_dtype": "int32"}, np.trunc(3 * X)),
        ("ReduceMean", (X,), {"axis": [0, 2]}, X.mean((0, 2))),
        ("ReduceProd", (X,), {"axis": 1, "keep_dims": True}, X.prod(1, keepdims=True)),
        ("ArgMaxWithValue", (X,), {"axis": 1}, X.argmax(1)),
        ("ArgMinV2", (X,), {"axis": 1}, X.argmin(1)),
        ("Std", (X,), {"axis": 0}, X.std(0)),
        ("Fmod", (X, Y), {}, np.fmod(X, Y)),
        ("GemmaRmsNorm", (X, GAMMA), {}, X / rms(X) * (1 + GAMMA)),
        ("InstanceNorm", (X,), {}, standardised(X, 2)),
        ("BatchNorm", (X, GAMMA[:4]), {}, standardised(X, (0, 2)) * GAMMA[:4, None]),
        (
            "GroupNorm",
            (X, GAMMA[:4], BETA[:4]),
            {"groups": 2},
            standardised(X.reshape(6, 12), 1).reshape(X.shape) * GAMMA[:4, None] + BETA[:4, None],
        ),
        ("LpNormV2", (X,), {}, np.linalg.norm(X)),
        ("SoftmaxV2", (X,), {"axis": 1}, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
        ("RmsNorm", (X, GAMMA), {}, X / rms(X) * GAMMA),
        ("DynamicQuant", (X,), {}, np.rint(127 * X / np.abs(X).max(-1, keepdims=True))),
        ("SwiGlu", (X,), {"axis": 1}, X[:, :2] / (1 + np.exp(-X[:, :2])) * X[:, 2:]),
        (
            "RotaryMul",
            (X, GAMMA, BETA),
            {},
            X * GAMMA + np.dstack([-X[..., 3:], X[..., :3]]) * BETA,
        ),
        ("Slice", (X,), {"shape": [2, 4, 3], "offsets": [1, 0, 2]}, X[1:, :, 2:5]),
        ("ConcatD", (X, Y[:, :1]), {"axis": 1}, np.concatenate([X, Y[:, :1]], 1)),
        ("Transpose", (X,), {"perm": [2, 0, 1]}, X.transpose(2, 0, 1)),
        ("BroadcastTo", (GAMMA,), {"shape": [4, 6]}, np.tile(GAMMA, (4, 1))),
        ("DropOutDoMask", (GAMMA, np.array([5.0])), {}, GAMMA * [1, 0, 1, 0, 0, 0] / 0.9),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_op_computes_its_definition(op, inputs, attributes, wanted):
    got = run(op, *inputs, **attributes)[0]
    np.testing.assert_allclose(got, np.asarray(wanted, float), atol=1e-9, strict=True)


@pytest.mark.parametrize(
    ("forward", "others", "backward"),
    [
        ("Relu", (), lambda dy, out: run("ReluGrad", dy, X)),
        ("Gelu", (), lambda dy, out: run("GeluGrad", dy, X)),
        ("FastGelu", (), lambda dy, out: run("FastGeluGrad", dy, X)),
        ("Swish", (), lambda dy, out: run("SiluGrad", dy, X)),
        ("Sigmoid", (), lambda dy, out: run("SigmoidGrad", out[0], dy)),
        ("Tanh", (), lambda dy, out: run("TanhGrad", out[0], dy)),
        ("Softmax", (), lambda dy, out: run("SoftmaxGrad", out[0], dy)),
        ("LogSoftmax", (), lambda dy, out: run("LogSoftmaxGrad", dy, out[0])),
        ("SwiGlu", (), lambda dy, out: run("SwiGluGrad", dy, X)),
        ("RmsNorm", (GAMMA,), lambda dy, out: run("RmsNormGrad", dy, X, out[1], GAMMA)),
        ("LayerNorm", (GAMMA,), lambda dy, out: run("LayerNormGrad", dy, X, out[2], out[1], GAMMA)),
        (
            "RotaryMul",
            (GAMMA, BETA),
            lambda dy, _: run("RotaryPositionEmbeddingGrad", dy, GAMMA, BETA),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gradient_op_is_the_gradient_of_its_op(forward, others, backward):
    outputs = run(forward, X, *others)
    upstream = Y[..., : outputs[0].shape[-1]]
    wanted = gradient(lambda x: run(forward, x, *others)[0], X, upstream)
    np.testing.assert_allclose(backward(upstream, outputs)[0], wanted, atol=1e-5)


def test_the_gradient_of_gamma_sums_over_the_rows():
    wanted = gradient(lambda gamma: run("RmsNorm", X, gamma)[0], GAMMA, Y)
    np.testing.assert_allclose(run("RmsNormGrad", Y, X, 1 / rms(X), GAMMA)[1], wanted, atol=1e-5)


def test_a_split_gives_every_piece():
    np.testing.assert_array_equal(run("SplitD", X, groups=3), np.split(X, 3, axis=-1))
