"""The KV pool of one data-parallel rank."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from math import prod

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_SEQUENCE_TOKENS
from tilefwk.workload.model.served import ServedModel
from tilefwk.workload.model.step import PAGE_SIZE
from tilefwk.workload.server.command import ServeCommand
from tilefwk.workload.server.record import Server

UTILISATION_FLAG = "gpu-memory-utilization"
GIB = 2**30
# Activations and what lies outside torch. A server measures them as it starts; this is a guess.
RESERVE_BYTES = 4 * GIB
_DEFAULT_UTILISATION = 0.92


@dataclass(frozen=True)
class KvPool:
    """Sizes are those of all pipeline stages together, for one tensor-parallel rank."""

    size_bytes: int
    tokens: int | None  # None for a model whose cache does not grow with a request
    longest: int  # the longest request that it holds alone
    utilisation: float
    is_stated: bool  # by a flag, so that nothing was guessed


def kv_pool(command: ServeCommand, server: Server, model: ServedModel) -> KvPool:
    """Return the pool. Raises InputError only if the server cannot start whatever it reserves."""
    utilisation, stages = _utilisation(command), server.pipeline_parallel
    shards = context_ranks(command)
    usable_bytes = int(utilisation * model.chip.memory_bytes)
    weights_bytes = _weights_bytes(command, server, model)
    most_bytes = stages * usable_bytes - weights_bytes
    size_bytes = most_bytes - stages * RESERVE_BYTES
    stated = stages * (command.integer("kv-cache-memory-bytes") or 0)
    if blocks := command.integer("num-gpu-blocks-override"):
        stated = int(blocks * PAGE_SIZE * model.kv_bytes_per_token)
    if stated:
        most_bytes = size_bytes = stated

    def longest_in(pool_bytes: int) -> int:
        lengths = range(1, MAX_SEQUENCE_TOKENS + 1)
        return bisect_right(lengths, pool_bytes * shards, key=model.request_bytes)

    size_bytes = max(size_bytes, 0)
    pages = model.kv_bytes_per_token and size_bytes * shards // (
        model.kv_bytes_per_token * PAGE_SIZE
    )
    tokens = int(pages) * PAGE_SIZE if model.kv_bytes_per_token else None
    pool = KvPool(size_bytes * shards, tokens, longest_in(size_bytes), utilisation, bool(stated))
    if _sizes_are_sure(command, model):
        if most_bytes <= 0:
            problem = (
                f"the weights take {weights_bytes / stages / GIB:.1f} GiB of each chip, and "
                f"vLLM may use {usable_bytes / GIB:.1f} GiB of a {model.chip.name}"
            )
            fix = "raise --tensor-parallel-size, serve quantised weights, or name the chip by --soc"
            raise InputError(problem, fix, command.place("tensor-parallel-size"))
        is_fitted = command.word("max-model-len") in ("-1", "auto")
        if not is_fitted and longest_in(most_bytes) < server.max_model_len:
            problem = (
                f"the KV pool on a {model.chip.name} cannot hold one request of --max-model-len, "
                f"which is {server.max_model_len:,} tokens"
            )
            shorter = f"give --max-model-len {pool.longest}, or " * (pool.longest > PAGE_SIZE)
            fix = f"{shorter}raise --tensor-parallel-size or --{UTILISATION_FLAG}"
            raise InputError(problem, fix, command.place("max-model-len"))
    return pool


def context_ranks(command: ServeCommand) -> int:
    """Return the ranks over which one request's cache is spread."""
    names = ("decode-context-parallel-size", "prefill-context-parallel-size")
    return prod(command.integer(name) or 1 for name in names)


def _weights_bytes(command: ServeCommand, server: Server, model: ServedModel) -> int:
    """Return a rank's weights. The ranks that share a prompt share the experts too."""
    ranks, given = command.integer("prefill-context-parallel-size") or 1, model.deployment
    if ranks == 1 or not model.architecture.experts:
        return model.weights_bytes
    experts = given.expert_parallel * (ranks if server.expert_parallel else 1)
    wider = replace(given, data_parallel=given.data_parallel * ranks, expert_parallel=experts)
    return replace(model, deployment=wider).weights_bytes


def _sizes_are_sure(command: ServeCommand, model: ServedModel) -> bool:
    """Return False where the weights or the cache may be smaller than the config says."""
    is_guessed = model.deployment.w8a8 or command.word("quantization") not in (None, "ascend")
    is_narrower = command.word("kv-cache-dtype") not in (None, "auto", "bfloat16", "float16")
    return not (is_guessed or is_narrower or model.warnings or command.all_of("cpu-offload-gb"))


def _utilisation(command: ServeCommand) -> float:
    text = command.word(UTILISATION_FLAG)
    try:
        share = _DEFAULT_UTILISATION if text is None else float(text)
    except ValueError:
        share = 0
    if not 0 < share <= 1:
        raise command.invalid(UTILISATION_FLAG, text or "", "give a share of 1, such as 0.92")
    return share
