"""The grid that searches try."""

from tilefwk.arithmetic import ceil_div
from tilefwk.hardware import Chip
from tilefwk.ops.matmul.default import block_sizes, l2_passes, slice_counts
from tilefwk.ops.matmul.problem import Problem
from tilefwk.ops.matmul.tiles import LARGEST_FIELD, Tiles
from tilefwk.space import Parameter

_BLOCK_SIZES = (16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240, 256, 384, 512)
_BLOCK_ROW_BYTES = (64, 128, 256, 512, 1024)
_STEPS = (1, 2, 4, 8, 16)
_L2_HOLDS_ALL = 0.5  # of L2; below it, the order of blocks changes nothing


def grid(problem: Problem, chip: Chip, default: Tiles) -> tuple[Parameter, ...]:
    """Holds the default. Single buffers in L1, L0A and L0B are legal, but never worth a trial."""
    unit_m, unit_n, unit_k = problem.alignments
    depths = tuple(int(size / problem.element_bytes) for size in _BLOCK_ROW_BYTES)
    base_k = block_sizes(depths, problem.k, unit_k)
    steps = tuple(step for step in _STEPS if step < 2 * ceil_div(problem.k, base_k[0]))
    values = Tiles(
        cores=(ceil_div(2 * chip.cube_cores, 3), chip.cube_cores),
        base_m=block_sizes(_BLOCK_SIZES, problem.rows, unit_m),
        base_n=block_sizes(_BLOCK_SIZES, problem.n, unit_n),
        base_k=base_k,
        step_ka=steps,
        step_kb=steps,
        l1_buffers=(2,),
        l0_buffers=(2,),
        l0c_buffers=(1, 2),
        l2_passes=_pass_counts(problem, chip),
        split_k=slice_counts(problem, chip),
    )
    return tuple(
        Parameter(name, tuple(sorted({*own, usual})))
        for name, own, usual in zip(Tiles._fields, values, default, strict=True)
    )


def _pass_counts(problem: Problem, chip: Chip) -> tuple[int, ...]:
    group_bytes = (problem.a_bytes + problem.b_bytes + problem.output_bytes) / problem.groups
    if group_bytes <= chip.l2_bytes * _L2_HOLDS_ALL:
        return (1,)
    usual, most = l2_passes(problem, chip), min(ceil_div(problem.rows, 128), LARGEST_FIELD)
    counts = (ceil_div(usual, 2), ceil_div(3 * usual, 2), 2 * usual, 4 * usual)
    return tuple(min(count, most) for count in counts)
