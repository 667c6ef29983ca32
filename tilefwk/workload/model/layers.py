"""The kernels that one chip launches in one step, as the fields of a workload file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError
from tilefwk.workload.model.architecture import Architecture, Experts, GroupedQuery, Latent
from tilefwk.workload.model.serving_shape import ServingShape

Fields = dict[str, Any]

_PAGE_SIZE = 128  # vLLM Ascend's block size
_PREFILL_CHUNK_TOKENS = 8192  # servers feed a longer prompt in chunks


def model_fields(model: Architecture, serving: ServingShape) -> Iterator[Fields]:
    """For each context length, a prefill step and a decode step of each batch size."""
    contexts = tuple(dict.fromkeys(serving.context_lengths))
    steps = [
        _Step(model, serving, f"prefill {length}", 1, min(length, _PREFILL_CHUNK_TOKENS), (length,))
        for length in contexts
    ]
    for batch in dict.fromkeys(serving.batch_sizes):
        steps += [_Step(model, serving, f"decode b{batch}", batch, 1, (kv,)) for kv in contexts]
    for step in steps:
        name = step.name + f" kv{step.contexts[0]}" * (step.q_len == 1 and len(contexts) > 1)
        yield from (fields | {"step": name} for fields in step.kernels() if fields["count"])


def _share(total: int, chips: int, what: str, parallelism: str = "tensor") -> int:
    if total % chips:
        problem = f"{chips} chips cannot share {total} {what} evenly"
        raise InputError(problem, f"change the {parallelism}-parallel size")
    return total // chips


@dataclass(frozen=True)
class _Step:
    model: Architecture
    serving: ServingShape
    name: str
    batch: int
    q_len: int
    contexts: tuple[int, ...]

    @property
    def tokens(self) -> int:
        return self.batch * self.q_len

    @property
    def chips(self) -> int:
        return self.serving.tensor_parallel

    @property
    def heads(self) -> int:
        return _share(self.model.heads, self.chips, "query heads")

    def kernels(self) -> Iterator[Fields]:
        model, layers = self.model, self.model.layers
        stream = [self.tokens, model.hidden]
        yield self.vector("norm", 2 * layers, "AddRmsNorm", stream, stream, [model.hidden])
        if isinstance(model.attention, Latent):
            yield from self.latent(model.attention)
        else:
            yield from self.grouped_query(model.attention)
        if dense_layers := layers - (model.experts.layers if model.experts else 0):
            yield from self.mlp("", dense_layers, model.intermediate)
        if model.experts:
            yield from self.experts(model.experts)
        if model.vocabulary:  # only each request's last token is sampled
            words = ceil_div(model.vocabulary, self.chips)
            yield self.matmul("lm_head", 1, self.batch, words, model.hidden)

    def grouped_query(self, shape: GroupedQuery) -> Iterator[Fields]:
        layers, hidden, heads, dim = (
            self.model.layers,
            self.model.hidden,
            self.heads,
            shape.head_dim,
        )
        # With more chips than KV heads, each chip holds a copy of one.
        kv_heads = _share(max(shape.kv_heads, self.chips), self.chips, "KV heads")
        width = (heads + 2 * kv_heads) * dim
        yield from self.linear("qkv_proj", layers, self.tokens, width, hidden, bias=shape.qkv_bias)
        for name, count in (("q", heads), ("k", kv_heads)):
            if shape.qk_norm:
                yield self.vector(
                    f"{name}_norm", layers, "RmsNorm", [self.tokens, count, dim], [dim]
                )
            yield self.rotary(name, count, dim)
        fields = {"kv_heads": kv_heads, "head_dim": dim, "page_size": _PAGE_SIZE}
        yield from self.attention("attention", layers - shape.windowed_layers, fields)
        band = {"sparse_mode": 4, "pre_token": shape.window - 1, "next_token": 0}
        yield from self.attention("windowed attention", shape.windowed_layers, fields | band)
        yield from self.linear("o_proj", layers, self.tokens, hidden, heads * dim)

    def latent(self, shape: Latent) -> Iterator[Fields]:
        """Prefill expands the cache into keys and values; decode attends to it as it is."""
        layers, hidden, heads, tokens = (
            self.model.layers,
            self.model.hidden,
            self.heads,
            self.tokens,
        )
        qk_dim, cached_dim = shape.nope_dim + shape.rope_dim, shape.kv_rank + shape.rope_dim
        if rank := shape.q_rank:
            yield from self.linear("q_a_proj", layers, tokens, rank, hidden)
            yield self.vector("q_a_norm", layers, "RmsNorm", [tokens, rank], [rank])
        yield from self.linear("q_proj", layers, tokens, heads * qk_dim, shape.q_rank or hidden)
        rank = shape.kv_rank
        yield from self.linear("kv_a_proj", layers, tokens, cached_dim, hidden)
        yield self.vector("kv_a_norm", layers, "RmsNorm", [tokens, rank], [rank])
        yield self.rotary("q", heads, shape.rope_dim)
        yield self.rotary("k", 1, shape.rope_dim)
        if self.q_len > 1:
            width = heads * (shape.nope_dim + shape.value_dim)
            yield self.matmul("kv_b_proj", layers, self.contexts[0], width, rank)
            fields = {"kv_heads": heads, "head_dim": qk_dim, "head_dim_v": shape.value_dim}
            yield from self.attention("attention", layers, fields)
        else:
            by_head = {"batch": heads, "trans_b": False}
            yield self.matmul("q_absorb", layers, tokens, rank, shape.nope_dim) | by_head
            fields = {"kv_heads": 1, "head_dim": cached_dim, "head_dim_v": rank}
            yield from self.attention("attention", layers, fields | {"page_size": _PAGE_SIZE})
            yield self.matmul("v_up_proj", layers, tokens, shape.value_dim, rank) | by_head
        yield from self.linear("o_proj", layers, tokens, hidden, heads * shape.value_dim)

    def experts(self, experts: Experts) -> Iterator[Fields]:
        """Chips beyond the tensor-parallel ones send tokens here from batches of their own."""
        groups = self.serving.expert_parallel
        local = _share(experts.count, groups, "experts", "expert")
        senders = max(groups // self.chips, 1)
        routed = ceil_div(self.tokens * experts.per_token * senders, groups)
        width = _share(experts.intermediate, max(self.chips // groups, 1), "columns of an expert")
        yield self.matmul("router", experts.layers, self.tokens, experts.count, self.model.hidden)
        yield from self.gated(
            "experts ",
            experts.layers,
            routed,
            width,
            group_tokens=[(routed + expert) // local for expert in reversed(range(local))],
            trans_b=False,
            assumed=["tokens are routed evenly"],
        )
        if experts.shared_intermediate:
            yield from self.mlp("shared ", experts.layers, experts.shared_intermediate)

    def mlp(self, prefix: str, count: int, intermediate: int) -> Iterator[Fields]:
        width = _share(intermediate, self.chips, "columns of the MLP")
        return self.gated(prefix, count, self.tokens, width)

    def gated(
        self, prefix: str, count: int, rows: int, width: int, **more: Any
    ) -> Iterator[Fields]:
        hidden = self.model.hidden
        yield from self.linear(f"{prefix}gate_up_proj", count, rows, 2 * width, hidden, **more)
        yield self.vector(f"{prefix}swiglu", count, "SwiGlu", [rows, 2 * width])
        yield from self.linear(f"{prefix}down_proj", count, rows, hidden, width, **more)

    def attention(self, name: str, count: int, fields: Fields) -> Iterator[Fields]:
        for context in self.contexts:
            yield {
                **self.op("attention", f"{name} kv{context}", count),
                "layout": "TND",
                "q_heads": self.heads,
                "batch": self.batch,
                "q_lens": self.q_len,
                "kv_lens": context,
                "sparse_mode": 3 if self.q_len > 1 else 0,
                **fields,
            }

    def linear(
        self, name: str, count: int, m: int, n: int, k: int, **more: Any
    ) -> Iterator[Fields]:
        """A matmul by weights that W8A8 quantises."""
        product = self.matmul(name, count, m, n, k) | more
        if self.serving.w8a8:
            yield self.vector(f"{name} quant", count, "DynamicQuant", [m, k])
            product |= {"dtype": "int8", "out_dtype": self.model.dtype}
            product |= {"weight_format": "FRACTAL_NZ", "trans_b": False}
        yield product

    def matmul(self, name: str, count: int, m: int, n: int, k: int) -> Fields:
        return {**self.op("matmul", name, count), "m": m, "n": n, "k": k, "trans_b": True}

    def rotary(self, name: str, heads: int, dim: int) -> Fields:
        shape, angles = [1, self.tokens, heads, dim], [1, self.tokens, 1, dim]
        op = "RotaryPositionEmbedding"
        return self.vector(f"{name}_rotary", self.model.layers, op, shape, angles, angles)

    def vector(self, name: str, count: int, op: str, *inputs: list[int]) -> Fields:
        return {**self.op("vector", name, count), "op": op, "inputs": list(inputs)}

    def op(self, kind: str, name: str, count: int) -> Fields:
        name = f"{self.name} {name}"
        return {"kind": kind, "name": name, "count": count, "dtype": self.model.dtype}
