"""The table of ops without a tiling: the fields that each needs, its work and its time.

docs/accuracy.md has the errors of these forms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.hardware import Chip
from tilefwk.kinds.fixed.sizes import Sizes
from tilefwk.kinds.record import NoTimingsError
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import hbm_us

LONGEST_FUSED_TOKENS = 64  # of one rank; the timings of the fused MoE end here
_LATENT_KEY, _LATENT_VALUE = 576, 512
_RUN_KEYS = 128  # DeepSeek-V4 attends to contiguous keys in runs of so many
_TIMED_POOLED_ENTRIES = 32
_TIMED_INDEXER_KEYS, _TIMED_INDEXER_REQUESTS = 20_000, 3
_STATE_VALUE_BYTES = 4
_MOST_RANKS = {"A2": 8, "A3": 32}
_SMALL_SLICE_BYTES, _SMALL_REDUCTION_BYTES = 2**20, 8 * 2**20  # A3 changes its algorithm here
_BYTES_PER_US_PER_GBPS, _FLOPS_PER_US_PER_TFLOPS = 1e3, 1e6


class FixedCost(NamedTuple):
    start_us: float
    work_us: float
    flops: float = 0.0  # those that the cubes must do
    hbm_bytes: float = 0.0  # each counted once, however often it is read
    guess: str = ""  # why the published timings do not reach these sizes


@dataclass(frozen=True)
class FixedRow:
    needs: str  # the names of the fields that must be given
    pipe: str  # what its time is spent on
    cost: Callable[[Sizes, Chip, Constants], FixedCost]
    """Raises NoTimingsError for a chip on which nothing is known of the op."""


def _sparse_attention(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    """Time a kernel in which one cube core gathers all the keys of a token, for all heads."""
    width = op.head_dim or _LATENT_KEY
    token_us = constants["gather_key_us"] * op.chosen * width / _LATENT_KEY
    pairs = min(op.pairs, op.tokens * op.chosen) / 2  # early queries have fewer keys to choose from
    return FixedCost(
        constants["attention_start_us"],
        ceil_div(op.tokens, chip.cube_cores) * token_us,
        2 * op.heads * pairs * (width + _LATENT_VALUE),
        op.batch * op.chosen * width * op.value_bytes,
        "no 8-bit cache was timed" * (op.value_bytes < 2),
    )


def _indexer(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    width = op.head_dim or 128
    keys_bytes = op.batch * op.entries * width * op.value_bytes
    scores_us = constants["indexer_pair_cycles"] * op.pairs / (chip.cube_cores * chip.clock_mhz)
    is_timed = op.kv_len <= _TIMED_INDEXER_KEYS and op.batch <= _TIMED_INDEXER_REQUESTS
    reach = f"{_TIMED_INDEXER_KEYS:,} keys or {_TIMED_INDEXER_REQUESTS} requests"
    return FixedCost(
        constants["indexer_start_us"],
        scores_us + hbm_us(chip, keys_bytes, constants["keys_hbm_share"]),
        2 * op.heads * width * op.pairs,
        keys_bytes,
        "" if is_timed else f"no timing has more than {reach}",
    )


def _dense_us(flops: float, keys_bytes: float, chip: Chip, constants: Constants) -> float:
    """Time attention to contiguous keys, by the slower of its products and its reads."""
    reads_us: float = hbm_us(chip, keys_bytes, constants["keys_hbm_share"])
    return max(flops / (constants["product_tflops"] * _FLOPS_PER_US_PER_TFLOPS), reads_us)


def _shared_kv_attention(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    """Time DeepSeek-V4's attention to a window, and to chosen pooled entries or to all of them."""
    width = op.head_dim or _LATENT_VALUE
    window = min(op.window or _RUN_KEYS, op.kv_len)
    gathered = op.chosen if op.ratio else 0
    token_us = constants["window_pass_us"] * (ceil_div(window, _RUN_KEYS) + bool(op.ratio))
    token_us += constants["gather_key_us"] * gathered * width / _LATENT_KEY
    work_us = ceil_div(op.tokens, chip.cube_cores) * token_us
    key_flops, key_bytes = 4 * op.heads * width, op.batch * width * op.value_bytes
    dense = op.entries if op.ratio and not op.topk else 0
    if dense > _RUN_KEYS:
        rest = 1 - _RUN_KEYS / dense
        work_us += rest * _dense_us(key_flops * op.pairs, key_bytes * dense, chip, constants)
    guess = "no decode of a known length was timed" * (op.tokens < _RUN_KEYS * op.batch)
    if dense > _TIMED_POOLED_ENTRIES:
        guess = f"no timing has more than {_TIMED_POOLED_ENTRIES} pooled entries"
    keys = window + gathered + dense
    flops = key_flops * op.tokens * keys / 2
    return FixedCost(constants["attention_start_us"], work_us, flops, key_bytes * keys, guess)


