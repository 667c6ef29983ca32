"""Which layers a model has, by the fields of its config."""

from dataclasses import replace
from functools import partial

from tilefwk.base.errors import InputError
from tilefwk.workload.document import Section
from tilefwk.workload.model.architecture import (
    Architecture,
    Attention,
    Experts,
    GroupedQuery,
    Latent,
    Layer,
    Linear,
    Sparse,
    Unknown,
)
from tilefwk.workload.model.config import Config

_MAX_LAYERS_OR_EXPERTS = 2**14
_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_LINEAR = "linear_attention"
_INDEXED = ("indexed_attention", "deepseek_sparse_attention")


def read_architecture(config: Config) -> Architecture:
    layers = config.figure("num_hidden_layers", largest=_MAX_LAYERS_OR_EXPERTS)
    hidden, heads = config.figure("hidden_size"), config.figure("num_attention_heads")
    dtype = str(config.anywhere("dtype", "torch_dtype")).lower().removeprefix("torch.")
    tied = config.anywhere("tie_word_embeddings")
    return Architecture(
        family=config.family,
        dtype="fp16" if dtype in ("float16", "fp16", "half") else "bf16",
        hidden=hidden,
        heads=heads,
        layers=tuple(_layer(_own_config(config, index), index) for index in range(layers)),
        mlp_bias=config.flag("mlp_bias"),
        vocabulary=config.figure("vocab_size", default=0),
        is_tied=config.flag("tie_word_embeddings") or tied is True,
        layer_input=config.figure("hidden_size_per_layer_input", default=0),
        layer_vocabulary=config.figure("vocab_size_per_layer_input", "vocab_size", default=0),
        draft_layers=config.figure("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0),
        other_parts=config.other_parts,
    )


def _own_config(config: Config, index: int) -> Config:
    """With what `per_layer_config` overrides, whose keys are numbers that may be padded."""
    overrides = config.get("per_layer_config")
    if overrides is None:
        return config
    if not isinstance(overrides, Section):
        raise config.invalid("per_layer_config", "give a mapping from layers' numbers to fields")
    own = next(filter(None, (overrides.get(f"{index:0{width}}") for width in (1, 2, 3))), None)
    if not isinstance(own, Section):
        return config
    if shared := own.keys() & {"hidden_size", "num_attention_heads", "skip"}:
        problem = f"tilefwk cannot model a `{min(shared)}` that differs by layer"
        raise InputError(problem, "give it a profile of the model", f"line {own.line}")
    return replace(config, sections=(own, *config.sections))


def _layer(config: Config, index: int) -> Layer:
    shares_cache = index >= config.figure("num_hidden_layers") - config.figure(
        "num_kv_shared_layers", default=0
    )
    attention, experts = _attention(config, index, shares_cache), _experts(config, index)
    if experts and not config.flag("enable_moe_block"):  # Gemma's experts run beside the MLP
        return Layer(attention, 0, experts)
    intermediate = config.figure("intermediate_size_mlp", "intermediate_size", default=0)
    is_wide = shares_cache and config.flag("use_double_wide_mlp")
    intermediate = intermediate or config.figure("intermediate_size")
    return Layer(attention, intermediate * (1 + is_wide), experts)


def _layer_type(config: Config, index: int) -> str:
    if (stated := config.of_layer("layer_types", index)) is not None:
        return _FULL if stated == "attention" else str(stated)
    if (code := config.of_layer("attn_type_list", index)) is not None:
        return {0: _LINEAR, 1: _FULL}.get(code, f"attention of type {code}")
    for key, usual in (("full_attention_interval", _LINEAR), ("sliding_window_pattern", _SLIDING)):
        if period := config.figure(key, default=0):
            return usual if (index + 1) % period else _FULL
    if config.get("linear_num_value_heads") or config.family.has_lightning_attention:
        fix = "add it, since this model has linear attention in some layers"
        raise InputError("the key `layer_types` is missing", fix)
    if config.get("attention_chunk_size"):
        return _CHUNKED if _has_rotary(config, index) else _FULL
    is_windowed = config.flag("use_sliding_window") and config.figure("sliding_window", default=0)
    first = config.figure("max_window_layers", default=0)
    return _SLIDING if is_windowed and index >= first else _FULL


def _has_rotary(config: Config, index: int) -> bool:
    """Despite its name, `no_rope_layers` has 1 for a layer with a rotary embedding."""
    if (stated := config.of_layer("no_rope_layers", index)) is not None:
        return bool(stated)
    period = config.figure("no_rope_layer_interval", default=0)
    return not period or (index + 1) % period > 0


def _attention(config: Config, index: int, shares_cache: bool) -> Attention:
    layer_type = _layer_type(config, index)
    if layer_type == _LINEAR:
        return _linear(config)
    sparse = _sparse(config, index) if config.get("index_topk") or layer_type in _INDEXED else None
    if config.get("kv_lora_rank"):
        return _latent(config, sparse) if layer_type in (_FULL, *_INDEXED) else Unknown(layer_type)
    if layer_type not in (_FULL, _SLIDING, _CHUNKED, *_INDEXED):
        return Unknown(layer_type)
    # Gemma 4 gives its full layers heads of their own.
    is_global = layer_type == _FULL and config.get("per_layer_config") is None
    keys_are_values = layer_type == _FULL and config.flag("attention_k_eq_v")
    head_dim = _head_dim(config, *["global_head_dim"] * is_global)
    if config.figure("v_head_dim", default=head_dim) != head_dim:
        return Unknown("attention with narrower values")
    kv_keys = ["num_global_key_value_heads"] * keys_are_values + ["num_key_value_heads"]
    has_rotary = _has_rotary(config, index)
    return GroupedQuery(
        kv_heads=config.figure(*kv_keys, default=config.figure("num_attention_heads")),
        head_dim=head_dim,
        rotary_dim=_rotary_dim(config, head_dim) * has_rotary,
        qkv_bias=config.flag("attention_bias", "qkv_bias"),
        qk_norm=config.flag("use_qk_norm", "qk_layernorm") and has_rotary,
        gated=config.flag("attn_output_gate"),
        projected=0 if shares_cache else 2 - keys_are_values,
        window=config.figure("sliding_window") if layer_type == _SLIDING else 0,
        chunk=config.figure("attention_chunk_size") if layer_type == _CHUNKED else 0,
        sparse=sparse,
    )


def _head_dim(config: Config, *keys: str) -> int:
    usual = config.figure("hidden_size") // config.figure("num_attention_heads")
    return config.figure(*keys, "head_dim", default=usual or None)


def _rotary_dim(config: Config, head_dim: int) -> int:
    rope = config.get("rope_parameters")
    share = rope.get("partial_rotary_factor") if isinstance(rope, Section) else None
    share = share or config.get("partial_rotary_factor") or 1
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise config.invalid("partial_rotary_factor", "give a number from 0 to 1")
    return config.figure("rotary_dim", default=int(head_dim * share)) // 2 * 2


def _latent(config: Config, sparse: Sparse | None) -> Latent:
    return Latent(
        q_rank=config.figure("q_lora_rank", default=0),
        kv_rank=config.figure("kv_lora_rank"),
        nope_dim=config.figure("qk_nope_head_dim"),
        rope_dim=config.figure("qk_rope_head_dim"),
        value_dim=config.figure("v_head_dim"),
        sparse=sparse,
    )


def _sparse(config: Config, index: int) -> Sparse:
    pattern = config.get("index_topk_pattern")
    if (stated := config.of_layer("indexer_types", index)) is not None:
        chooses = stated != "shared"
    elif isinstance(pattern, str | list) and index < len(pattern):
        chooses = pattern[index] not in ("S", "shared")
    else:
        since = max(index + 1 - config.figure("index_skip_topk_offset", default=2), 0)
        chooses = since % config.figure("index_topk_freq", default=1) == 0
    heads = config.figure("index_n_heads", default=64)  # both defaults are DeepSeek V3.2's
    return Sparse(heads * chooses, config.figure("index_head_dim", default=128))


def _linear(config: Config) -> Linear | Unknown:
    if config.get("linear_num_value_heads"):
        keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, value_heads, key_dim, value_dim = (config.figure(f"linear_{k}") for k in keys)
        taps = config.figure("linear_conv_kernel_dim", default=4)
        return Linear(key_heads, value_heads, key_dim, value_dim, taps)
    if not config.family.has_lightning_attention:
        return Unknown(_LINEAR)
    heads, head_dim = config.figure("num_attention_heads"), _head_dim(config)
    return Linear(heads, heads, head_dim, head_dim, 0)


def _experts(config: Config, index: int) -> Experts | None:
    optional = partial(config.figure, default=0)
    keys = ("n_routed_experts", "num_experts", "num_local_experts")
    count = optional(*keys, largest=_MAX_LAYERS_OR_EXPERTS)
    if not count or config.get("enable_moe_block") is False or not _is_routed(config, index):
        return None
    keys = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    intermediate = config.figure(*keys)
    shared = optional("shared_expert_intermediate_size", "shared_intermediate_size")
    return Experts(
        count=count,
        per_token=config.figure("num_experts_per_tok", "experts_per_token", largest=count),
        intermediate=intermediate,
        shared_intermediate=shared or intermediate * optional("n_shared_experts"),
    )


def _is_routed(config: Config, index: int) -> bool:
    if (stated := config.of_layer("mlp_layer_types", index)) is not None:
        if stated not in ("dense", "sparse"):
            raise config.invalid("mlp_layer_types", "tilefwk knows `dense` and `sparse`")
        return bool(stated == "sparse")
    if (routed := config.listed("moe_layers")) is not None:
        return index in routed
    if isinstance(config.get("moe_layer_freq"), list):
        return bool(config.of_layer("moe_layer_freq", index))
    return (  # DeepSeek's keys, then Qwen's
        index >= config.figure("first_k_dense_replace", default=0)
        and index % config.figure("moe_layer_freq", default=1) == 0
        and (index + 1) % config.figure("decoder_sparse_step", default=1) == 0
        and index not in (config.listed("mlp_only_layers") or ())
    )
