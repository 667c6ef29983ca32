"""Which keys of a config are understood: those that are read, and those that change no kernel."""

import re
from collections.abc import Mapping
from typing import Any

_READ = r"""
    (hidden|vocab)_size(_per_layer_input)? num_hidden_layers tie_word_embeddings (torch_)?dtype
    max_position_embeddings model_max_length seq_length per_layer_config hc_mult
    (swa_)?(num_attention_heads|num_key_value_heads|head_dim|v_head_dim) num_attention_groups
    num_sliding_attention_heads attention_other_setting global_head_dim num_global_key_value_heads
    attention_k_eq_v num_kv_shared_layers (attention|qkv|mlp)_bias use_qk_norm qk_layernorm
    (attn|attention|mla_use)_output_gate use_head_wise_attn_gate mla_use_nope rotary_dim
    partial_rotary_factor no_rope_layers no_rope_layer_interval (mlp_)?layer_types attn_type_list
    full_attention_interval (use_)?sliding_window sliding_window_(pattern|size) max_window_layers
    attention_chunk_size hybrid_layer_pattern (q|kv|o)_lora_rank qk_(nope_|rope_)?head_dim o_groups
    compress_ratios index_(topk|n_heads|head_dim|topk_pattern|topk_freq|skip_topk_offset)
    index_(topk_blocks|block_size) indexer_types sparse_attention_config linear_attn_config
    linear_num_(key_|value_)?heads linear_(key_|value_)?head_dim linear_conv_kernel_dim
    mamba_ssm(_cache)?_dtype (mtp_)?(layers_block_type|hybrid_override_pattern) mlp_hidden_act
    (moe_|expert_|dense_|shared_|shared_expert_|moe_shared_expert_)?intermediate_size
    intermediate_size_mlp use_double_wide_mlp n_routed_experts (moe_)?num_(local_)?experts
    (n|num)_shared_experts share_expert_dims? (num_)?experts_per_tok(en)? moe_top_k moe_latent_size
    routed_expert_hidden_size moe_router_dtype enable_moe_block moe_layers(_enum)? moe_layer_freq
    first_k_dense_replace decoder_sparse_step mlp_only_layers num_nextn_predict_layers
    mtp_num_hidden_layers num_mtp_modules (quantization|compression)_config quantize expert_dtype
"""
# Only in a model whose layers are single blocks.
_MAMBA = r"""
    mamba_(num_heads|head_dim|hidden_act|proj_bias) ssm_state_size n_groups conv_kernel chunk_size
    expand time_step_\w+ use_(conv_)?bias use_mamba_kernels
"""
_HARMLESS = r"""
    _\w+ model_type architectures auto_map transformers\S*version \w*token_(ids?|index)
    tokenizer_class \w*(dropout|pdrop)\w* \w*_eps(ilon)?
    \w*rope_(theta|scaling|parameters|interleave) original_max_position_embeddings
    initial_context_length initializer_range use_cache pretraining_tp ep_size \w*_coef
    aux_loss_alpha seq_aux output_(router_logits|attentions|hidden_states|scores)
    router_jitter_noise scoring_func topk_(method|group) n_group num_expert_group use_grouped_topk
    norm_topk_prob \w*scaling_factor moe_(renormalize|router_activation\w*|shared_expert_overlap)
    num_hash_layers use_(routing|moe_router)_bias swiglu_(alpha|limits?\w*) activation_situ\w+
    \w*_softcapping \w*_sink_bias attention_value_scale query_pre_attn_scalar qk_norm_type
    use_gemma_norm use_mtp mtp_(use_dedicated_embeddings|transformer_layers)
    index_share_for_mtp_iteration hc_sinkhorn_iters latent_moe_use_norm attn_res_block_size
    residual_in_fp32 rescale_prenorm_residual num_logits_to_keep
    (vision|visual|audio|speech|talker)(_config)? id2label label2id return_dict\w* (max|min)_length
    \w+_penalty num_(beams|beam_groups|return_sequences) temperature top_[kp] typical_p do_sample
    use_bfloat16
    logit_scale logits_scaling \w+_multiplier embedding_initializer_range
"""
# These change a model's layers in ways that nothing here reads, whatever its family.
_UNMODELLED = r"""
    mamba_\w+ ssm_\w+ swa_\w+ altup_\w+ hybrid_\w*pattern block_configs (add_)?cross_attention\w*
    is_encoder_decoder sparse_config zero_expert_num use_cla
"""
_GATED_ACTIVATIONS = "silu swish swiglu.* situ"  # with any other, an MLP may have no gate


def unknown_key(fields: Mapping[str, Any], is_known_family: bool) -> str | None:
    """Return the first key that changes the layers in an unknown way, or in a new family may."""
    has_blocks = fields.get("layers_block_type") or fields.get("hybrid_override_pattern")
    understood = _READ + _HARMLESS + _MAMBA * bool(has_blocks)
    for key, value in fields.items():
        if key == "use_bidirectional_attention":
            is_unknown = value in (True, "all")
        elif key in ("hidden_act", "hidden_activation"):
            is_unknown = not (is_known_family or _is_among(_GATED_ACTIVATIONS, str(value)))
        else:
            may_matter = not is_known_family or _is_among(_UNMODELLED, key)
            is_unknown = bool(value) and may_matter and not _is_among(understood, key)
        if is_unknown:
            return key
    return None


def _is_among(patterns: str, word: str) -> bool:
    return bool(re.fullmatch("|".join(patterns.split()), word[:200]))
