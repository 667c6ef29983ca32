"""The ops of each form of attention, from a layer's norm to its output projection."""

from typing import Any

from tilefwk.base.arithmetic import ceil_div
from tilefwk.workload.model.architecture import (
    Attention,
    Compressed,
    GroupedQuery,
    Latent,
    Linear,
    Sparse,
)
from tilefwk.workload.model.serving_shape import Batch
from tilefwk.workload.model.step import PAGE_SIZE, VALUE_BYTES, Cache, Step, share

UNKNOWN_LAYER = "tilefwk does not know this type of layer, so the times and the memory lack it"
_TIMED_STATE_BYTES = 128 * 128 * 4  # of one head of the delta rule, in all its timings
_UNPOOLED_VALUE_BYTES = 8  # a compressor keeps a value and its score, both in fp32


def add_attention(step: Step, shape: Attention) -> None:
    if isinstance(shape, GroupedQuery):
        _grouped_query(step, shape)
    elif isinstance(shape, Latent):
        _latent(step, shape)
    elif isinstance(shape, Compressed):
        _compressed(step, shape)
    elif isinstance(shape, Linear):
        _linear(step, shape)
    else:
        step.skip(shape.name[:60].replace("_", " "), UNKNOWN_LAYER)
    step.all_reduce()


def _grouped_query(step: Step, shape: GroupedQuery) -> None:
    hidden, family, batch = step.model.hidden, step.model.family, step.batch
    tokens, dim = step.tokens, shape.head_dim
    heads = share(shape.heads, step.chips, "query heads")
    # With more chips than KV heads, each chip holds a copy of one.
    kv_heads = share(max(shape.kv_heads, step.chips), step.chips, "KV heads")
    kv_width = kv_heads * sum((dim, shape.value_dim)[: shape.projected])
    width = heads * (dim + shape.value_dim * (shape.gate == "value")) + kv_width
    step.linear("qkv_proj", tokens, width, hidden, bias=shape.qkv_bias)
    for name, count in (("q", heads), ("k", kv_heads))[: 1 + bool(shape.projected)]:
        if shape.qk_norm:
            rows = [count, dim] if family.qk_norm == "head" else [count * dim]
            step.norm(f"{name}_norm", *rows)
        if shape.rotary_dim:
            step.rotary(name, count, shape.rotary_dim)
    if shape.projected:
        step.cache("cache write", kv_heads * (dim + shape.value_dim), shape.window or shape.chunk)
    fields = {"q_heads": heads, "kv_heads": kv_heads, "head_dim": dim, "page_size": PAGE_SIZE}
    fields["head_dim_v"] = shape.value_dim
    if shape.sparse:
        _indexer(step, shape.sparse, hidden)
        sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": dim, "topk": shape.sparse.keys}
        _over_keys(step, "sparse attention", "SparseAttentionScore", **sizes)
    elif shape.window:
        band = {"sparse_mode": 4, "pre_token": shape.window - 1, "next_token": 0}
        _attend(step, "windowed attention", batch, **fields, **band)
    elif shape.chunk:
        _attend(step, "chunked attention", _chunks(batch, shape.chunk), **fields)
    else:
        _attend(step, "attention", batch, **fields)
    if shape.gate == "head":
        step.matmul("head gate", tokens, heads, hidden)
    if shape.gate:
        step.gate(heads * shape.value_dim, heads * (shape.gate == "head"))
    has_bias = shape.qkv_bias and family.o_bias
    step.linear("o_proj", tokens, hidden, heads * shape.value_dim, bias=has_bias)


def _chunks(batch: Batch, size: int) -> Batch:
    """Return each chunk that holds queries as a request of its own, as servers run them."""
    q_lens, kv_lens = [], []
    for q_len, kv_len in zip(batch.q_lens, batch.kv_lens, strict=True):
        first = max(kv_len - q_len, 0)
        for start in range(first - first % size, kv_len, size):
            kv_lens.append(min(kv_len - start, size))
            q_lens.append(kv_lens[-1] - max(first - start, 0))
    return Batch(tuple(q_lens), tuple(kv_lens), batch.padded_tokens)


