"""The ops of each form of attention, from a layer's norm to its output projection."""

from typing import Any

from tilefwk.workload.model.architecture import Attention, GroupedQuery, Latent, Linear, Sparse
from tilefwk.workload.model.step import PAGE_SIZE, VALUE_BYTES, Step, share

UNKNOWN_LAYER = "tilefwk does not know this type of layer, so the times and the memory lack it"
_NO_TEMPLATE = "it has no tiling template, so the times lack it; its projections are among the ops"
_STATE_BYTES = 4  # linear attention keeps its state in fp32


def add_attention(step: Step, shape: Attention) -> None:
    if isinstance(shape, GroupedQuery):
        _grouped_query(step, shape)
    elif isinstance(shape, Latent):
        _latent(step, shape)
    elif isinstance(shape, Linear):
        _linear(step, shape)
    else:
        step.skip(shape.name[:60].replace("_", " "), UNKNOWN_LAYER)


def _grouped_query(step: Step, shape: GroupedQuery) -> None:
    hidden, family = step.model.hidden, step.model.family
    tokens, heads, dim = step.tokens, step.heads, shape.head_dim
    # With more chips than KV heads, each chip holds a copy of one.
    kv_heads = share(max(shape.kv_heads, step.chips), step.chips, "KV heads")
    width = (heads * (1 + shape.gated) + shape.projected * kv_heads) * dim
    step.linear("qkv_proj", tokens, width, hidden, bias=shape.qkv_bias)
    for name, count in (("q", heads), ("k", kv_heads))[: 1 + bool(shape.projected)]:
        if shape.qk_norm:
            rows = [count, dim] if family.qk_norm == "head" else [count * dim]
            step.norm(f"{name}_norm", *rows)
        if shape.rotary_dim:
            step.rotary(name, count, shape.rotary_dim)
    if shape.projected:
        step.cache("cache write", 2 * kv_heads * dim, shape.window or shape.chunk)
    fields = {"kv_heads": kv_heads, "head_dim": dim, "page_size": PAGE_SIZE}
    if shape.sparse:
        _sparse(step, shape.sparse, hidden)
    elif shape.window:
        band = {"sparse_mode": 4, "pre_token": shape.window - 1, "next_token": 0}
        _attend(step, "windowed attention", **fields, **band)
    elif shape.chunk:
        _attend(step, "chunked attention", **fields, **_chunks(step, shape.chunk))
    else:
        _attend(step, "attention", **fields)
    if shape.gated:
        output = [tokens, heads * dim]
        step.vector("output gate", "Sigmoid", output)
        step.vector("gated output", "Mul", output, output)
    step.linear("o_proj", tokens, hidden, heads * dim, bias=shape.qkv_bias and family.o_bias)


def _chunks(step: Step, size: int) -> dict[str, Any]:
    """Servers run each chunk that holds queries as a request of its own."""
    first = step.context - step.q_len
    starts = range(first - first % size, step.context, size)
    keys = [min(step.context - start, size) for start in starts]
    queries = [keys[0] - first % size, *keys[1:]]
    if len(keys) == 1:
        return {"kv_lens": keys[0]}
    return {"batch": len(keys), "q_lens": queries, "kv_lens": keys}


def _latent(step: Step, shape: Latent) -> None:
    """A dense prefill expands the cache into keys and values; all else attends to it as it is."""
    hidden, heads, tokens, rank = step.model.hidden, step.heads, step.tokens, shape.kv_rank
    qk_dim, cached_dim = shape.nope_dim + shape.rope_dim, rank + shape.rope_dim
    if shape.q_rank:
        step.linear("q_a_proj", tokens, shape.q_rank, hidden)
        step.norm("q_a_norm", shape.q_rank)
    step.linear("q_proj", tokens, heads * qk_dim, shape.q_rank or hidden)
    step.linear("kv_a_proj", tokens, cached_dim, hidden)
    step.norm("kv_a_norm", rank)
    step.rotary("q", heads, shape.rope_dim)
    step.rotary("k", 1, shape.rope_dim)
    step.cache("cache write", cached_dim)
    if step.q_len > 1 and not shape.sparse:
        step.matmul("kv_b_proj", step.context, heads * (shape.nope_dim + shape.value_dim), rank)
        _attend(step, "attention", kv_heads=heads, head_dim=qk_dim, head_dim_v=shape.value_dim)
    else:
        step.matmul("q_absorb", tokens, rank, shape.nope_dim, batch=heads, trans_b=False)
        if shape.sparse:
            _sparse(step, shape.sparse, shape.q_rank or hidden)
        else:
            sizes = {"kv_heads": 1, "head_dim": cached_dim, "head_dim_v": rank}
            _attend(step, "attention", **sizes, page_size=PAGE_SIZE)
        step.matmul("v_up_proj", tokens, shape.value_dim, rank, batch=heads, trans_b=False)
    step.linear("o_proj", tokens, hidden, heads * shape.value_dim)


def _sparse(step: Step, shape: Sparse, query_width: int) -> None:
    """Every chip runs the whole indexer, since all must choose the same keys."""
    tokens, hidden, dim = step.tokens, step.model.hidden, shape.head_dim
    if shape.heads:
        step.linear("indexer q_proj", tokens, shape.heads * dim, query_width)
        step.linear("indexer k_proj", tokens, dim, hidden)
        step.norm("indexer k_norm", dim, op="LayerNorm")
        step.matmul("indexer weights_proj", tokens, shape.heads, hidden)
        step.cache("indexer cache write", dim)
        step.skip("indexer", _NO_TEMPLATE)
    step.skip("sparse attention", _NO_TEMPLATE)


def _linear(step: Step, shape: Linear) -> None:
    tokens, hidden = step.tokens, step.model.hidden
    heads = share(shape.value_heads, step.chips, "value heads of linear attention")
    keys = shape.key_dim * share(shape.key_heads, step.chips, "key heads of linear attention")
    values = heads * shape.value_dim
    form = "linear" if shape.convolution else "lightning"
    step.linear(f"{form} in_proj", tokens, 2 * keys + 2 * values, hidden)  # Q, K, V and a gate
    if shape.convolution:
        step.matmul("linear decay_proj", tokens, 2 * heads, hidden)
    step.skip("linear attention", _NO_TEMPLATE)
    step.linear(f"{form} out_proj", tokens, hidden, values)
    history_bytes = max(shape.convolution - 1, 0) * (2 * keys + values) * VALUE_BYTES
    state_bytes = values * shape.key_dim * _STATE_BYTES
    step.kv_bytes += step.layers * step.batch * (state_bytes + history_bytes)


def _attend(step: Step, name: str, **own: Any) -> None:
    fields: dict[str, Any] = {"layout": "TND", "q_heads": step.heads, "batch": step.batch}
    fields |= {"q_lens": step.q_len, "kv_lens": step.context, "sparse_mode": 3 * (step.q_len > 1)}
    step.add("attention", f"{name} kv{step.context}", **fields | own)
