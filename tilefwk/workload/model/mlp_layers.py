"""The ops of a dense MLP and of a layer of experts, with the exchanges between its ranks."""

from typing import Any, Literal

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.dtypes import dtype_bits
from tilefwk.kinds.fixed.table import LONGEST_FUSED_TOKENS, expected_busy_experts
from tilefwk.workload.model.architecture import Experts
from tilefwk.workload.model.step import Step, share

# By vLLM Ascend's choice of an exchange.
_MOST_FUSED_RANKS = 32
_A2_LEAST_DISPATCH_RANKS, _A2_MOST_DISPATCH_EXPERTS = 16, 24
_ROUTING = "tokens choose their experts at random, and the expected number of them is busy"


def add_dense(step: Step, intermediate: int, prefix: str = "") -> None:
    width = share(intermediate, step.chips, "columns of the MLP")
    _mlp(step, prefix, step.tokens, width, step.model.hidden)


def add_experts(step: Step, experts: Experts) -> None:
    """Add the router, the experts and their exchanges. Other ranks send as many tokens as this."""
    tokens, hidden, width = step.tokens, step.model.hidden, experts.latent or step.model.hidden
    precise: dict[str, Any] = {"dtype": "fp32", "bits": 32} if experts.has_fp32_router else {}
    step.matmul("router", tokens, experts.count, hidden, **precise)
    step.vector("router top-k", "MoeGatingTopK", [tokens, experts.count])
    if experts.latent:
        step.matmul("experts narrowing", tokens, width, hidden)
        step.matmul("experts widening", tokens, hidden, width)
    exchange = _exchange(step, experts)
    if exchange == "gather":
        _gathered(step, experts, width)
        step.all_reduce()
    else:  # each tensor-parallel rank sends its slice of the tokens, and gathers the others'
        _sent(step, experts, width, exchange)
        step.collective("experts all-gather", "AllGather", tokens * width)
    if experts.shared_intermediate:
        add_dense(step, experts.shared_intermediate, "shared ")


def _exchange(step: Step, experts: Experts) -> Literal["gather", "dispatch", "all-to-all", "fused"]:
    """Return the way in which vLLM Ascend brings tokens to their experts."""
    serving, family = step.serving, step.chip.family
    ranks, fits = serving.expert_parallel, step.tokens <= serving.dispatch_tokens
    if ranks == 1 or ranks < serving.chips:
        return "gather"
    if family == "A2":
        is_spread = experts.count <= ranks * _A2_MOST_DISPATCH_EXPERTS
        return "dispatch" if fits and is_spread and ranks >= _A2_LEAST_DISPATCH_RANKS else "gather"
    if family == "A3" and serving.fused_moe and ranks <= _MOST_FUSED_RANKS:
        # No timing of a longer fused step is usable, so its parts stand for it.
        is_timed = ceil_div(step.tokens, step.chips) <= LONGEST_FUSED_TOKENS
        return "fused" if is_timed and step.model.activation == "SwiGlu" else "all-to-all"
    if fits:
        return "dispatch"
    return "gather" if family == "950" and ranks <= experts.per_token else "all-to-all"


def _gathered(step: Step, experts: Experts, width: int) -> None:
    senders = step.serving.chips // step.chips
    tokens = step.tokens * senders
    step.collective("experts all-gather", "AllGather", tokens * width, senders)
    _sorted(step, experts, tokens, width)
    _routed(step, experts, width)
    step.collective("experts reduce-scatter", "ReduceScatter", tokens * width, senders)


def _sent(step: Step, experts: Experts, width: int, exchange: str) -> None:
    ranks, tokens = step.serving.expert_parallel, ceil_div(step.tokens, step.chips)
    sizes: dict[str, Any] = {"tokens": tokens, "hidden": width, "topk": experts.per_token}
    if exchange == "fused":
        scheme, local = step.schemes["experts down_proj"], _local(step, experts)
        bits = dtype_bits(scheme.weights or step.model.dtype)
        step.hold(3 * local * width * experts.intermediate, bits + scheme.scale_bits)
        sizes |= {"inter": experts.intermediate, "experts": experts.count, "ep": ranks}
        dtype = f"w{bits}a{8 if scheme.activations else 16}" if bits < 16 else step.model.dtype
        step.fixed("experts", "DispatchFFNCombine", dtype=dtype, **sizes)
        return
    if exchange == "dispatch":
        step.fixed("experts dispatch", "MoeDistributeDispatchV2", **sizes)
        step.fixed("experts combine", "MoeDistributeCombineV2", **sizes)
    else:
        _sorted(step, experts, tokens, width)
        values = tokens * experts.per_token * width
        is_quantised = bool(step.schemes["experts down_proj"].activations)
        for sent in (values // (1 + is_quantised), values):  # only the way out is quantised
            step.collective("experts all-to-all", "AllToAll", sent, ranks)
    _routed(step, experts, width)


def _sorted(step: Step, experts: Experts, tokens: int, width: int) -> None:
    copies = [tokens, experts.per_token, width]
    step.vector("experts dispatch", "MoeInitRouting", [tokens, 1, width], shape=copies)
    step.vector("experts combine", "MoeFinalizeRouting", copies, [*copies[:2], 1], axis=1)


def _local(step: Step, experts: Experts) -> int:
    return share(experts.count, step.serving.expert_parallel, "experts", "expert")


def _routed(step: Step, experts: Experts, hidden: int) -> None:
    """Add the grouped matmuls of this rank's experts, whose idle ones read no weights."""
    groups, chips, local = step.serving.expert_parallel, step.serving.chips, _local(step, experts)
    tokens = step.tokens * chips // step.chips
    rows = ceil_div(tokens * experts.per_token, groups)
    expected = expected_busy_experts(experts.count, experts.per_token, tokens) / groups
    busy = min(max(round(expected), 1), rows)
    each, fuller = divmod(rows, busy)
    group_tokens = [each + 1] * fuller + [each] * (busy - fuller) + [0] * (local - busy)
    width = share(experts.intermediate, chips // groups, "columns of an expert")
    more = {"group_tokens": group_tokens, "trans_b": False, "assumed": [_ROUTING]}
    _mlp(step, "experts ", rows, width, hidden, **more)


def _mlp(step: Step, prefix: str, rows: int, width: int, hidden: int, **more: Any) -> None:
    op, down = step.model.activation, f"{prefix}down_proj"
    up, columns = ("gate_up_proj", 2 * width) if op.endswith("Glu") else ("up_proj", width)
    is_fused = op == "SwiGlu" and step.schemes[down].activations == "int8"
    more["bias"] = step.model.mlp_bias
    step.linear(prefix + up, rows, columns, hidden, **more)
    step.vector(prefix + op.lower(), "DequantSwigluQuant" if is_fused else op, [rows, columns])
    step.linear(down, rows, hidden, width, is_quantised=is_fused, **more)
