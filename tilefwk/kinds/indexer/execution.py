"""The op in NumPy, whole and as a plan's cores would run it.

With K the keys that a row selects and p its target: S = relu(q K^T) and y = softmax(w S). The
outputs are the gradients of KL(p || y) by q, k and w, and y itself.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from tilefwk.base.arithmetic import Integers, ceil_div
from tilefwk.kinds.indexer.record import IndexerGradOp
from tilefwk.kinds.indexer.rows import KEY_TILE, visible_keys
from tilefwk.kinds.indexer.stages import VECTORS_PER_CORE
from tilefwk.kinds.indexer.tiling_data import IndexerPlan
from tilefwk.kinds.protocols import Array, Draws

OUTPUT_LIKE = (0, 1, 2, 4)  # dq, dk, dw and softmax_out have the shapes of these inputs


def sample_inputs(op: IndexerGradOp, random: Draws) -> list[Array]:
    """Each row selects as many visible keys as it may, then holds -1; targets sum to one."""
    tensors = op.call().tensors
    indices = np.full((op.query_rows, op.topk), -1, np.int32)
    for row, visible in enumerate(visible_keys(op).tolist()):
        count = min(visible, op.topk)
        indices[row, :count] = random.choice(visible, count, replace=False)
    target = random.random(indices.shape) * (indices >= 0)
    target /= np.maximum(target.sum(axis=1, keepdims=True), 1e-30)
    values: dict[str, Array] = {
        "q": random.standard_normal(tensors["q"].shape) / op.head_dim**0.5,
        "k": random.standard_normal(tensors["k"].shape),
        "w": random.standard_normal(tensors["w"].shape) / op.q_heads**0.5,
        "sparse_indices": indices,
        "attn_softmax_l1_norm": target,
        "cu_seqlens_q": np.cumsum([0, *op.each(op.q_lens)]),
        "cu_seqlens_k": np.cumsum([0, *op.each(op.kv_lens)]),
        "cmp_residual_k": np.array(op.each(op.cmp_residual)),
    }
    return [values[name].reshape(tensor.shape) for name, tensor in tensors.items()]


def run_untiled(op: IndexerGradOp, inputs: Sequence[Array]) -> list[Array]:
    q, k, w, indices, target = _by_row(op, inputs)
    dq, dk, dw, softmax = (np.zeros(each.shape) for each in (q, k, w, target))
    for row, first_key in enumerate(_first_keys(op)):
        valid = indices[row] >= 0
        if not valid.any():
            continue
        chosen = first_key + indices[row, valid]
        scores = np.maximum(q[row] @ k[chosen].T, 0)
        softmax[row, valid] = _softmax(w[row] @ scores)
        error = softmax[row, valid] - target[row, valid]
        d_scores = np.outer(w[row], error) * (scores > 0)
        dw[row], dq[row] = scores @ error, d_scores @ k[chosen]
        np.add.at(dk, chosen, d_scores.T @ q[row])
    return _as_outputs(inputs, dq, dk, dw, softmax)


def run_tiled(op: IndexerGradOp, plan: IndexerPlan, inputs: Sequence[Array]) -> list[Array]:
    q, k, w, indices, target = _by_row(op, inputs)
    dq, dk, dw, softmax = (np.full(each.shape, np.nan) for each in (q, k, w, target))
    counts, first_keys = np.minimum(visible_keys(op), op.topk), _first_keys(op)
    vectors = VECTORS_PER_CORE * plan.cores
    share = ceil_div(op.key_rows, vectors)
    for vector in range(vectors):
        dk[vector * share : (vector + 1) * share] = 0
    skipped = np.flatnonzero(counts[: plan.starts[0]] == 0)
    dq[skipped] = dw[skipped] = softmax[skipped] = 0
    for start, end in list(pairwise([*plan.starts, op.query_rows]))[: plan.cores]:
        for row in range(start, end):
            dq[row] = dw[row] = softmax[row] = 0
            if not (count := counts[row]):
                continue
            chosen = first_keys[row] + indices[row, :count]
            gathered = k[chosen]
            tiles = [slice(at, at + KEY_TILE) for at in range(0, count, KEY_TILE)]
            scores = np.hstack([np.maximum(q[row] @ gathered[tile].T, 0) for tile in tiles])
            softmax[row, :count] = _softmax(w[row] @ scores)
            error = softmax[row, :count] - target[row, :count]
            for tile in tiles:
                d_scores = np.outer(w[row], error[tile]) * (scores[:, tile] > 0)
                dw[row] += scores[:, tile] @ error[tile]
                dq[row] += d_scores @ gathered[tile]
                np.add.at(dk, chosen[tile], d_scores.T @ q[row])
    return _as_outputs(inputs, dq, dk, dw, softmax)


def _softmax(logits: Array) -> Array:
    powers: Array = np.exp(logits - logits.max())
    return powers / float(powers.sum())


def _first_keys(op: IndexerGradOp) -> Integers:
    """Return where the keys of each row's request begin."""
    return np.cumsum([0, *op.each(op.kv_lens)])[:-1].repeat(op.each(op.q_lens))


def _by_row(op: IndexerGradOp, inputs: Sequence[Array]) -> list[Array]:
    heads, dim, topk = op.q_heads, op.head_dim, op.topk
    rows = ((heads, dim), (dim,), (heads,), (topk,), (topk,))
    return [tensor.reshape(-1, *row) for tensor, row in zip(inputs, rows, strict=False)]


def _as_outputs(inputs: Sequence[Array], *results: Array) -> list[Array]:
    return [each.reshape(inputs[at].shape) for each, at in zip(results, OUTPUT_LIKE, strict=True)]
