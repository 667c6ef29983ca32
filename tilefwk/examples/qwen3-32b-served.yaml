# One of the four chips that serve Qwen3-32B in bf16 with tensor parallelism: 64 layers, hidden size
# 5120, and a quarter of the 64 query heads, the 8 KV heads, the MLP of 25600 and the vocabulary.
# `count` is the launches in one step. The collectives between the chips are not modelled.
# The requests' lengths are the first draws of random.Random(0).lognormvariate(log(3000), 0.9).
soc: Ascend910B2

anchors:
  - &vector {kind: vector, dtype: bf16, count: 64}
  - &norm {<<: *vector, op: AddRmsNorm, count: 128}
  - &rotary {<<: *vector, op: RotaryPositionEmbedding}  # queries and keys, cosines, sines
  - &softmax {kind: vector, op: SoftmaxV2, dtype: fp32}
  - &linear {kind: matmul, dtype: bf16, trans_b: true, count: 64}  # weights are stored n x k
  - &attention {kind: attention, dtype: bf16, layout: TND, q_heads: 16, kv_heads: 2, head_dim: 128,
                page_size: 128, sparse_mode: causal, count: 64}

ops:
  # A decode step of 32 requests.
  - {<<: *norm, step: decode, name: decode norm, inputs: [[32, 5120], [32, 5120], [5120]]}
  - {<<: *linear, step: decode, name: decode qkv_proj, m: 32, n: 2560, k: 5120}
  - {<<: *vector, step: decode, name: decode q_norm, op: RmsNorm, inputs: [[32, 16, 128], [128]]}
  - {<<: *vector, step: decode, name: decode k_norm, op: RmsNorm, inputs: [[32, 2, 128], [128]]}
  - {<<: *rotary, step: decode, name: decode rotary, inputs: [[1, 32, 18, 128], &decode_angles [1, 32, 1, 128], *decode_angles]}
  - <<: *attention
    step: decode
    name: decode attention
    q_lens: 1
    kv_lens: [2542, 3089, 5627, 2751, 10706, 755, 3828, 1014, 2860, 2310, 2305, 450, 3238, 5274,
              13599, 6355, 373, 996, 7005, 1157, 3601, 782, 6070, 8626, 3828, 3820, 3537, 1664,
              4982, 2883, 3325, 4647]
  - {<<: *linear, step: decode, name: decode o_proj, m: 32, n: 5120, k: 2048}
  - {<<: *linear, step: decode, name: decode gate_up_proj, m: 32, n: 12800, k: 5120}
  - {<<: *vector, step: decode, name: decode swiglu, op: SwiGlu, inputs: [[32, 12800]]}
  - {<<: *linear, step: decode, name: decode down_proj, m: 32, n: 5120, k: 6400}
  - {<<: *linear, step: decode, name: decode lm_head, m: 32, n: 37984, k: 5120, count: 1}
  - {<<: *softmax, step: decode, name: decode softmax, inputs: [[32, 151936]]}

  # Chunked prefill: 481 more tokens of a long prompt share a step with 31 decodes.
  - {<<: *norm, step: mixed, name: mixed norm, inputs: [[512, 5120], [512, 5120], [5120]]}
  - {<<: *linear, step: mixed, name: mixed qkv_proj, m: 512, n: 2560, k: 5120}
  - {<<: *vector, step: mixed, name: mixed q_norm, op: RmsNorm, inputs: [[512, 16, 128], [128]]}
  - {<<: *vector, step: mixed, name: mixed k_norm, op: RmsNorm, inputs: [[512, 2, 128], [128]]}
  - {<<: *rotary, step: mixed, name: mixed rotary, inputs: [[1, 512, 18, 128], &mixed_angles [1, 512, 1, 128], *mixed_angles]}
  - <<: *attention
    step: mixed
    name: mixed attention
    q_lens: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,
             1, 1, 1, 481]
    kv_lens: [13270, 15655, 2396, 4914, 4211, 10976, 685, 1405, 5930, 5160, 493, 577, 11678, 3995,
              5094, 3637, 1438, 832, 1306, 885, 2263, 3018, 1455, 27395, 6750, 1155, 2693, 2785,
              3728, 1907, 6017, 3298]
  - {<<: *linear, step: mixed, name: mixed o_proj, m: 512, n: 5120, k: 2048}
  - {<<: *linear, step: mixed, name: mixed gate_up_proj, m: 512, n: 12800, k: 5120}
  - {<<: *vector, step: mixed, name: mixed swiglu, op: SwiGlu, inputs: [[512, 12800]]}
  - {<<: *linear, step: mixed, name: mixed down_proj, m: 512, n: 5120, k: 6400}
  - {<<: *linear, step: mixed, name: mixed lm_head, m: 32, n: 37984, k: 5120, count: 1}
  - {<<: *softmax, step: mixed, name: mixed softmax, inputs: [[32, 151936]]}

  # The prefill of one prompt of 2048 tokens.
  - {<<: *norm, step: prefill, name: prefill norm, inputs: [[2048, 5120], [2048, 5120], [5120]]}
  - {<<: *linear, step: prefill, name: prefill qkv_proj, m: 2048, n: 2560, k: 5120}
  - {<<: *vector, step: prefill, name: prefill q_norm, op: RmsNorm, inputs: [[2048, 16, 128], [128]]}
  - {<<: *vector, step: prefill, name: prefill k_norm, op: RmsNorm, inputs: [[2048, 2, 128], [128]]}
  - {<<: *rotary, step: prefill, name: prefill rotary, inputs: [[1, 2048, 18, 128], &prefill_angles [1, 2048, 1, 128], *prefill_angles]}
  - <<: *attention
    step: prefill
    name: prefill attention
    q_lens: 2048
    kv_lens: 2048
  - {<<: *linear, step: prefill, name: prefill o_proj, m: 2048, n: 5120, k: 2048}
  - {<<: *linear, step: prefill, name: prefill gate_up_proj, m: 2048, n: 12800, k: 5120}
  - {<<: *vector, step: prefill, name: prefill swiglu, op: SwiGlu, inputs: [[2048, 12800]]}
  - {<<: *linear, step: prefill, name: prefill down_proj, m: 2048, n: 5120, k: 6400}
  - {<<: *linear, step: prefill, name: prefill lm_head, m: 1, n: 37984, k: 5120, count: 1}
  - {<<: *softmax, step: prefill, name: prefill softmax, inputs: [[1, 151936]]}
