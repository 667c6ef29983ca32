"""The grid that searches try."""

from math import prod

from tilefwk.base.arithmetic import ceil_div
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.default import block_sizes, l2_passes, slice_counts
from tilefwk.kinds.matmul.problem import GroupedProduct
from tilefwk.kinds.matmul.tiles import LARGEST_FIELD, Tiles
from tilefwk.space import Parameter

BLOCK_LADDERS = (
    (*range(16, 257, 16), 384, 512),
    (16, 32, 64, 96, 128, 160, 176, 192, 224, 256, 384),
    (16, 32, 64, 128, 192, 256),
)
_BLOCK_ROW_BYTES = (64, 128, 256, 512, 1024)
_STEPS = (1, 2, 4, 8, 16)
MOST_POINTS = 10**6  # few enough to enumerate
_LONG_KERNEL_MACS = 2**32  # beyond it, the launch saved by fewer cores is lost in the work
_L2_HOLDS_ALL = 0.5  # of L2; below it, the order of blocks changes nothing


def grid(problem: GroupedProduct, chip: Chip, default: Tiles) -> tuple[Parameter, ...]:
    """The finest grid that is small enough. It holds the default."""
    for ladder in BLOCK_LADDERS:
        values = zip(Tiles._fields, grid_values(problem, chip, ladder), default, strict=True)
        parameters = tuple(
            Parameter(name, tuple(sorted({*own, usual}))) for name, own, usual in values
        )
        if prod(len(parameter.values) for parameter in parameters) <= MOST_POINTS:
            break
    return parameters


def grid_values(problem: GroupedProduct, chip: Chip, ladder: tuple[int, ...]) -> Tiles:
    """Single buffers in L1, L0A and L0B are legal, but not worth a trial."""
    unit_m, unit_n, unit_k = problem.alignments
    depths = tuple(int(size / problem.element_bytes) for size in _BLOCK_ROW_BYTES)
    base_k = block_sizes(depths, problem.k, unit_k)
    steps = tuple(step for step in _STEPS if step < 2 * ceil_div(problem.k, base_k[0]))
    is_long = problem.padded_rows * problem.n * problem.k > _LONG_KERNEL_MACS
    thirds = (3,) if is_long else (1, 2, 3)
    return Tiles(
        cores=tuple(ceil_div(third * chip.cube_cores, 3) for third in thirds),
        base_m=block_sizes(ladder, problem.rows, unit_m),
        base_n=block_sizes(ladder, problem.n, unit_n),
        base_k=base_k,
        step_ka=steps,
        step_kb=steps,
        l1_buffers=(2,),
        l0_buffers=(2,),
        l0c_buffers=(1, 2),
        l2_passes=_pass_counts(problem, chip),
        split_k=slice_counts(problem, chip),
    )


def _pass_counts(problem: GroupedProduct, chip: Chip) -> tuple[int, ...]:
    group_bytes = (problem.a_bytes + problem.b_bytes + problem.output_bytes) / problem.groups
    if group_bytes <= chip.l2_bytes * _L2_HOLDS_ALL:
        return (1,)
    usual, most = l2_passes(problem, chip), min(ceil_div(problem.rows, 128), LARGEST_FIELD)
    counts = (ceil_div(usual, 2), ceil_div(3 * usual, 2), 2 * usual, 4 * usual)
    return tuple(min(count, most) for count in counts)
