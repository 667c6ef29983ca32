"""A matmul tiling as PyPTO and Triton take it."""

from typing import Any

from tilefwk.hardware import Chip
from tilefwk.kinds.languages import (
    NO_PYPTO_FIT,
    TileSetting,
    aligned_sizes,
    pypto_call,
    triton_config,
)
from tilefwk.kinds.matmul.problem import Problem
from tilefwk.kinds.matmul.tiles import Tiles, all_hold, buffer_checks


def for_pypto(problem: Problem, chip: Chip, tiles: Tiles) -> TileSetting:
    """PyPTO has one L1 depth for both operands, so it gets the smaller step."""
    step = min(tiles.step_ka, tiles.step_kb)
    unit, sizes = max(16, problem.fractal_k), (tiles.base_m, tiles.base_n, tiles.base_k)
    single = Tiles(*[1] * len(tiles))._replace(step_ka=step, step_kb=step)
    for m, n, k in zip(*(aligned_sizes(size, unit) for size in sizes), strict=True):
        fitted = single._replace(base_m=m, base_n=n, base_k=k)
        if all_hold(buffer_checks(problem, chip, fitted)):
            shapes = f"[{m}, {m}], [{k}, {k * step}], [{n}, {n}]"
            call = f"set_cube_tile_shapes({shapes}, enable_split_k={tiles.split_k > 1})"
            return pypto_call(call, is_rounded=(m, n, k) != sizes)
    return NO_PYPTO_FIT


def for_triton(tiles: Tiles, block_dim: int) -> TileSetting:
    blocks: dict[str, Any]
    blocks = {"BLOCK_M": tiles.base_m, "BLOCK_N": tiles.base_n, "BLOCK_K": tiles.base_k}
    blocks |= {"SPLIT_K": tiles.split_k} if tiles.split_k > 1 else {}
    blocks["multibuffer"] = tiles.l0_buffers == tiles.l1_buffers == 2
    return triton_config(blocks, block_dim=block_dim)
