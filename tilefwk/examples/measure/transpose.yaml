# tilefwk tune examples/measure/transpose.yaml --measure examples/measure/transpose.py --direct
soc: Ascend910B2
ops:
  - kind: custom
    name: transpose
    source: v1                        # change it whenever the kernel changes
    shape: {rows: 384, cols: 256, dtype: int32}
    parameters:
      tile_rows: [4, 8, 16, 32, 64, 128, 192, 384]
      tile_cols: [16, 64, 128, 256]
    default: {tile_rows: 8, tile_cols: 16}
    constraints:
      - rows % tile_rows == 0
    buffers:
      ub: {source: 4 * tile_rows * tile_cols, target: 4 * tile_rows * tile_cols}
