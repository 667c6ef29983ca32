# Qwen3-8B served in bf16 on one chip: 36 layers, hidden size 4096, 32 query heads and 8 KV heads
# of 128, an MLP of 12288, and 151936 words. `count` is the launches in one step.
soc: Ascend910B2

anchors:
  - &vector {kind: vector, dtype: bf16, count: 36}
  - &linear {kind: matmul, dtype: bf16, trans_b: true, count: 36}  # weights are stored n x k
  - &attention {kind: attention, dtype: bf16, layout: TND, q_heads: 32, kv_heads: 8, head_dim: 128,
                page_size: 128, count: 36}

ops:
  # A decode step of 16 requests, one of them far longer than the rest.
  - {<<: *vector, name: decode norm, op: AddRmsNorm, inputs: [[16, 4096], [16, 4096], [4096]], count: 72}
  - {<<: *linear, name: decode qkv_proj, m: 16, n: 6144, k: 4096}
  - {<<: *vector, name: decode q_norm, op: RmsNorm, inputs: [[16, 32, 128], [128]]}
  - <<: *attention
    name: decode attention (ragged)
    q_lens: 1
    kv_lens: [18211, 950, 4096, 312, 2750, 1480, 77, 6020, 1133, 845, 3310, 529, 1962, 240, 7704, 1275]
  - {<<: *linear, name: decode o_proj, m: 16, n: 4096, k: 4096}
  - {<<: *linear, name: decode gate_up_proj, m: 16, n: 24576, k: 4096}
  - {<<: *vector, name: decode swiglu, op: SwiGlu, inputs: [[16, 24576]]}
  - {<<: *linear, name: decode down_proj, m: 16, n: 4096, k: 12288}
  - {<<: *linear, name: decode lm_head, m: 16, n: 151936, k: 4096, count: 1}
  - {kind: vector, name: decode softmax, op: SoftmaxV2, dtype: fp32, inputs: [[16, 151936]]}

  # The prefill of one prompt of 2048 tokens.
  - {<<: *vector, name: prefill norm, op: AddRmsNorm, inputs: [[2048, 4096], [2048, 4096], [4096]], count: 72}
  - {<<: *linear, name: prefill qkv_proj, m: 2048, n: 6144, k: 4096}
  - {<<: *vector, name: prefill q_norm, op: RmsNorm, inputs: [[2048, 32, 128], [128]]}
  - <<: *vector
    name: prefill q_rotary
    op: RotaryPositionEmbedding
    inputs: [[1, 2048, 32, 128], [1, 2048, 1, 128], [1, 2048, 1, 128]]  # queries, cosines, sines
  - {<<: *attention, name: prefill attention, q_lens: 2048, kv_lens: 2048, sparse_mode: 3}  # causal
  - {<<: *linear, name: prefill o_proj, m: 2048, n: 4096, k: 4096}
  - {<<: *linear, name: prefill gate_up_proj, m: 2048, n: 24576, k: 4096}
  - {<<: *vector, name: prefill swiglu, op: SwiGlu, inputs: [[2048, 24576]]}
  - {<<: *linear, name: prefill down_proj, m: 2048, n: 4096, k: 12288}

  # Chunked prefill: 505 more tokens of a long prompt share a step with seven decodes.
  - <<: *attention
    name: mixed attention
    q_lens: [1, 1, 1, 1, 1, 1, 1, 505]
    kv_lens: [9120, 951, 4097, 313, 2751, 1481, 6021, 3577]
    sparse_mode: 3
