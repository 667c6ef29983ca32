"""The op behind a profiler's row of sparse attention, linear attention or the fused MoE.

Collectives, dispatch and combine stay as they were measured: much of their time is waiting.
"""

from collections.abc import Callable
from math import prod
from statistics import mean
from typing import Any

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.errors import InputError
from tilefwk.kinds.fixed.record import FixedOp
from tilefwk.kinds.profiled import ProfiledKernel, Slot

Fields = dict[str, Any]

_INDEX_DTYPES = ("int32", "int64")
_PAGE_TOKENS = _WINDOW_TOKENS = 128
_INDEXED_RATIO, _DENSE_RATIO = 4, 128  # DeepSeek-V4's two ways to pool keys
_USUAL_RANKS = 16
_INT4_IN_A_WORD = 8


class _Row:
    """A row's inputs by dtype and rank, since an omitted one may leave no slot."""

    def __init__(self, kernel: ProfiledKernel) -> None:
        self.kernel = kernel
        self.assumed: list[str] = []
        slots = [slot for slot in kernel.inputs if slot.elements]
        self.values = [slot for slot in slots if slot.dtype not in _INDEX_DTYPES]
        self._indices = [slot for slot in slots if slot.dtype in _INDEX_DTYPES]

    def indices(self, *ranks: int) -> list[Slot]:
        return [slot for slot in self._indices if len(slot.shape) in ranks]

    def queries(self) -> Fields:
        """Return the sizes of an op whose first input is the queries, over a paged cache."""
        *tokens, heads, head_dim = self.values[0].shape
        # A block table and a list of lengths both have an entry for each request.
        counts = [slot.shape[0] for slot in self.indices(2) + self.indices(1)]
        requests = tokens[0] if tokens[1:] else min(next(iter(counts), 1), tokens[0])
        return {"requests": requests, "tokens": prod(tokens), "heads": heads, "head_dim": head_dim}

    def started_requests(self, tokens: int) -> int:
        """Return the requests of an op that lists where each starts, and where the last ends."""
        starts = next((slot.elements for slot in self.indices(1)), tokens + 1)
        return max(min(starts - 1, tokens), 1)

    def kv_len(self, sizes: Fields, enough: int = 0) -> int:
        """Return the mean of --kv-lens, else a length past which the time no longer grows."""
        given = [int(each) for each in self.kernel.attributes.get("kv_lens", "").split(",") if each]
        requests: int = sizes["requests"]
        q_len: int = ceil_div(sizes["tokens"], requests)
        if len(given) in (1, requests):
            self.assumed.append("KV lengths from --kv-lens")
            return max(round(mean(given)), q_len)
        if enough:
            self.assumed.append(f"every request has at least {enough:,} keys")
            return max(enough, q_len)
        count = f", and --kv-lens gives {len(given)}" if given else ""
        problem = f"the profile does not record the KV lengths of these {requests} requests{count}"
        raise InputError(problem, "give --kv-lens one number, or one for each request")


def from_profile(kernel: ProfiledKernel) -> FixedOp | None:
    name = kernel.op_type.removeprefix("aclnn")
    if (reader := _READERS.get(name)) is None:
        return None
    row = _Row(kernel)
    try:
        fields = {"op": name, "dtype": row.values[0].dtype} | reader(row)
    except InputError:
        raise
    except (IndexError, ValueError):
        problem = f"the inputs are not those of {kernel.op_type} that tilefwk knows"
        raise InputError(
            problem, "describe it in a workload file, as an op of kind fixed"
        ) from None
    return FixedOp.parse(fields | {"assumed": row.assumed})


def _sparse_attention(row: _Row) -> Fields:
    sizes, (query, pool, *others) = row.queries(), row.values
    rotary = (each.shape[-1] for each in others if each.shape[:-1] == query.shape[:-1])
    sizes["head_dim"] += next(rotary, 0)
    topk = row.indices(3, 4)[0].shape[-1]
    return sizes | {"dtype": pool.dtype, "topk": topk, "kv_len": row.kv_len(sizes, topk)}


def _indexer(row: _Row) -> Fields:
    sizes, outputs = row.queries(), [slot for slot in row.kernel.outputs if slot.elements]
    if "Vllm" in row.kernel.op_type:
        row.assumed.append(f"the indexer's keys are pooled by {_INDEXED_RATIO}, as in DeepSeek-V4")
        sizes["ratio"] = _INDEXED_RATIO
    return sizes | {"topk": outputs[0].shape[-1] if outputs else 0, "kv_len": row.kv_len(sizes)}


