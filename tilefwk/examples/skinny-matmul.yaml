# A tall, narrow product. The stock rule cuts it into 24 tasks for 20 cores, so a bank gains much.
soc: Ascend910B3
ops:
  - {name: router, kind: matmul, dtype: fp16, m: 3072, n: 40, k: 16384, l2: warm}
