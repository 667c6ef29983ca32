"""What each `model_type` implies and its config.json does not say.

A model's layers follow from its config's fields. A family adds only the values of fields that its
configs leave out, other names for them, and traits for which no config has a field.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class ModelFamily:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Sizes that transformers leaves out of a nested config, where they equal its class's."""
    aliases: Mapping[str, str] = field(default_factory=dict)  # the usual key: this family's
    norm: Literal["rms", "layer"] = "rms"
    norms: Literal[1, 2, 4] = 2  # in a layer: 1 feeds attention and MLP; 4 norm their outputs too
    activation: Literal["SwiGlu", "GeGlu", "Gelu"] = "SwiGlu"  # Gelu has no gate
    qk_norm: Literal["head", "token"] = "head"  # what `use_qk_norm` normalises at once
    has_lightning_attention: bool = False  # in those layers that are linear
    o_bias: bool = False  # whether `attention_bias` reaches the output projection

    def having(self, **defaults: Any) -> "ModelFamily":
        return replace(self, defaults={**self.defaults, **defaults})


def _sizes(
    layers: int, hidden: int, heads: int, mlp: int, words: int, **more: int
) -> dict[str, int]:
    keys = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size")
    return dict(zip(keys, (layers, hidden, heads, mlp), strict=True), vocab_size=words, **more)


PLAIN = ModelFamily()
_LLAMA = ModelFamily(o_bias=True)
_WINDOWED = PLAIN.having(use_sliding_window=True)
_QWEN2 = PLAIN.having(attention_bias=True)
_QWEN3 = _LLAMA.having(use_qk_norm=True)
_QWEN3_NEXT = _QWEN3.having(
    attn_output_gate=True, full_attention_interval=4, head_dim=256, partial_rotary_factor=0.25
)
_GLM = PLAIN.having(attention_bias=True, head_dim=128, partial_rotary_factor=0.5)
_GLM_MOE = PLAIN.having(partial_rotary_factor=0.5, first_k_dense_replace=1, n_shared_experts=1)
_SPARSE = PLAIN.having(index_topk=2048, first_k_dense_replace=3)
_GEMMA = ModelFamily(activation="GeGlu").having(head_dim=256, tie_word_embeddings=True)
_GEMMA2 = replace(_GEMMA, norms=4)
_GEMMA3 = _GEMMA2.having(use_qk_norm=True, sliding_window_pattern=6, sliding_window=4096)
_STEP = PLAIN.having(use_qk_norm=True, use_head_wise_attn_gate=True, first_k_dense_replace=3)
_INTERNLM = ModelFamily(aliases={"attention_bias": "bias"}, o_bias=True).having(attention_bias=True)

_FAMILIES = {
    "llama": replace(_LLAMA, nested_defaults=_sizes(32, 4096, 32, 11008, 32000)),
    "llama4": ModelFamily(aliases={"decoder_sparse_step": "interleave_moe_layer_step"}).having(
        no_rope_layer_interval=4, attention_chunk_size=8192, n_shared_experts=1, use_qk_norm=True
    ),
    "mistral": replace(
        _WINDOWED, nested_defaults=_sizes(32, 4096, 32, 14336, 32000, num_key_value_heads=8)
    ),
    "mixtral ministral ministral3 phi3 phi3_v phi4mm phi4_multimodal": _WINDOWED,
    "deepseek deepseek_v2 deepseek_v3 kimi_k2 kimi_k25": PLAIN,
    "deepseek_v32": _SPARSE,
    "deepseek_v4": PLAIN.having(qk_rope_head_dim=64, index_topk=512),
    "kimi_linear kimi_k3": PLAIN.having(first_k_dense_replace=1),
    "nemotron_h": PLAIN.having(mlp_hidden_act="relu2"),
    "mimo_v2_flash": PLAIN.having(swa_num_key_value_heads=8),
    "step3p5": _STEP,
    "step3p7": _STEP.having(num_sliding_attention_heads=96),
    "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen2_5_omni": _QWEN2,
    "qwen3 qwen3_vl": _QWEN3.having(head_dim=128),
    "qwen3_moe qwen3_vl_moe qwen3_omni_moe": _QWEN3,
    "qwen3_next": _QWEN3_NEXT.having(mtp_num_hidden_layers=1),
    "qwen3_5 qwen3_5_moe": _QWEN3_NEXT,
    "chatglm": replace(
        _GLM.having(attention_bias=False),
        aliases={
            "num_hidden_layers": "num_layers",
            "intermediate_size": "ffn_hidden_size",
            "num_key_value_heads": "multi_query_group_num",
            "head_dim": "kv_channels",
            "vocab_size": "padded_vocab_size",
            "attention_bias": "add_qkv_bias",
        },
    ),
    "glm": _GLM,
    "glm4 glm4v": replace(_GLM, norms=4),
    "glm4_moe glm4_moe_lite glm4v_moe": _GLM_MOE,
    "glm_moe_dsa": _SPARSE.having(index_n_heads=32),
    "gpt_oss": _LLAMA.having(
        sliding_window_pattern=2,
        sliding_window=128,
        head_dim=64,
        attention_bias=True,
        mlp_bias=True,
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2.having(sliding_window_pattern=2, sliding_window=4096),
    "gemma3": replace(
        _GEMMA3, nested_defaults=_sizes(26, 2304, 8, 9216, 262208, num_key_value_heads=4)
    ),
    "gemma4": replace(_GEMMA3, aliases={"num_experts_per_tok": "top_k_experts"}).having(
        sliding_window=512, global_head_dim=512, enable_moe_block=False
    ),
    "minimax minimax_m1 minimax_text_01": ModelFamily(has_lightning_attention=True),
    "minimax_m2": ModelFamily(qk_norm="token").having(use_qk_norm=True, head_dim=128),
    "minimax_m3 minimax_m3_vl": PLAIN.having(use_qk_norm=True, head_dim=128),
    "phi": ModelFamily(norm="layer", norms=1, activation="Gelu", o_bias=True).having(
        attention_bias=True, mlp_bias=True, partial_rotary_factor=0.5
    ),
    "phimoe": replace(_WINDOWED, norm="layer", o_bias=True),
    "internlm internlm2": _INTERNLM,
    "internlm3 granite": PLAIN,
    "seed_oss": _QWEN2.having(head_dim=128),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}
