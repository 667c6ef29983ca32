"""A matmul tiling as PyPTO and Triton take it."""

from itertools import product

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.hardware import ARCH_950, Chip
from tilefwk.kinds.languages import (
    NO_PYPTO_FIT,
    PYPTO_ADJUSTED,
    TRITON_ADJUSTED,
    TileSetting,
    aligned_sizes,
    pypto_call,
    triton_block,
    triton_config,
)
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.tiles import Tiles, all_hold, buffer_checks

_NO_PYPTO_SPLIT = "the tuned kernel splits K, which PyPTO does only for an fp32 or int32 output"
_NO_TRITON_SPLIT = "the tuned kernel splits K; give `split_k` to a kernel that takes SPLIT_K"


def for_pypto(problem: GroupedProduct, chip: Chip, tiles: Tiles) -> TileSetting:
    """Return the nearest setting that PyPTO takes.

    Both operands get the larger depth in L1 if it fits, which PyPTO's simulator runs fastest.
    """
    unit, sizes = max(FRACTAL, problem.fractal_k), (tiles.base_m, tiles.base_n, tiles.base_k)
    single, deepest = Tiles(*[1] * len(tiles)), max(tiles.step_ka, tiles.step_kb)
    depths = (
        single._replace(step_ka=deepest, step_kb=deepest, l1_buffers=tiles.l1_buffers),
        single._replace(step_ka=tiles.step_ka, step_kb=tiles.step_kb),
    )
    is_split = tiles.split_k > 1
    splits = is_split and problem.op.out_dtype in ("fp32", "int32")
    rounded = zip(*(aligned_sizes(size, unit) for size in sizes), strict=True)
    for (m, n, k), depth in product(rounded, depths):
        if all_hold(buffer_checks(problem, chip, depth._replace(base_m=m, base_n=n, base_k=k))):
            # A third entry is the depth of B.
            in_l1 = [k * step for step in dict.fromkeys([depth.step_ka, depth.step_kb])]
            shapes = f"[{m}, {m}], {[k, *in_l1]}, [{n}, {n}]"
            notes = {PYPTO_ADJUSTED: (m, n, k) != sizes, _NO_PYPTO_SPLIT: is_split and not splits}
            return pypto_call(f"set_cube_tile_shapes({shapes}, enable_split_k={splits})", notes)
    return NO_PYPTO_FIT


def for_triton(problem: GroupedProduct, chip: Chip, tiles: Tiles) -> TileSetting:
    """Triton plans neither L0A nor L0B, so its BLOCK_K is the depth in L1."""
    depth = min(tiles.base_k * max(tiles.step_ka, tiles.step_kb), problem.k)
    tuned, lengths = (tiles.base_m, tiles.base_n, depth), (problem.rows, problem.n, problem.k)
    m, n, k = map(max, map(triton_block, tuned, lengths), (FRACTAL, FRACTAL, problem.alignments[2]))
    # The 950's compiler doubles the accumulator, or else passes it through the UB.
    most_sums = chip.l0c_bytes // ACCUMULATOR_BYTES // (2 if chip.npu_arch == ARCH_950 else 1)
    while m * n > most_sums:
        m, n = (m // 2, n) if m >= n else (m, n // 2)
    while tiles.l1_buffers * (m + n) * k * problem.element_bytes > chip.l1_bytes:
        k //= 2
    blocks = {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "multibuffer": tiles.l1_buffers == 2}
    notes = {TRITON_ADJUSTED: (m, n, k) != tuned, _NO_TRITON_SPLIT: tiles.split_k > 1}
    tasks = int(problem.row_blocks(m)) * ceil_div(problem.n, n)
    return triton_config(blocks, notes, block_dim=min(tiles.cores, tasks), split_k=tiles.split_k)
