"""What a running engine's attention calls are like, and the order that suits one step."""

import threading
from bisect import bisect_left
from collections import Counter
from typing import TYPE_CHECKING, Any

import numpy as np

from tilefwk.base.arithmetic import Integers
from tilefwk.integrations.vllm import Release, log
from tilefwk.kinds.attention.order.dealing import Dealer
from tilefwk.kinds.attention.order.order_requests import dealer_for
from tilefwk.kinds.attention.order.reordering import reorder
from tilefwk.split import without_stalls

if TYPE_CHECKING:
    from tilefwk.serving.lookup import TilingCache

_STOCK_LAYER = "AscendAttentionBackendImpl"
_MOST_SWAPS = 4  # a step; more are made in the steps that follow


class Engine:
    """Raises LookupError or InputError, with the reason, for a model or chip it cannot help."""

    def __init__(self, config: Any, release: Release) -> None:
        from vllm.platforms import current_platform

        model, parallel, graphs = (
            config.model_config,
            config.parallel_config,
            config.compilation_config,
        )
        layers = [each.impl for each in graphs.static_forward_context.values() if _attends(each)]
        _require_plain_attention(config, layers)
        window = layers[0].sliding_window if layers else model.get_sliding_window()
        chip = current_platform.get_device_name()
        call = {
            "q_heads": model.get_num_attention_heads(parallel),
            "kv_heads": model.get_num_kv_heads(parallel),
            "head_dim": model.get_head_size(),
            "dtype": str(model.dtype).removeprefix("torch."),
        }
        mask = {"sparse_mode": "band", "pre_token": window, "next_token": 0} if window else {}
        self.release, self._masked = release, _dealer(chip, call | mask)
        is_masked = window or release.masks_decodes
        self._single = self._masked if is_masked else _dealer(chip, call | {"sparse_mode": 0})
        self._layers: int = model.get_num_layers(parallel) * parallel.pipeline_parallel_size
        graph_mode = getattr(graphs.cudagraph_mode, "name", "")
        self._graph_sizes = sorted(graphs.cudagraph_capture_sizes) if "FULL" in graph_mode else []
        has_other_kernel = graph_mode == "FULL_DECODE_ONLY" and not config.speculative_config
        sizes = config.additional_config.get("pa_shape_list") if has_other_kernel else None
        self._other_kernel_sizes = set(() if window else sizes or ())
        self._counters = _Counters() if parallel.rank == 0 else None  # the others do the same
        message = "tilefwk orders requests for %(q_heads)d/%(kv_heads)d heads of %(head_dim)d"
        log.info(f"{message} on %(chip)s", call | {"chip": chip})

    def choose(
        self, q_lens: list[int], kv_lens: Integers, held: tuple[int, ...], stock: list[int]
    ) -> list[tuple[int, int]]:
        """The positions to swap, in turn. `stock` is the order that vLLM alone would have."""
        padding = self._padding(q_lens)
        queries = (*q_lens, *q_lens[:1] * padding)
        is_single = queries.count(1) == len(queries)
        swaps, saved_us = [], 0.0
        if not (is_single and len(queries) in self._other_kernel_sizes):
            dealer, empty = self._single if is_single else self._masked, np.zeros(padding, np.int64)
            keys = np.append(kv_lens, empty)
            chosen = without_stalls(reorder, dealer, queries, keys, _MOST_SWAPS, held)
            swaps = _swaps(chosen.order)
            if self._counters:
                usual = reorder(dealer, queries, np.append(kv_lens[stock], empty), 0, held)
                saved_us = self._layers * (usual.time_us - chosen.time_us)
        if self._counters:
            self._counters.add(order_steps=1, order_swaps=len(swaps), order_saved_us=saved_us)
        return swaps

    def _padding(self, q_lens: list[int]) -> int:
        """The empty requests that fill a captured graph. They count towards the kernel's path."""
        tokens, sizes = q_lens[0] * len(q_lens), self._graph_sizes
        if not sizes or tokens > sizes[-1] or q_lens.count(q_lens[0]) < len(q_lens):
            return 0
        return int(sizes[bisect_left(sizes, tokens)] - tokens) // q_lens[0]


def _attends(layer: Any) -> bool:
    return hasattr(getattr(layer, "impl", None), "num_kv_heads")


def _require_plain_attention(config: Any, layers: list[Any]) -> None:
    model, parallel = config.model_config, config.parallel_config
    shards = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    others = {
        "MLA": model.use_mla,
        "layers that keep a state": model.is_hybrid or model.is_attention_free,
        "an encoder or pooling": model.is_encoder_decoder or model.runner_type != "generate",
        "a quantised KV cache": config.cache_config.cache_dtype
        not in ("auto", "bfloat16", "float16"),
        "context parallelism": shards > 1,
        "another attention kernel": any(type(each).__name__ != _STOCK_LAYER for each in layers),
        "attention sinks": any(getattr(each, "sinks", None) is not None for each in layers),
        "windows that differ by layer": len({each.sliding_window for each in layers}) > 1,
    }
    if reason := next((name for name, holds in others.items() if holds), None):
        raise LookupError(f"the model runs with {reason}")


def _dealer(chip: str, call: dict[str, Any]) -> Dealer:
    if dealer := dealer_for(chip, **call):
        return dealer
    heads = f"{call['dtype']} heads of {call['head_dim']}"
    raise LookupError(f"the kernel for {heads} on {chip} does not deal its work by position")


def _swaps(order: list[int]) -> list[tuple[int, int]]:
    """The fewest swaps that turn the given order into this one."""
    present, swaps = list(range(len(order))), []
    if order != present:
        for position, request in enumerate(order):
            if present[position] != request:
                other = present.index(request)
                present[position], present[other] = request, present[position]
                swaps.append((position, other))
    return swaps


class _Counters:
    """The store's, which is opened in the background: no step waits for it, or fails with it."""

    def __init__(self) -> None:
        self.cache: TilingCache | None = None
        self._waiting: Counter[str] = Counter()
        self.opening = threading.Thread(target=self._open, name="tilefwk-open", daemon=True)
        self.opening.start()

    def _open(self) -> None:
        try:
            from tilefwk.api import open_cache

            self.cache = open_cache()
        except Exception as error:  # noqa: BLE001
            log.warning("tilefwk orders requests, but cannot count what that saves: %s", error)

    def add(self, **amounts: float) -> None:
        self._waiting.update(amounts)
        while self.cache and self._waiting:
            self.cache.count(*self._waiting.popitem())
