"""Qwen3-Next's linear attention on the older runner, without drafts.

The arithmetic is a toy. What is real is vLLM's bookkeeping of whose state lies where."""

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM
from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def _core(layer, mixed_qkv, b, a, core_attn_out):
    step, states = get_forward_context().attn_metadata[layer.prefix], layer.kv_cache[1]
    starts, values = (
        step.non_spec_query_start_loc.tolist(),
        mixed_qkv[:, -core_attn_out[0].numel() :],
    )
    for row, slot in enumerate(step.non_spec_state_indices_tensor.tolist()):
        state, rows = states[slot, :, 0], slice(starts[row], starts[row + 1])
        if step.has_initial_state is not None and not step.has_initial_state[row]:
            state.zero_()
        core_attn_out[rows] = state + torch.cumsum(values[rows].unflatten(1, state.shape), 0)
        state.copy_(core_attn_out[rows][-1])


def install():
    qwen_gdn_linear_attn.QwenGatedDeltaNetAttention._forward_core = _core
    GPUModelRunner._zero_block_ids = GPUModelRunner._init_kv_zero_meta = lambda *_: None
    Qwen3NextForCausalLM.set_moe_parameters = lambda _: None  # the tiny model has no experts
