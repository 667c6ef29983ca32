"""The steps of a served model, each with the kernels that one chip launches."""

from collections.abc import Iterator, Mapping
from typing import Any

from tilefwk.base.arithmetic import ceil_div
from tilefwk.workload.model.architecture import Architecture, Experts, Layer
from tilefwk.workload.model.attention_layers import add_attention
from tilefwk.workload.model.quantisation import Scheme
from tilefwk.workload.model.serving_shape import ServingShape
from tilefwk.workload.model.step import VALUE_BYTES, Step, share

LayerCounts = Mapping[tuple[Layer, tuple[tuple[str, Scheme], ...]], int]
"""How often each distinct layer occurs, with the schemes of its linear ops."""

_PREFILL_CHUNK_TOKENS = 8192  # servers feed a longer prompt in chunks
_BETWEEN_CHIPS = "it moves data between chips, and has no tiling template"


def model_steps(model: Architecture, layers: LayerCounts, serving: ServingShape) -> Iterator[Step]:
    """For each context length, a prefill step and a decode step of each batch size."""
    contexts = tuple(dict.fromkeys(serving.context_lengths))
    for context in contexts:
        q_len = min(context, _PREFILL_CHUNK_TOKENS)
        yield filled(Step(model, serving, f"prefill {context}", 1, q_len, context), layers)
    for batch in dict.fromkeys(serving.batch_sizes):
        for context in contexts:
            yield filled(Step(model, serving, f"decode b{batch}", batch, 1, context), layers)


def filled(step: Step, layers: LayerCounts) -> Step:
    for (layer, schemes), count in layers.items():
        step.layers, step.schemes = count, dict(schemes)
        _layer(step, layer)
    step.layers = 1
    _ends(step)
    return step


def _layer(step: Step, layer: Layer) -> None:
    model, family = step.model, step.model.family
    stream, gamma = [step.tokens, model.hidden], [model.hidden]
    op, weights = (
        ("AddLayerNorm", [gamma] * 2) if family.norm == "layer" else ("AddRmsNorm", [gamma])
    )
    step.vector("norm", op, stream, stream, *weights, times=min(family.norms, 2))
    if family.norms == 4:
        step.norm("output norm", model.hidden, times=2)
    add_attention(step, layer.attention)
    if layer.intermediate:
        _dense(step, "", layer.intermediate)
    if layer.experts:
        _experts(step, layer.experts)
    if width := model.layer_input:
        step.matmul("layer input gate", step.tokens, width, model.hidden)
        step.vector("layer input gelu", "GeGlu", [step.tokens, 2 * width])
        step.matmul("layer input proj", step.tokens, model.hidden, width)
        step.norm("layer input norm", model.hidden)
    if step.chips > 1:
        step.skip("all-reduce", _BETWEEN_CHIPS, times=2)


def _ends(step: Step) -> None:
    """The embeddings, which are only looked up, and the output layer."""
    model, words = step.model, ceil_div(step.model.vocabulary, step.chips)
    if width := len(model.layers) * model.layer_input:
        step.matmul("layer inputs", step.tokens, ceil_div(width, step.chips), model.hidden)
        step.weights_bytes += ceil_div(model.layer_vocabulary, step.chips) * width * VALUE_BYTES
    if words:  # only each request's last token is sampled
        step.matmul("lm_head", step.batch, words, model.hidden)
    if not model.is_tied:
        step.weights_bytes += words * model.hidden * VALUE_BYTES


def _experts(step: Step, experts: Experts) -> None:
    """Chips beyond the tensor-parallel ones send tokens here from batches of their own."""
    groups, tokens, hidden = step.serving.expert_parallel, step.tokens, step.model.hidden
    local = share(experts.count, groups, "experts", "expert")
    senders = max(groups // step.chips, 1)
    routed = ceil_div(tokens * experts.per_token * senders, groups)
    width = share(experts.intermediate, max(step.chips // groups, 1), "columns of an expert")
    copies = [tokens, experts.per_token, hidden]
    step.matmul("router", tokens, experts.count, hidden)
    step.vector("router top-k", "MoeGatingTopK", [tokens, experts.count])
    if groups == 1:
        step.vector("experts dispatch", "MoeInitRouting", [tokens, 1, hidden], shape=copies)
    group_tokens = [(routed + expert) // local for expert in reversed(range(local))]
    assumed = ["tokens are routed evenly"]
    _mlp(step, "experts ", routed, width, group_tokens=group_tokens, trans_b=False, assumed=assumed)
    if groups == 1:
        step.vector("experts combine", "MoeFinalizeRouting", copies, [*copies[:2], 1], axis=1)
    else:
        step.skip("expert dispatch and combine", _BETWEEN_CHIPS)
    if experts.shared_intermediate:
        _dense(step, "shared ", experts.shared_intermediate)


def _dense(step: Step, prefix: str, intermediate: int) -> None:
    _mlp(step, prefix, step.tokens, share(intermediate, step.chips, "columns of the MLP"))


def _mlp(step: Step, prefix: str, rows: int, width: int, **more: Any) -> None:
    hidden, op, down = step.model.hidden, step.model.family.activation, f"{prefix}down_proj"
    up, columns = ("up_proj", width) if op == "Gelu" else (f"{prefix}gate_up_proj", 2 * width)
    is_fused = op == "SwiGlu" and step.schemes[down].activations == "int8"
    more["bias"] = step.model.mlp_bias
    step.linear(up, rows, columns, hidden, **more)
    step.vector(prefix + op.lower(), "DequantSwigluQuant" if is_fused else op, [rows, columns])
    step.linear(down, rows, hidden, width, is_quantised=is_fused, **more)