def _latent(step: Step, shape: Latent) -> None:
    """Add MLA. A dense prefill expands the cache; all else attends to the cache as it is."""
    hidden, heads, tokens, rank = step.model.hidden, step.heads, step.tokens, shape.kv_rank
    qk_dim, cached_dim = shape.nope_dim + shape.rope_dim, rank + shape.rope_dim
    if shape.q_rank:
        step.linear("q_a_proj", tokens, shape.q_rank, hidden)
        step.norm("q_a_norm", shape.q_rank)
    step.linear("q_proj", tokens, heads * qk_dim, shape.q_rank or hidden)
    step.linear("kv_a_proj", tokens, cached_dim, hidden)
    step.norm("kv_a_norm", rank)
    if shape.has_rotary:
        step.rotary("q", heads, shape.rope_dim)
        step.rotary("k", 1, shape.rope_dim)
    step.cache("cache write", cached_dim)
    absorbed, expanded = (
        (step.batch, None) if shape.sparse else step.batch.parts(step.longest_decode)
    )
    if expanded:
        width = heads * (shape.nope_dim + shape.value_dim)
        step.matmul("kv_b_proj", sum(expanded.kv_lens), width, rank)
        sizes = {"kv_heads": heads, "head_dim": qk_dim, "head_dim_v": shape.value_dim}
        _attend(step, "attention", expanded, q_heads=heads, **sizes)
    if absorbed:
        rows = absorbed.tokens
        step.matmul("q_absorb", rows, rank, shape.nope_dim, batch=heads, trans_b=False)
        if shape.sparse:
            _indexer(step, shape.sparse, shape.q_rank or hidden, shape.rope_dim)
            sizes = {"heads": heads, "head_dim": cached_dim, "topk": shape.sparse.keys}
            _over_keys(step, "sparse attention", "SparseFlashAttention", kv_heads=1, **sizes)
        else:
            sizes = {"kv_heads": 1, "head_dim": cached_dim, "head_dim_v": rank}
            _attend(step, "attention", absorbed, q_heads=heads, **sizes, page_size=PAGE_SIZE)
        step.matmul("v_up_proj", rows, shape.value_dim, rank, batch=heads, trans_b=False)
    if shape.is_gated:
        step.linear("gate_proj", tokens, heads * shape.value_dim, hidden)
        step.gate(heads * shape.value_dim)
    step.linear("o_proj", tokens, hidden, heads * shape.value_dim)


def _indexer(step: Step, shape: Sparse, query_width: int, rope_dim: int = 0) -> None:
    """Add an indexer. Unless each KV head chooses for itself, every chip runs the whole of it."""
    tokens, hidden, dim = step.tokens, step.model.hidden, shape.head_dim
    if not (heads := ceil_div(shape.heads, step.chips) if shape.block else shape.heads):
        return
    step.linear("indexer q_proj", tokens, heads * dim, query_width)
    step.linear("indexer k_proj", tokens, dim, hidden)
    step.norm("indexer k_norm", dim, op="LayerNorm")
    if rope_dim:
        step.rotary("indexer q", heads, rope_dim)
        step.rotary("indexer k", 1, rope_dim)
    if not shape.block:
        step.matmul("indexer weights_proj", tokens, heads, hidden)
    step.cache("indexer cache write", dim)
    guess = "an indexer of blocks was never timed" * bool(shape.block)
    sizes = {"heads": heads, "head_dim": dim, "topk": shape.keys}
    _over_keys(step, "indexer", "LightningIndexer", guess=guess, **sizes)


