"""A worker's part: it describes itself once, and from then on follows the engine's order.

Ranks sum their activations row by row, with no request ids. If two of them lined a batch up
differently, requests would get each other's answers and nothing would fail. So no rank decides.
"""

import os
from collections.abc import Callable
from functools import wraps
from importlib.metadata import distributions
from typing import Any

from tilefwk.integrations.vllm.wishes import log

# An attribute of a step's cached requests, which a runner passes on when it rebuilds the step.
ORDER_ATTRIBUTE = "tilefwk_order"


def enrol_all(core: Any, orders: bool) -> list[dict[str, Any]]:
    """Asks every rank what it runs, and with `orders` readies it. A failed one has an `error`."""

    def enrol_one(worker: Any) -> dict[str, Any]:  # nested, so that it travels by value
        try:
            from tilefwk.integrations.vllm.ranks import enrol

            return enrol(worker, orders)
        except Exception as error:  # noqa: BLE001  # or the other ranks' replies stay unread
            return {"error": f"{type(error).__name__}: {error}"}

    return list(core.collective_rpc(enrol_one))


def enrol(worker: Any, orders: bool) -> dict[str, Any]:
    """Describes a rank. Only it knows its chip, its layers, and the graphs as they were built."""
    from vllm import envs
    from vllm.platforms import current_platform

    config, runner = worker.vllm_config, worker.model_runner
    graphs = config.compilation_config
    impls = [getattr(layer, "impl", None) for layer in graphs.static_forward_context.values()]
    has_older_runner = hasattr(runner, "_may_reorder_batch")
    if orders and has_older_runner:  # the newer runner keeps the order of the step's own dict
        runner._may_reorder_batch = _following(runner, runner._may_reorder_batch)
    config.observability_config.cudagraph_metrics = True  # each result then names its graph
    try:
        chip = current_platform.get_device_name()
    except NotImplementedError:
        chip = current_platform.device_name
    return {
        "version": own_version(),
        "chip": str(chip),
        "has_older_runner": has_older_runner,
        "is_batch_invariant": bool(getattr(envs, "VLLM_BATCH_INVARIANT", False)),
        "graph_mode": getattr(graphs.cudagraph_mode, "name", "NONE"),
        "capture_sizes": sorted(graphs.cudagraph_capture_sizes or ()),
        "layers": [_layer(impl) for impl in impls if hasattr(impl, "num_kv_heads")],
    }


def own_version() -> str:
    found = (each for name in ("tilefwk", "tilefwk-runtime") for each in distributions(name=name))
    return next((each.version for each in found), "")


def _layer(impl: Any) -> dict[str, Any]:
    window, sinks = (getattr(impl, name, None) for name in ("sliding_window", "sinks"))
    return {"kernel": type(impl).__name__, "window": window, "has_sinks": sinks is not None}


def _following(runner: Any, put_decodes_first: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(put_decodes_first)
    def follow(step: Any) -> None:
        put_decodes_first(step)
        try:
            if wanted := getattr(step.scheduled_cached_reqs, ORDER_ATTRIBUTE, None):
                arrange(runner, step.num_scheduled_tokens, wanted)
        except Exception:  # noqa: BLE001  # vLLM would only log it, and go on with wrong answers
            log.exception("tilefwk ends this rank, since it cannot follow the others' order")
            os._exit(1)

    return follow


def arrange(runner: Any, tokens: dict[str, int], wanted: list[str]) -> None:
    """Puts these decodes in order, over the positions that they hold in the older runner."""
    batch = runner.input_batch
    if batch.req_ids[: len(wanted)] == wanted:
        return
    # Whatever the engine sent, only those move that the runner itself takes for decodes.
    places, count = batch.req_id_to_index, batch.num_reqs
    is_decode = (batch.num_computed_tokens_cpu[:count] >= batch.num_prompt_tokens[:count]).tolist()
    longest = runner.reorder_batch_threshold or 1
    wanted = [r for r in wanted if r in places and is_decode[places[r]] and tokens[r] <= longest]
    for position, request in zip(sorted(map(places.get, wanted)), wanted, strict=True):
        if (other := places[request]) != position:
            # vLLM swaps this tensor's rows through views, which leaves both with the second's.
            allowed = batch.allowed_token_ids_mask_cpu_tensor
            rows = None if allowed is None else allowed[[other, position]]
            batch.swap_states(position, other)
            if rows is not None:
                allowed[[position, other]] = rows
