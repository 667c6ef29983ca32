"""The figures of a decoder model, under whichever keys its family's config.json has them."""

from dataclasses import dataclass

from tilefwk.base.errors import InputError, suggest
from tilefwk.workload.document import Section

# Other families look alike but differ in ways that these keys do not show, so they are refused.
_FAMILIES = (
    *("llama", "mistral", "mixtral", "deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2"),
    *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"),
    *("qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe"),
)
_NESTED_KEYS = ("text_config", "llm_config", "language_config")
_MODEL_KEYS = ("model_type", "architectures", "hidden_size", *_NESTED_KEYS)
_LARGEST_FIGURE = 2**24
_MAX_LAYERS_OR_EXPERTS = 2**14


@dataclass(frozen=True)
class GroupedQuery:
    kv_heads: int
    head_dim: int
    qkv_bias: bool
    qk_norm: bool
    window: int  # 0: none
    windowed_layers: int


@dataclass(frozen=True)
class Latent:
    """DeepSeek's MLA."""

    q_rank: int  # 0: queries are projected in one step
    kv_rank: int
    nope_dim: int
    rope_dim: int
    value_dim: int


@dataclass(frozen=True)
class Experts:
    count: int
    per_token: int
    intermediate: int
    shared_intermediate: int  # of all shared experts together; 0: none
    layers: int


@dataclass(frozen=True)
class Architecture:
    dtype: str
    layers: int
    hidden: int
    heads: int
    intermediate: int
    vocabulary: int  # 0: not stated
    attention: GroupedQuery | Latent
    experts: Experts | None
    quantisation: str  # as the config names it; empty: none


def is_model_config(document: Section) -> bool:
    return "ops" not in document and any(key in document for key in _MODEL_KEYS)


def read_architecture(document: Section) -> Architecture:
    nested = (document.get(key) for key in _NESTED_KEYS)
    config = next((section for section in nested if isinstance(section, Section)), document)
    family = _family(config if "model_type" in config else document)
    layers = _figure(config, "num_hidden_layers", largest=_MAX_LAYERS_OR_EXPERTS)
    hidden, heads = _figure(config, "hidden_size"), _figure(config, "num_attention_heads")
    stated = {**document, **config}
    quantisation = stated.get("quantization_config") or stated.get("quantize") or ""
    if isinstance(quantisation, Section):
        quantisation = quantisation.get("quant_method", "quantised")
    return Architecture(
        dtype="fp16" if (stated.get("dtype") or stated.get("torch_dtype")) == "float16" else "bf16",
        layers=layers,
        hidden=hidden,
        heads=heads,
        intermediate=_figure(config, "intermediate_size"),
        vocabulary=_figure(config, "vocab_size", default=0),
        attention=(
            _latent(config)
            if config.get("kv_lora_rank")
            else _grouped_query(config, family, layers, hidden, heads)
        ),
        experts=_experts(config, layers),
        quantisation=str(quantisation)[:40].lower(),
    )


def _family(config: Section) -> str:
    if "model_type" not in config:
        raise InputError("the key `model_type` is missing", "use the model's own config.json")
    family = str(config["model_type"]).lower().removesuffix("_text")
    if family not in _FAMILIES:
        raise InputError(
            f"tilefwk does not know the layers of {family[:60]!r}",
            f"import a profile of it, or set a model_type with the same layers "
            f"({suggest(family, _FAMILIES)})",
            f"line {config.lines['model_type']}, model_type",
        )
    return family


def _figure(
    config: Section, *keys: str, default: int | None = None, largest: int = _LARGEST_FIGURE
) -> int:
    """The first of `keys` that is set. It may be 0 only where that is its default."""
    key = next((key for key in keys if config.get(key) is not None), None)
    if key is None:
        if default is None:
            fix = "add it: some configs leave out what equals their family's default"
            raise InputError(f"the key `{keys[0]}` is missing", fix, f"line {config.line}")
        return default
    value, smallest = config[key], 0 if default == 0 else 1
    if type(value) is not int or not smallest <= value <= largest:
        fix = f"give a whole number from {smallest} to {largest}"
        place = f"line {config.lines[key]}, {key}"
        raise InputError(f"{str(value)[:40]!r} is not valid", fix, place)
    return value


def _grouped_query(
    config: Section, family: str, layers: int, hidden: int, heads: int
) -> GroupedQuery:
    window, full_layers = 0, 0
    if family in ("mistral", "mixtral"):
        window = _figure(config, "sliding_window", default=0)
    elif config.get("use_sliding_window") is True:
        window = _figure(config, "sliding_window", default=0)
        full_layers = _figure(config, "max_window_layers", default=0)
    return GroupedQuery(
        kv_heads=_figure(config, "num_key_value_heads", default=heads),
        head_dim=_figure(config, "head_dim", default=hidden // heads),
        qkv_bias=config.get("attention_bias", family.startswith("qwen2")) is True,
        qk_norm=family.startswith("qwen3"),
        window=window,
        windowed_layers=max(layers - full_layers, 0) if window else 0,
    )


def _latent(config: Section) -> Latent:
    return Latent(
        q_rank=_figure(config, "q_lora_rank", default=0),
        kv_rank=_figure(config, "kv_lora_rank"),
        nope_dim=_figure(config, "qk_nope_head_dim"),
        rope_dim=_figure(config, "qk_rope_head_dim"),
        value_dim=_figure(config, "v_head_dim"),
    )


def _experts(config: Section, layers: int) -> Experts | None:
    keys = ("n_routed_experts", "num_experts", "num_local_experts")
    if not (count := _figure(config, *keys, default=0, largest=_MAX_LAYERS_OR_EXPERTS)):
        return None
    intermediate = _figure(config, "moe_intermediate_size", "intermediate_size")
    shared = intermediate * _figure(config, "n_shared_experts", default=0)
    # DeepSeek's keys, then Qwen's
    first = _figure(config, "first_k_dense_replace", default=0)
    period = _figure(config, "moe_layer_freq", default=1)
    step = _figure(config, "decoder_sparse_step", default=1)
    dense = listed if isinstance(listed := config.get("mlp_only_layers"), list) else []
    return Experts(
        count=count,
        per_token=_figure(config, "num_experts_per_tok", largest=count),
        intermediate=intermediate,
        shared_intermediate=_figure(config, "shared_expert_intermediate_size", default=0) or shared,
        layers=sum(
            layer % period == 0 and (layer + 1) % step == 0 and layer not in dense
            for layer in range(first, layers)
        ),
    )