def _compressed(step: Step, shape: Compressed) -> None:
    hidden, heads, tokens, dim = step.model.hidden, step.heads, step.tokens, shape.head_dim
    groups = share(shape.output_groups, step.chips, "groups of the attention's output")
    step.linear("q_a_proj", tokens, shape.q_rank, hidden)
    step.norm("q_a_norm", shape.q_rank)
    step.linear("q_proj", tokens, heads * dim, shape.q_rank)
    step.norm("q_norm", heads, dim)
    step.linear("kv_a_proj", tokens, dim, hidden)
    step.norm("kv_a_norm", dim)
    for name, count in (("q", heads), ("k", 1), ("output", heads)):
        step.rotary(name, count, shape.rope_dim)
    step.cache("cache write", dim, shape.window)
    if shape.ratio:
        _compressor(step, f"compressor by {shape.ratio}", dim, shape.ratio, dim)
    if sparse := shape.sparse:
        index_dim, rows = sparse.head_dim, tokens * sparse.heads
        # Its keys are int8, each with one 16-bit scale.
        _compressor(step, "indexer compressor", index_dim, shape.ratio, index_dim // 2 + 1)
        step.linear("indexer q_proj", tokens, sparse.heads * index_dim, shape.q_rank)
        step.rotary("indexer q", sparse.heads, shape.rope_dim)
        step.matmul("indexer weights_proj", tokens, sparse.heads, hidden)
        for name, count in (("q", rows), ("k", max(tokens // shape.ratio, 1))):
            step.matmul(f"indexer {name} rotation", count, index_dim, index_dim, bits=0)
            step.vector(f"indexer {name} quant", "DynamicQuant", [count, index_dim])
        sizes = {"heads": sparse.heads, "head_dim": index_dim, "topk": sparse.keys}
        op = "VllmAscendQuantLightningIndexerV2"
        _over_keys(step, "indexer", op, dtype="int8", ratio=shape.ratio, **sizes)
    sizes = {"heads": heads, "kv_heads": 1, "head_dim": dim, "topk": sparse.keys if sparse else 0}
    sizes |= {"window": shape.window, "ratio": shape.ratio}
    name = f"attention pooled by {shape.ratio}" if shape.ratio else "windowed attention"
    _over_keys(step, name, "SparseAttnSharedkv", **sizes)
    rank = shape.output_rank
    step.matmul("o_a_proj", tokens, rank, heads * dim // groups, batch=groups, trans_b=False)
    step.matmul("o_proj", tokens, hidden, groups * rank)


def _compressor(step: Step, name: str, dim: int, ratio: int, cached_values: int) -> None:
    hidden, width = step.model.hidden, dim * (2 if ratio == 4 else 1)  # groups of four overlap
    step.hold(2 * hidden * width)
    step.keep(Cache(width * _UNPOOLED_VALUE_BYTES, pooled=ratio))
    step.fixed(name, "Compressor", tokens=step.tokens, hidden=hidden, head_dim=dim, ratio=ratio)
    step.cache(f"{name} cache write", cached_values, ratio=ratio)


def _linear(step: Step, shape: Linear) -> None:
    tokens, hidden, form, dim = step.tokens, step.model.hidden, shape.form, shape.key_dim
    heads = share(shape.value_heads, step.chips, "value heads of linear attention")
    # Mamba's groups are copied where there are too few, as KV heads are.
    groups = max(shape.key_heads, step.chips * (form == "mamba"))
    key_heads = share(groups, step.chips, "key heads of linear attention")
    keys, values = key_heads * dim, heads * shape.value_dim
    channels, name = 2 * keys + values, "linear" if form == "delta" else form
    step.linear(f"{name} in_proj", tokens, channels + values * (not shape.has_narrow_gate), hidden)
    if form != "lightning":
        step.matmul(f"{name} decay_proj", tokens, heads * (1 + (form == "delta")), hidden)
        step.vector(f"{name} decay", "Softplus", [tokens, heads])
    for part in ["forget"] * (form == "kimi") + ["gate"] * shape.has_narrow_gate:
        step.matmul(f"{name} {part}_a_proj", tokens, dim, hidden)
        step.matmul(f"{name} {part}_b_proj", tokens, values, dim)
    if form in ("delta", "kimi"):
        step.vector(f"{name} qk_norm", "L2Normalize", [tokens, key_heads, dim], axis=-1, times=2)
    _recurrence(step, shape, heads, key_heads, channels)
    step.norm(f"{name} norm", heads, shape.value_dim)
    step.linear(f"{name} out_proj", tokens, hidden, values)


def _recurrence(step: Step, shape: Linear, heads: int, key_heads: int, channels: int) -> None:
    """Add the convolution and the core. Other forms go by a delta rule with as large a state."""
    state_bytes = heads * shape.value_dim * shape.key_dim * shape.state_value_bytes
    history = shape.convolution - 1 + step.serving.draft_tokens if shape.convolution else 0
    # Each draft position has a state of its own, since any of them may be the last one accepted.
    step.keep(
        Cache(state_bytes=state_bytes * step.longest_decode + history * channels * VALUE_BYTES)
    )
    is_timed = shape.form in ("delta", "kimi") and state_bytes == heads * _TIMED_STATE_BYTES
    guess = "" if is_timed else "it is that of a delta rule with as large a state"
    sizes = {"heads": ceil_div(state_bytes, _TIMED_STATE_BYTES), "kv_heads": key_heads}
    decodes, prefills = step.batch.parts(step.longest_decode)
    for part, op in ((decodes, "RecurrentGatedDeltaRule"), (prefills, "ChunkGatedDeltaRuleFwd")):
        if part:
            own: dict[str, Any] = {"requests": len(part.q_lens), "tokens": sum(part.q_lens)}
            if taps := shape.convolution:
                step.fixed("convolution", "CausalConv1d", hidden=channels, window=taps, **own)
            step.fixed("linear attention", op, guess, head_dim=128, **own | sizes)


def _over_keys(step: Step, name: str, op: str, **own: Any) -> None:
    """Add an op without a tiling whose time depends on the requests' lengths."""
    batch = step.batch
    own |= {"requests": len(batch.q_lens), "tokens": sum(batch.q_lens)}
    step.fixed(f"{name} kv{max(batch.kv_lens)}", op, kv_len=batch.effective_kv_len, **own)


def _attend(step: Step, name: str, batch: Batch, **own: Any) -> None:
    """Add the stock attention. Equal decodes are followed by empty ones that fill their graph."""
    q_len, padding = max(batch.q_lens), 0
    if q_len == min(batch.q_lens) <= step.longest_decode:
        padding = (batch.tokens - sum(batch.q_lens)) // q_len
    fields: dict[str, Any] = {"layout": "TND", "sparse_mode": 3 * (q_len > 1)}
    fields |= {
        "q_lens": batch.q_lens + (q_len,) * padding,
        "kv_lens": batch.kv_lens + (0,) * padding,
    }
    step.add("attention", f"{name} kv{max(step.batch.kv_lens)}", **fields | own)
