"""Which layers a model has, by the fields of its config."""

import re
from dataclasses import replace
from functools import partial

from tilefwk.base.errors import InputError
from tilefwk.workload.document import Section
from tilefwk.workload.model.architecture import (
    Architecture,
    Attention,
    Compressed,
    Experts,
    GroupedQuery,
    Latent,
    Layer,
    Linear,
    Sparse,
    Unknown,
)
from tilefwk.workload.model.config import MAX_LAYERS_OR_EXPERTS, Config

_FULL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
_LINEAR = "linear_attention"
_INDEXED = ("indexed_attention", "deepseek_sparse_attention")
_RATIOS = {_SLIDING: 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_BLOCKS = {"M": "mamba", _LINEAR: "mamba", "*": "attention", _FULL: "attention"}
_BLOCKS |= {"E": "moe", "-": "mlp"}
_CONTEXT_KEYS = ("max_position_embeddings", "model_max_length", "seq_length")
_DRAFT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def read_architecture(config: Config) -> Architecture:
    hidden, heads = config.figure("hidden_size"), config.figure("num_attention_heads")
    dtype = str(config.anywhere("dtype", "torch_dtype")).lower().removeprefix("torch.")
    layers = tuple(_layer(_own_config(config, index), index) for index in range(config.layers))
    draft_layers = config.figure(*_DRAFT_KEYS, default=0, largest=MAX_LAYERS_OR_EXPERTS)
    tied = config.anywhere("tie_word_embeddings")
    return Architecture(
        family=config.family,
        dtype="fp16" if dtype in ("float16", "fp16", "half") else "bf16",
        hidden=hidden,
        heads=heads,
        layers=layers,
        activation="Relu" if config.get("mlp_hidden_act") == "relu2" else config.family.activation,
        streams=config.figure("hc_mult", default=0),
        longest_context=config.figure(*_CONTEXT_KEYS, default=0, largest=2**40),
        mlp_bias=config.flag("mlp_bias"),
        vocabulary=config.figure("vocab_size", default=0),
        is_tied=config.flag("tie_word_embeddings") or tied is True,
        layer_input=config.figure("hidden_size_per_layer_input", default=0),
        layer_vocabulary=config.figure("vocab_size_per_layer_input", "vocab_size", default=0),
        draft_layers=draft_layers,
        draft=_draft(config, layers, has_own=draft_layers > 0),
        other_parts=config.other_parts,
    )


def _draft(config: Config, layers: tuple[Layer, ...], has_own: bool) -> Layer:
    """Return the first attention that keeps no state, with the last MLP or layer of experts."""
    shapes = (each.attention for each in layers)
    attention = next((each for each in shapes if each and not isinstance(each, Linear)), None)
    if isinstance(attention, Compressed):
        attention = replace(attention, ratio=0, sparse=None)
    last = next((each for each in reversed(layers) if each.experts or each.intermediate), layers[0])
    if has_own or not last.experts:
        return replace(last, attention=attention)
    chosen = last.experts.per_token * last.experts.intermediate
    return Layer(attention, config.figure("intermediate_size", default=chosen), None)


def _own_config(config: Config, index: int) -> Config:
    """Return a layer's config, with what `per_layer_config` overrides.

    Its keys are numbers that may be padded.
    """
    overrides = config.get("per_layer_config")
    if overrides is None:
        return config
    if not isinstance(overrides, Section):
        raise config.invalid("per_layer_config", "give a mapping from layers' numbers to fields")
    own = next(filter(None, (overrides.get(f"{index:0{width}}") for width in (1, 2, 3))), None)
    if not isinstance(own, Section):
        return config
    if shared := own.keys() & {"hidden_size", "skip"}:
        problem = f"tilefwk cannot model a `{min(shared)}` that differs by layer"
        raise InputError(problem, "give it a profile of the model", f"line {own.line}")
    return replace(config, sections=(own, *config.sections))


def _layer(config: Config, index: int) -> Layer:
    if config.get("layers_block_type") or config.get("hybrid_override_pattern"):
        return _block(config, index)
    shares_cache = index >= config.layers - config.figure("num_kv_shared_layers", default=0)
    attention = _attention(config, index, _layer_type(config, index), shares_cache)
    experts = _experts(config) if _is_routed(config, index) else None
    if experts and not config.flag("enable_moe_block"):  # Gemma's experts run beside the MLP
        return Layer(attention, 0, experts)
    keys = ("intermediate_size_mlp", "dense_intermediate_size", "intermediate_size")
    intermediate = config.figure(*keys, default=0)
    is_wide = shares_cache and config.flag("use_double_wide_mlp")
    intermediate = intermediate or config.figure("intermediate_size")
    return Layer(attention, intermediate * (1 + is_wide), experts)


def _block(config: Config, index: int) -> Layer:
    """Return a layer that is a single block, as Nemotron's are."""
    pattern = config.get("hybrid_override_pattern")
    if (stated := config.of_layer("layers_block_type", index)) is None:
        if not isinstance(pattern, str) or len(pattern) < config.layers:
            raise config.invalid("hybrid_override_pattern", "give a letter for each layer")
        stated = pattern[index]
    block = _BLOCKS.get(stated, stated)
    if block == "mamba":
        keys = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")
        groups, heads, state, dim, taps = map(config.figure, keys)
        return Layer(
            Linear("mamba", groups, heads, state, dim, taps, _state_bytes(config)), 0, None
        )
    if block == "attention":
        shape = _grouped_query(config, index, _FULL, shares_cache=False)
        return Layer(replace(shape, rotary_dim=0), 0, None)  # Mamba's layers carry the positions
    if block == "mlp":
        return Layer(None, config.figure("intermediate_size"), None)
    if block == "moe" and (experts := _experts(config)):
        return Layer(None, 0, experts)
    key = "layers_block_type" if config.get("layers_block_type") else "hybrid_override_pattern"
    problem = f"tilefwk does not know this model's block {str(stated)[:40]!r}"
    raise InputError(problem, "give it a profile of the model", config.place(key))


def _layer_type(config: Config, index: int) -> str:
    if (stated := config.of_layer("layer_types", index)) is not None:
        return _FULL if stated == "attention" else str(stated)
    if (code := config.of_layer("hybrid_layer_pattern", index)) is not None:
        return {0: _FULL, 1: _SLIDING}.get(code, f"attention of type {code}")
    if (linear := config.inside("linear_attn_config").listed("kda_layers")) is not None:
        return _LINEAR if index + 1 in linear else _FULL  # it counts layers from 1
    if config.inside("sparse_attention_config").of_layer("sparse_attention_freq", index):
        return _INDEXED[0]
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


def _attention(config: Config, index: int, layer_type: str, shares_cache: bool) -> Attention:
    if config.get("compress_ratios") or config.get("o_lora_rank"):
        return _compressed(config, index, layer_type)
    if layer_type == _LINEAR:
        return _linear(config)
    sparse = _sparse(config, index) if config.get("index_topk") or layer_type in _INDEXED else None
    if config.get("kv_lora_rank"):
        return _latent(config, sparse) if layer_type in (_FULL, *_INDEXED) else Unknown(layer_type)
    if layer_type not in (_FULL, _SLIDING, _CHUNKED, *_INDEXED):
        return Unknown(layer_type)
    return replace(_grouped_query(config, index, layer_type, shares_cache), sparse=sparse)


def _grouped_query(config: Config, index: int, layer_type: str, shares_cache: bool) -> GroupedQuery:
    if layer_type == _SLIDING:
        config = config.inside("attention_other_setting")

    def own(key: str, *others: str, default: int) -> int:
        """Return a size, for which MiMo's and Step's windowed layers have keys of their own."""
        sliding = (f"swa_{key}", key.replace("num_", "num_sliding_")) * (layer_type == _SLIDING)
        return config.figure(*sliding, *others, key, default=default)

    # Gemma 4 gives its full layers heads of their own.
    is_global = layer_type == _FULL and config.get("per_layer_config") is None
    keys_are_values = layer_type == _FULL and config.flag("attention_k_eq_v")
    head_dim = own("head_dim", *["global_head_dim"] * is_global, default=_head_dim(config))
    heads = own("num_attention_heads", default=0)
    kv_keys = ["num_global_key_value_heads"] * keys_are_values + ["num_attention_groups"]
    is_gated = config.flag("attn_output_gate", "attention_output_gate")
    has_rotary = _has_rotary(config, index)
    return GroupedQuery(
        heads=heads,
        kv_heads=own("num_key_value_heads", *kv_keys, default=heads),
        head_dim=head_dim,
        value_dim=own("v_head_dim", default=head_dim),
        rotary_dim=_rotary_dim(config, head_dim) * has_rotary,
        qkv_bias=config.flag("attention_bias", "qkv_bias"),
        qk_norm=config.flag("use_qk_norm", "qk_layernorm") and has_rotary,
        gate="value" if is_gated else "head" if config.flag("use_head_wise_attn_gate") else "",
        projected=0 if shares_cache else 2 - keys_are_values,
        window=config.figure("sliding_window") if layer_type == _SLIDING else 0,
        chunk=config.figure("attention_chunk_size") if layer_type == _CHUNKED else 0,
        sparse=None,
    )


def _head_dim(config: Config) -> int:
    usual = config.figure("hidden_size") // config.figure("num_attention_heads")
    return config.figure("head_dim", default=usual or None)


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
        has_rotary=not config.flag("mla_use_nope"),
        is_gated=config.flag("mla_use_output_gate"),
        sparse=sparse,
    )


