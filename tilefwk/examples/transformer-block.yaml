# One decoder block of a Llama-style model on a 2048-token prompt: hidden size 4096, 32 query heads
# and 8 KV heads of 128, and an MLP of 12288. The norms and the gate are written out in plain ops,
# as a framework traces them, which leaves work for fusion.
soc: Ascend910B2

ops:
  - kind: graph
    name: decoder block
    count: 32
    inputs:
      x: {shape: [2048, 4096], dtype: bf16}
      cos: {shape: [1, 2048, 1, 128], dtype: bf16}
      sin: {shape: [1, 2048, 1, 128], dtype: bf16}
      epsilon: {shape: [], dtype: fp32}
      gamma1: {shape: [4096], dtype: bf16}
      gamma2: {shape: [4096], dtype: bf16}
      w_q: {shape: [4096, 4096], dtype: bf16}  # weights are stored n x k
      w_k: {shape: [1024, 4096], dtype: bf16}
      w_v: {shape: [1024, 4096], dtype: bf16}
      w_o: {shape: [4096, 4096], dtype: bf16}
      w_gate: {shape: [12288, 4096], dtype: bf16}
      w_up: {shape: [12288, 4096], dtype: bf16}
      w_down: {shape: [4096, 12288], dtype: bf16}
    nodes:
      - {name: square1, op: Square, inputs: [x], out_dtype: fp32}
      - {name: mean1, op: ReduceMean, inputs: [square1], axis: -1, keep_dims: true}
      - {name: shifted1, op: Add, inputs: [mean1, epsilon]}
      - {name: rstd1, op: Rsqrt, inputs: [shifted1]}
      - {name: unit1, op: Mul, inputs: [x, rstd1], out_dtype: bf16}
      - {name: norm1, op: Mul, inputs: [unit1, gamma1]}

      - {name: q_proj, op: MatMul, inputs: [norm1, w_q], trans_b: true}
      - {name: k_proj, op: MatMul, inputs: [norm1, w_k], trans_b: true}
      - {name: v_proj, op: MatMul, inputs: [norm1, w_v], trans_b: true}
      - {name: q_heads, op: Reshape, inputs: [q_proj], shape: [1, 2048, 32, 128]}
      - {name: k_heads, op: Reshape, inputs: [k_proj], shape: [1, 2048, 8, 128]}
      - {name: v_heads, op: Reshape, inputs: [v_proj], shape: [1, 2048, 8, 128]}
      - {name: q_rotary, op: RotaryMul, inputs: [q_heads, cos, sin]}
      - {name: k_rotary, op: RotaryMul, inputs: [k_heads, cos, sin]}
      - {name: attention, op: Attention, inputs: [q_rotary, k_rotary, v_heads], sparse_mode: causal}
      - {name: context, op: Reshape, inputs: [attention], shape: [2048, 4096]}
      - {name: o_proj, op: MatMul, inputs: [context, w_o], trans_b: true}
      - {name: residual1, op: Add, inputs: [x, o_proj]}

      - {name: square2, op: Square, inputs: [residual1], out_dtype: fp32}
      - {name: mean2, op: ReduceMean, inputs: [square2], axis: -1, keep_dims: true}
      - {name: shifted2, op: Add, inputs: [mean2, epsilon]}
      - {name: rstd2, op: Rsqrt, inputs: [shifted2]}
      - {name: unit2, op: Mul, inputs: [residual1, rstd2], out_dtype: bf16}
      - {name: norm2, op: Mul, inputs: [unit2, gamma2]}

      - {name: gate_proj, op: MatMul, inputs: [norm2, w_gate], trans_b: true}
      - {name: up_proj, op: MatMul, inputs: [norm2, w_up], trans_b: true}
      - {name: silu, op: Silu, inputs: [gate_proj]}
      - {name: gated, op: Mul, inputs: [silu, up_proj]}
      - {name: down_proj, op: MatMul, inputs: [gated, w_down], trans_b: true}
      - {name: residual2, op: Add, inputs: [residual1, down_proj]}
    outputs: [residual2]