def _block_sparse_attention(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    flops = 4 * op.heads * op.head_dim * min(op.pairs, op.tokens * op.chosen)
    keys_bytes = 2 * op.batch * op.kv_heads * op.chosen * op.head_dim * op.value_bytes
    work_us = _dense_us(flops, keys_bytes, chip, constants)
    return FixedCost(
        constants["attention_start_us"], work_us, flops, keys_bytes, "it was never timed"
    )


def _compressor(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    width = op.head_dim * (2 if op.ratio == 4 else 1)  # groups of four overlap
    flops = 4 * op.tokens * op.hidden * width
    work_us = flops / (constants["product_tflops"] * _FLOPS_PER_US_PER_TFLOPS)
    moved_bytes = 2 * op.hidden * (2 * width + op.tokens)
    return FixedCost(constants["compressor_start_us"], work_us, flops, moved_bytes)


def _streams(name: str, op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    """Time the mixing of residual streams into one, or the spreading of one over them."""
    values = op.tokens * op.hidden * (op.heads or 4)
    moved_bytes = 2 * (values + op.tokens * op.hidden)
    start_us, value_us = constants[f"{name}_start_us"], constants[f"{name}_value_us"]
    return FixedCost(start_us, value_us * values, hbm_bytes=moved_bytes)


def _recurrence(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    """Time a kernel that reads each request's state, and writes one for each token."""
    state_bytes = op.heads * (op.head_dim or 128) ** 2 * _STATE_VALUE_BYTES
    requests = op.requests or op.tokens
    work_us = hbm_us(chip, (requests + op.tokens) * state_bytes, constants["state_hbm_share"])
    guess = "no step with drafts was timed" * (op.tokens > requests)
    return FixedCost(constants["recurrent_start_us"], work_us, 0, requests * state_bytes, guess)


def _chunked(share: float, op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    """Time the chunked delta rule, or that `share` of it which is one of the 950's kernels."""
    width = op.head_dim or 128
    work_us = share * constants["chunk_head_us"] * op.tokens * op.heads * (width / 128) ** 2
    moved_bytes = share * 4 * op.tokens * width * (op.heads + op.kv_heads)
    return FixedCost(constants["recurrent_start_us"], work_us, hbm_bytes=moved_bytes)


def _chunked_from_host(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    return _chunked(1.0, op, chip, constants)._replace(start_us=constants["chunk_host_us"])


def _convolution(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    values = op.tokens * op.hidden
    work_us = constants["convolution_value_us"] * values
    guess = "only a prefill was timed" * (op.tokens < _RUN_KEYS * op.batch)
    return FixedCost(constants["convolution_start_us"], work_us, hbm_bytes=2 * values, guess=guess)


def expected_busy_experts(experts: int, topk: int, tokens: int) -> float:
    """Return how many of all `experts` get a token, if each token picks `topk` at random."""
    return experts * (1 - (1 - topk / experts) ** tokens)


def _most_busy_experts(op: Sizes) -> float:
    """Return the expected largest number of busy experts on any rank, for which all others wait."""
    ranks = op.ep or 1
    local = op.experts / ranks
    chance = expected_busy_experts(op.experts, op.topk, op.tokens * ranks) / op.experts
    deviation = math.sqrt(local * chance * (1 - chance))
    return min(local * chance + deviation * NormalDist().inv_cdf(ranks / (ranks + 1)), local)


def _fused_experts(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    busy, weights = op.busy_experts or _most_busy_experts(op), 3 * op.hidden * op.inter
    moved_bytes, flops = max(busy, 1) * weights * op.value_bytes, 2 * op.tokens * op.topk * weights
    work_us = hbm_us(chip, moved_bytes, constants["experts_hbm_share"])
    guess = "no 4-bit weights were timed" * (op.value_bytes < 1)
    if op.tokens > LONGEST_FUSED_TOKENS:
        work_us += flops / (constants["product_tflops"] * _FLOPS_PER_US_PER_TFLOPS)
        guess = f"no usable timing has more than {LONGEST_FUSED_TOKENS} tokens"
    return FixedCost(constants["experts_start_us"], work_us, flops, moved_bytes, guess)


def _dispatch(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    if chip.family != "A3":
        raise NoTimingsError(f"no timing of it is published for the {chip.family}")
    work_us = constants["dispatch_value_us"] * op.tokens * op.hidden * op.topk
    guess = "its line goes through a few timings, and is not validated"
    return FixedCost(constants["dispatch_start_us"], work_us, guess=guess)


def _collective(op: Sizes, chip: Chip, constants: Constants) -> FixedCost:
    if op.ranks > (most := _MOST_RANKS.get(chip.family, 0)):
        reach = f"more than {most} ranks of " * bool(most)
        raise NoTimingsError(f"no timing of it is published for {reach}the {chip.family}")
    passes = 2 if op.op == "AllReduce" else 1
    return (_over_mesh if chip.family == "A2" else _over_switch)(op, passes, constants)


def _over_mesh(op: Sizes, passes: int, constants: Constants) -> FixedCost:
    """Time a collective among cards of which each pair has a link of its own."""
    growth = op.ranks ** constants["mesh_growth"]
    rate = constants["mesh_link_gbps"] * _BYTES_PER_US_PER_GBPS
    work_us, floor_us = passes * op.buffer_bytes / (op.ranks * rate), constants["mesh_floor_us"]
    start_us = max(passes * constants["mesh_latency_us"] * growth, floor_us * growth - work_us)
    return FixedCost(start_us, work_us)


def _over_switch(op: Sizes, passes: int, constants: Constants) -> FixedCost:
    growth = op.ranks ** constants["switch_growth"]
    sent = passes * op.buffer_bytes * (op.ranks - 1) / op.ranks / _BYTES_PER_US_PER_GBPS
    if op.ranks == 2:
        sent /= constants["pair_share"]
    if op.op == "AllToAll":
        return FixedCost(
            constants["exchange_latency_us"] * growth, sent / constants["exchange_gbps"]
        )
    if op.buffer_bytes < (_SMALL_REDUCTION_BYTES if passes == 2 else op.ranks * _SMALL_SLICE_BYTES):
        return FixedCost(constants["switch_latency_us"] * growth, sent / constants["small_gbps"])
    started = FixedCost(constants["large_start_us"], sent / constants["large_gbps"])
    steady_us = sent / constants["steady_gbps"]
    return started if started.start_us + started.work_us > steady_us else FixedCost(0.0, steady_us)


_ROWS = {
    "AllReduce AllGather ReduceScatter AllToAll": FixedRow(
        "ranks buffer_bytes", "link", _collective
    ),
    "MoeDistributeDispatchV2 MoeDistributeCombineV2": FixedRow(
        "tokens hidden topk", "link", _dispatch
    ),
    "DispatchFFNCombine DispatchFFNCombineBF16 DispatchFFNCombineW4A8": FixedRow(
        "tokens hidden inter topk experts", "MTE2", _fused_experts
    ),
    "SparseFlashAttention KvQuantSparseFlashAttention": FixedRow(
        "tokens kv_len heads topk", "MTE2", _sparse_attention
    ),
    "LightningIndexer LightningIndexerQuant VllmQuantLightningIndexer "
    "VllmAscendQuantLightningIndexerV2": FixedRow("tokens kv_len heads", "cube", _indexer),
    "SparseAttnSharedkv KvQuantSparseAttnSharedkv": FixedRow(
        "tokens kv_len heads", "MTE2", _shared_kv_attention
    ),
    "SparseAttentionScore": FixedRow(
        "tokens kv_len heads kv_heads head_dim topk", "MTE2", _block_sparse_attention
    ),
    "Compressor": FixedRow("tokens hidden head_dim ratio", "cube", _compressor),
    "HcPre": FixedRow("tokens hidden", "vector", partial(_streams, "mix")),
    "HcPost": FixedRow("tokens hidden", "vector", partial(_streams, "spread")),
    "RecurrentGatedDeltaRule": FixedRow("tokens heads", "MTE2", _recurrence),
    "ChunkGatedDeltaRuleFwd": FixedRow("tokens heads", "cube", partial(_chunked, 1.0)),
    "ChunkGatedDeltaRulePipeline": FixedRow("tokens heads", "cube", _chunked_from_host),
    # The shares of the 950's three kernels are those of its one published timing.
    "ChunkGatedDeltaRuleFwdPrepare": FixedRow("tokens heads", "cube", partial(_chunked, 0.54)),
    "ChunkFwdH": FixedRow("tokens heads", "cube", partial(_chunked, 0.28)),
    "ChunkFwdO": FixedRow("tokens heads", "cube", partial(_chunked, 0.18)),
    "CausalConv1d": FixedRow("tokens hidden", "vector", _convolution),
}
TABLE = {name: row for names, row in _ROWS.items() for name in names.split()}