def _compressed(config: Config, index: int, layer_type: str) -> Compressed:
    if (ratio := config.of_layer("compress_ratios", index)) is None:
        ratio = _RATIOS.get(layer_type)
    if ratio not in _RATIOS.values():
        fix = "give each layer one of the ratios that tilefwk knows: 0, 4 and 128"
        raise config.invalid("compress_ratios", fix)
    return Compressed(
        q_rank=config.figure("q_lora_rank"),
        head_dim=config.figure("head_dim"),
        rope_dim=config.figure("qk_rope_head_dim"),
        output_groups=config.figure("o_groups"),
        output_rank=config.figure("o_lora_rank"),
        window=config.figure("sliding_window"),
        ratio=ratio,
        sparse=_sparse(config, index) if ratio == 4 else None,
    )


def _sparse(config: Config, index: int) -> Sparse:
    own = config.inside("sparse_attention_config")
    if own is not config or config.get("index_topk_blocks"):  # MiniMax's
        block = own.figure("sparse_block_size", "index_block_size")
        return Sparse(
            heads=own.figure("sparse_num_index_heads", "index_n_heads"),
            head_dim=own.figure("sparse_index_dim", "index_head_dim"),
            keys=block * own.figure("sparse_topk_blocks", "index_topk_blocks"),
            block=block,
        )
    pattern = config.get("index_topk_pattern")
    if (stated := config.of_layer("indexer_types", index)) is not None:
        chooses = stated != "shared"
    elif isinstance(pattern, str | list) and index < len(pattern):
        chooses = pattern[index] not in ("S", "shared")
    else:
        since = max(index + 1 - config.figure("index_skip_topk_offset", default=2), 0)
        chooses = since % config.figure("index_topk_freq", default=1) == 0
    heads = config.figure("index_n_heads", default=64)  # the defaults are DeepSeek V3.2's
    head_dim = config.figure("index_head_dim", default=128)
    return Sparse(heads * chooses, head_dim, config.figure("index_topk", default=2048))


