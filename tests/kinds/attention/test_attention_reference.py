"""The untiled reference itself, against the definition and against finite differences."""

import numpy as np
import pytest

from support.template_contract import make_template

SMALL = {"kind": "attention", "q_heads": 4, "kv_heads": 2, "head_dim": 8, "q_lens": 5, "kv_lens": 9}
QUERY, KEY = np.ogrid[:5, :9]


@pytest.mark.parametrize(
    ("mask", "visible"),
    [
        ({}, KEY + 0 * QUERY >= 0),
        ({"pre_token": 1, "next_token": 2}, (KEY >= QUERY - 1) & (KEY <= QUERY + 2)),
        ({"sparse_mode": 2}, KEY <= QUERY),
        ({"sparse_mode": 3, "layout": "BNSD"}, KEY <= QUERY + 4),
        ({"sparse_mode": 4, "pre_token": 1, "next_token": 0}, abs(KEY - QUERY - 3.5) < 1),
    ],
)
def test_forward_is_masked_softmax_attention(mask, visible):
    template = make_template(SMALL | mask)
    query, key, value = inputs = template.sample_inputs(np.random.default_rng(0))
    weights = np.exp(np.einsum("qhd,khd->hqk", query, key.repeat(2, axis=1)) / 8**0.5) * visible
    weights /= weights.sum(axis=2, keepdims=True)
    expected = np.einsum("hqk,khd->qhd", weights, value.repeat(2, axis=1))
    np.testing.assert_allclose(template.run_untiled(inputs)[0], expected)


def test_backward_gives_the_gradients_of_forward():
    fields, random = SMALL | {"sparse_mode": 3}, np.random.default_rng(0)
    forward, backward = make_template(fields), make_template(fields | {"backward": True})
    inputs = backward.sample_inputs(random)
    for index, gradient in enumerate(backward.run_untiled(inputs)):
        step = 1e-6 * random.standard_normal(gradient.shape)
        moved = [tensor + step if at == index else tensor for at, tensor in enumerate(inputs[:3])]
        change = ((forward.run_untiled(moved)[0] - inputs[4]) * inputs[3]).sum()
        assert change == pytest.approx((gradient * step).sum(), rel=1e-3)
