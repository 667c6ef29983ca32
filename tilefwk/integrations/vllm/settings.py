"""What a running engine is: its record for the store, and the attention calls that it makes."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.vllm.ranks import own_version
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.storage.recordings import RecordedServer

Rank = Mapping[str, Any]  # a reply of `ranks.enrol`

_STOCK_KERNEL = "AscendAttentionBackendImpl"
_SHARED_BY_RANKS = ("version", "chip", "has_older_runner", "is_batch_invariant")
_PACKAGES = ("vllm", "vllm-ascend", "torch-npu")


def installed_versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def served_attention(config: Any, ranks: Sequence[Rank]) -> ServedAttention:
    """Describes the calls that an order is for. Raises LookupError if none may be sent."""
    model, parallel, rank = config.model_config, config.parallel_config, ranks[0]
    if len(ranks) < parallel.tensor_parallel_size * parallel.pipeline_parallel_size:
        raise LookupError("each rank has an engine of its own, as under `external_launcher`")
    _require_agreement(ranks)
    layers = [layer for each in ranks for layer in each["layers"]]
    served = ServedAttention(
        rank["chip"],
        _ascend_release(installed_versions()),
        model.get_num_attention_heads(parallel),
        model.get_num_kv_heads(parallel),
        model.get_head_size(),
        _dtype(model),
        windows=tuple(layer["window"] for layer in layers),
        is_latent=model.use_mla,
        is_hybrid=model.is_hybrid,
        has_sinks=any(layer["has_sinks"] for layer in layers),
        has_other_kernel=any(layer["kernel"] != _STOCK_KERNEL for layer in layers),
        generates=model.runner_type == "generate" and not model.is_encoder_decoder,
        kv_cache_dtype=config.cache_config.cache_dtype,
        context_parallel=parallel.decode_context_parallel_size
        * parallel.prefill_context_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
        data_parallel=parallel.data_parallel_size,
        draft_tokens=draft_tokens(config),
        async_scheduling=bool(config.scheduler_config.async_scheduling),
        asks_for_newer_runner=not rank["has_older_runner"],
        is_batch_invariant=rank["is_batch_invariant"],
        graph_mode=rank["graph_mode"],
        capture_sizes=tuple(rank["capture_sizes"]),
        additional_config=_switches(config.additional_config),
    )
    if reason := served.why_unordered():
        raise LookupError(reason)
    return served


def recorded_server(
    config: Any, ranks: Sequence[Rank], order: str, why_unordered: str
) -> RecordedServer:
    """Describes the server for the store. Its key holds all that a verdict depends on."""
    rank = next((each for each in ranks if "error" not in each), None)
    if rank is None:
        raise LookupError(f"no rank can describe itself ({ranks[0]['error']})")
    model, parallel, scheduler = (
        config.model_config,
        config.parallel_config,
        config.scheduler_config,
    )
    versions, name = installed_versions(), str(model.served_model_name or model.model)
    settings = {
        "model": str(model.model),
        "chip": rank["chip"],
        "versions": versions,
        "release": _release(versions.get("vllm", "")),
        "dtype": _dtype(model),
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "tensor_parallel": parallel.tensor_parallel_size,
        "pipeline_parallel": parallel.pipeline_parallel_size,
        "data_parallel": parallel.data_parallel_size,
        "expert_parallel": bool(parallel.enable_expert_parallel),
        "max_num_seqs": scheduler.max_num_seqs,
        "max_num_batched_tokens": scheduler.max_num_batched_tokens,
        "max_model_len": model.max_model_len,
        "async_scheduling": bool(scheduler.async_scheduling),
        "draft_tokens": draft_tokens(config),
        "draft_method": getattr(config.speculative_config, "method", None) or "",
        "graph_mode": rank["graph_mode"],
        "capture_sizes": rank["capture_sizes"] if rank["graph_mode"] != "NONE" else [],
        "has_older_runner": rank["has_older_runner"],
        "additional_config": _switches(config.additional_config),
    }
    text = model.hf_config.to_json_string(use_diff=False)
    model_config = json.loads(text, parse_constant=lambda _: None)
    key = digest(canonical_json([name, settings, model_config]))
    engines = (getattr(parallel, "data_parallel_index", 0) or 0) + 1
    settings |= {  # which may differ from one start, or one engine, to the next
        "data_parallel": max(parallel.data_parallel_size, engines),
        "kv_pool_tokens": _kv_pool_tokens(config),
        "order": order,
        "why_unordered": why_unordered,
    }
    return RecordedServer(key, name, settings, model_config, time.time())


def draft_tokens(config: Any) -> int:
    return getattr(config.speculative_config, "num_speculative_tokens", None) or 0


def _require_agreement(ranks: Sequence[Rank]) -> None:
    shared = {name: ranks[0].get(name) for name in _SHARED_BY_RANKS} | {"version": own_version()}
    for number, rank in enumerate(ranks):
        if "error" in rank:
            raise LookupError(f"rank {number} cannot follow an order ({rank['error']})")
        for name, value in shared.items():
            if rank[name] != value:
                raise LookupError(f"rank {number} has the {name} {rank[name]}, and not {value}")


def _ascend_release(versions: Mapping[str, str]) -> str:
    """Gives vLLM's release, if vllm-ascend is for it. A source build bears an older number."""
    release, ascend = _release(versions.get("vllm", "")), versions.get("vllm-ascend")
    if not ascend:
        raise LookupError("vllm-ascend is not installed")
    if _release(ascend) != release and ".dev" not in ascend:
        raise LookupError(f"vllm-ascend {ascend} is not the one for vLLM {release}")
    return release


def _release(version_text: str) -> str:
    return ".".join(version_text.split(".")[:2])


def _dtype(model: Any) -> str:
    return str(model.dtype).removeprefix("torch.")


def _kv_pool_tokens(config: Any) -> int | None:
    cache = config.cache_config
    if config.model_config.is_hybrid or not cache.num_gpu_blocks:  # states take blocks too
        return getattr(cache, "kv_cache_size_tokens", None)
    return int(cache.num_gpu_blocks * cache.block_size)


def _switches(section: Any) -> dict[str, Any]:
    """Keeps the numbers of `--additional-config`. Its texts are paths and addresses."""
    kept: dict[str, Any] = {}
    for name, value in section.items() if isinstance(section, Mapping) else ():
        if isinstance(value, Mapping):
            kept[str(name)] = _switches(value)
        elif all(isinstance(n, int) for n in (value if isinstance(value, list) else [value])):
            kept[str(name)] = value
    return kept