def _linear(config: Config) -> Linear | Unknown:
    if config.get("linear_num_value_heads"):
        keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
        key_heads, value_heads, key_dim, value_dim = (config.figure(f"linear_{k}") for k in keys)
        taps = config.figure("linear_conv_kernel_dim", default=4)
        return Linear(
            "delta", key_heads, value_heads, key_dim, value_dim, taps, _state_bytes(config)
        )
    if config.get("linear_attn_config") or config.get("linear_num_heads"):
        own = config.inside("linear_attn_config")
        heads, dim = (
            own.figure("linear_num_heads", "num_heads"),
            own.figure("linear_head_dim", "head_dim"),
        )
        taps = own.figure("short_conv_kernel_size", "linear_conv_kernel_dim", default=4)
        is_narrow = not own.flag("use_full_rank_gate")
        return Linear("kimi", heads, heads, dim, dim, taps, has_narrow_gate=is_narrow)
    if not config.family.has_lightning_attention:
        return Unknown(_LINEAR)
    heads, head_dim = config.figure("num_attention_heads"), _head_dim(config)
    return Linear("lightning", heads, heads, head_dim, head_dim, 0)


def _state_bytes(config: Config) -> int:
    dtype = config.get("mamba_ssm_dtype") or config.get("mamba_ssm_cache_dtype")
    return 2 if str(dtype).endswith("16") else 4


def _experts(config: Config) -> Experts | None:
    optional = partial(config.figure, default=0)
    keys: tuple[str, ...] = (
        "n_routed_experts",
        "num_experts",
        "num_local_experts",
        "moe_num_experts",
    )
    count = optional(*keys, largest=MAX_LAYERS_OR_EXPERTS)
    if not count or config.get("enable_moe_block") is False:
        return None
    keys = ("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")
    intermediate = config.figure(*keys)
    shared = optional(
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
        *("shared_intermediate_size", "share_expert_dim", "share_expert_dims"),
    )
    keys = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "moe_top_k")
    is_precise = config.get("hc_mult") or config.get("moe_router_dtype") == "float32"
    return Experts(
        count=count,
        per_token=config.figure(*keys, largest=count),
        intermediate=intermediate,
        shared_intermediate=shared
        or intermediate * optional("n_shared_experts", "num_shared_experts"),
        latent=optional("moe_latent_size", "routed_expert_hidden_size"),
        has_fp32_router=bool(is_precise),
    )


def _is_routed(config: Config, index: int) -> bool:
    if (stated := config.of_layer("mlp_layer_types", index)) is not None:
        if stated not in ("dense", "sparse", "moe", "hash_moe"):
            raise config.invalid("mlp_layer_types", "tilefwk knows `dense` and `sparse`")
        return bool(stated != "dense")
    if numbers := config.get("moe_layers_enum"):  # Step's: a list, or the numbers in a string
        return str(index) in re.findall(r"\d+", str(numbers))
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