def _shared_kv_attention(row: _Row) -> Fields:
    sizes, inputs = row.queries() | {"window": _WINDOW_TOKENS}, row.kernel.inputs
    if sum(len(slot.shape) == 4 for slot in row.values[1:]) < 2:  # it has no pooled cache
        return sizes | {"kv_len": row.kv_len(sizes, _WINDOW_TOKENS)}
    keeps_slots = not all(slot.elements for slot in inputs[:5])
    chosen = [slot for slot in inputs[4:5] if slot.elements] if keeps_slots else row.indices(3, 4)
    if not chosen:
        return sizes | {"ratio": _DENSE_RATIO, "kv_len": row.kv_len(sizes)}
    topk = chosen[-1].shape[-1]
    kv_len = row.kv_len(sizes, topk * _INDEXED_RATIO)
    return sizes | {"ratio": _INDEXED_RATIO, "topk": topk, "kv_len": kv_len}


def _block_sparse_attention(row: _Row) -> Fields:
    sizes, topk = row.queries(), row.indices(3, 4)[0].shape[-1] * _PAGE_TOKENS
    kv_heads = prod(row.values[1].shape[1:]) // (_PAGE_TOKENS * sizes["head_dim"])
    return sizes | {"kv_heads": kv_heads, "topk": topk, "kv_len": row.kv_len(sizes, topk)}


def _compressor(row: _Row) -> Fields:
    x, weight, _, *others = row.values
    width, hidden = weight.shape
    ratio = min(each.shape[0] for each in others if each.shape[1:] == (width,))
    head_dim = width // (2 if ratio == _INDEXED_RATIO else 1)
    return {"tokens": x.elements // hidden, "hidden": hidden, "head_dim": head_dim, "ratio": ratio}


def _streams(row: _Row) -> Fields:
    residual = max((each for each in row.values if each.shape[2:]), key=lambda each: each.elements)
    *tokens, streams, hidden = residual.shape
    return {"tokens": prod(tokens), "heads": streams, "hidden": hidden}


def _recurrence(row: _Row) -> Fields:
    (_, key_heads, _), (tokens, heads, head_dim) = row.values[1].shape, row.values[2].shape
    sizes = {"tokens": tokens, "heads": heads, "kv_heads": key_heads, "head_dim": head_dim}
    return sizes | {"requests": row.started_requests(tokens)}


def _chunked(row: _Row) -> Fields:
    """Read any kernel of the chunked rule, whose tensors are 1 x heads x tokens x width."""
    shapes = [each.shape for each in row.values if len(each.shape) == 4]
    _, _, tokens, head_dim = shapes[0]
    heads = [shape[1] for shape in shapes if shape[2] == tokens]
    return {"tokens": tokens, "heads": max(heads), "kv_heads": min(heads), "head_dim": head_dim}


def _convolution(row: _Row) -> Fields:
    taps, channels = sorted(row.values[1].shape)
    tokens = row.values[0].elements // channels
    sizes = {"tokens": tokens, "hidden": channels, "window": taps}
    return sizes | {"requests": row.started_requests(tokens)}


def _fused_experts(row: _Row) -> Fields:
    tokens, hidden = row.values[0].shape
    _, down = (slot for slot in row.kernel.inputs if slot.shape[2:] and slot.elements > hidden)
    is_4_bit = row.kernel.op_type.endswith("W4A8") or down.dtype in ("int4", "int32")
    packed = {"int32": _INT4_IN_A_WORD, "int8": 1 + is_4_bit}.get(down.dtype or "", 1)
    topk, *_ = (slot.shape[1] for slot in row.indices(2) if slot.shape[0] == tokens)
    row.assumed.append(f"{_USUAL_RANKS} ranks send tokens to experts that they choose at random")
    return {
        "dtype": "w4a8" if is_4_bit else "w8a8" if down.dtype == "int8" else down.dtype,
        "tokens": tokens,
        "hidden": hidden,
        "inter": down.elements * packed // (down.shape[0] * hidden),
        "topk": topk,
        "experts": down.shape[0] * _USUAL_RANKS,
        "ep": _USUAL_RANKS,
    }


_READERS: dict[str, Callable[[_Row], Fields]] = {
    name: reader
    for names, reader in {
        "SparseFlashAttention KvQuantSparseFlashAttention": _sparse_attention,
        "LightningIndexer LightningIndexerQuant": _indexer,
        "VllmQuantLightningIndexer VllmAscendQuantLightningIndexerV2": _indexer,
        "SparseAttnSharedkv KvQuantSparseAttnSharedkv": _shared_kv_attention,
        "SparseAttentionScore": _block_sparse_attention,
        "Compressor": _compressor,
        "HcPre HcPost": _streams,
        "RecurrentGatedDeltaRule": _recurrence,
        "ChunkGatedDeltaRuleFwd ChunkGatedDeltaRuleFwdPrepare ChunkFwdH ChunkFwdO": _chunked,
        "CausalConv1d": _convolution,
        "DispatchFFNCombine DispatchFFNCombineBF16 DispatchFFNCombineW4A8": _fused_experts,
    }.items()
    for name in names.split()
}
