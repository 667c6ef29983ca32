"""A whole step: the model's layers, its two ends, and the passes that draft the next tokens."""

from collections.abc import Mapping

from tilefwk.base.arithmetic import ceil_div
from tilefwk.workload.model.architecture import Layer
from tilefwk.workload.model.attention_layers import add_attention
from tilefwk.workload.model.mlp_layers import add_dense, add_experts
from tilefwk.workload.model.quantisation import Scheme
from tilefwk.workload.model.serving_shape import Batch
from tilefwk.workload.model.step import Step

Schemes = tuple[tuple[str, Scheme], ...]  # by linear op


def add_layers(step: Step, layers: Mapping[tuple[Layer, Schemes], int]) -> None:
    """Add each distinct layer as often as it occurs, the embeddings and the output layer."""
    for (layer, schemes), count in layers.items():
        step.runs, step.held, step.schemes = count, count, dict(schemes)
        _layer(step, layer)
    step.runs = step.held = 1
    model, words = step.model, ceil_div(step.model.vocabulary, step.chips)
    if width := len(model.layers) * model.layer_input:
        step.matmul("layer inputs", step.tokens, ceil_div(width, step.chips), model.hidden)
        step.hold(ceil_div(model.layer_vocabulary, step.chips) * width)
    if not model.is_tied:
        step.hold(words * model.hidden)
    # A prompt's last token is sampled, and every token of a decode is checked.
    sampled = sum(q_len if q_len <= step.longest_decode else 1 for q_len in step.batch.q_lens)
    if words:
        step.matmul("lm_head", sampled, words, model.hidden)


def add_drafts(step: Step, schemes: Schemes) -> None:
    """Add a pass of the draft layer on the step's tokens, then passes on one a request."""
    model, batch, passes = step.model, step.batch, step.serving.draft_tokens
    step.prefix, step.schemes = "draft ", dict(schemes)
    step.runs, step.held = 1, max(model.draft_layers, 1)
    _draft(step)
    if passes > 1:
        step.runs, step.held = passes - 1, 0
        is_padded = max(batch.q_lens) <= step.longest_decode
        padded = batch.padded_tokens // step.longest_decode * is_padded
        step.batch = Batch((1,) * len(batch.q_lens), batch.kv_lens, padded)
        _draft(step)
        step.batch = batch


def _draft(step: Step) -> None:
    """Add one pass, which joins a token's embedding with the model's last state."""
    model, words = step.model, ceil_div(step.model.vocabulary, step.chips)
    step.norm("input norm", model.hidden, times=2)
    step.matmul("input_proj", step.tokens, model.hidden, 2 * model.hidden)
    _layer(step, model.draft)
    if words:  # it shares the model's weights
        step.matmul("lm_head", len(step.batch.q_lens), words, model.hidden, bits=0)


def _layer(step: Step, layer: Layer) -> None:
    model, tokens = step.model, step.tokens
    _norms(step, bool(layer.attention) + bool(layer.intermediate or layer.experts))
    if layer.attention:
        add_attention(step, layer.attention)
    if layer.intermediate:
        add_dense(step, layer.intermediate)
    if layer.experts:
        add_experts(step, layer.experts)
    elif layer.intermediate:
        step.all_reduce()
    if width := model.layer_input:
        step.matmul("layer input gate", tokens, width, model.hidden)
        step.vector("layer input gelu", "GeGlu", [tokens, 2 * width])
        step.matmul("layer input proj", tokens, model.hidden, width)
        step.norm("layer input norm", model.hidden)


def _norms(step: Step, blocks: int) -> None:
    """Add what takes each block's input from the residual, and adds its output to that."""
    model, family = step.model, step.model.family
    if streams := model.streams:
        step.hold(blocks * (2 + streams) * streams * streams * model.hidden, bits=32)
        for name, op in (("streams mix", "HcPre"), ("streams spread", "HcPost")):
            step.fixed(
                name, op, tokens=step.tokens, hidden=model.hidden, heads=streams, times=blocks
            )
        step.norm("norm", model.hidden, times=blocks)
        return
    stream, gamma = [step.tokens, model.hidden], [model.hidden]
    op, weights = (
        ("AddLayerNorm", [gamma] * 2) if family.norm == "layer" else ("AddRmsNorm", [gamma])
    )
    step.vector("norm", op, stream, stream, *weights, times=min(family.norms, blocks))
    if family.norms == 4:
        step.norm("output norm", model.hidden, times=2)
