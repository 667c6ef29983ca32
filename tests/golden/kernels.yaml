# The kernels of results.json. Each is tuned on both chip families, the indexer only on A2.
ops:
  - {name: add, kind: vector, op: Add, dtype: fp16, inputs: [[4096, 1000], [1000]]}
  - {name: cast, kind: vector, op: Cast, dtype: fp32, out_dtype: bf16, inputs: [[37, 129]]}
  - {name: gelu, kind: vector, op: Gelu, dtype: bf16, inputs: [[8192, 11008]]}
  - {name: sum of rows, kind: vector, op: ReduceSum, dtype: fp32, inputs: [[1000, 8192]], axis: 1}
  - {name: max of columns, kind: vector, op: ReduceMax, dtype: fp16, inputs: [[20000, 300]], axis: 0}
  - {name: rms norm, kind: vector, op: RmsNorm, dtype: bf16, inputs: [[4096, 1024], [1024]], l2: warm}
  - {name: long softmax, kind: vector, op: Softmax, dtype: fp32, inputs: [[16, 151936]], axis: -1}
  - {name: transpose, kind: vector, op: Transpose, dtype: fp16, inputs: [[8, 512, 768]], perm: [0, 2, 1]}
  - {name: decode matmul, kind: matmul, dtype: bf16, m: 16, n: 4096, k: 12288, trans_b: true}
  - {name: square matmul, kind: matmul, dtype: fp16, m: 4096, n: 4096, k: 4096}
  - {name: odd matmul, kind: matmul, dtype: int8, m: 333, n: 1100, k: 7168}
  - {name: decode, kind: attention, q_heads: 32, kv_heads: 8, head_dim: 128, q_lens: 1,
     kv_lens: [18211, 950, 4096, 77], page_size: 128}
  - {name: mixed batch, kind: attention, q_heads: 28, kv_heads: 4, head_dim: 128,
     q_lens: [1, 1, 700], kv_lens: [5000, 1200, 900], sparse_mode: 3}
  - {name: window, kind: attention, layout: BNSD, q_heads: 8, head_dim: 64, q_lens: 2048,
     kv_lens: 2048, sparse_mode: 4, pre_token: 512, next_token: 0}
  - {name: latent decode, kind: attention, q_heads: 16, head_dim: 576, q_lens: 2, kv_lens: [9000, 300]}
  - {name: backward, kind: attention, backward: true, q_heads: 8, head_dim: 128, q_lens: 1024,
     kv_lens: 1024, sparse_mode: 3}
  - {name: indexer, kind: sparse_indexer_grad, dtype: bf16, layout: TND, q_lens: [3000, 500],
     kv_lens: [3000, 500], q_heads: 64, head_dim: 128, topk: 2048, sparse_mode: 3}
  - name: gated projection
    kind: graph
    inputs: {x: {shape: [512, 640], dtype: fp16}, w: {shape: [640, 1536], dtype: fp16}}
    nodes:
      - {name: y, op: MatMul, inputs: [x, w]}
      - {name: s, op: Sigmoid, inputs: [y]}
      - {name: out, op: Mul, inputs: [s, y]}
    outputs: [out]
