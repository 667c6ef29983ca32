"""The tiling parameters, the limits on them, and how they cut a problem into tasks."""

from collections.abc import Iterator
from functools import reduce
from operator import ne, or_
from typing import NamedTuple

from tilefwk.base.arithmetic import Numbers, ceil_div, clamp, maximum, minimum, round_up
from tilefwk.base.hardware import ARCH_950, ARCH_A2, Chip
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, GroupedProduct
from tilefwk.space import Candidates, Check, Tiling, columns_of, from_columns

LARGEST_FIELD = 2**15  # above any size that fits a buffer, and products of three fit in int64
NEEDS = "needs {used} bytes of {limit}"
_BUFFER_COUNTS = ("l1_buffers", "l0_buffers", "l0c_buffers")
_BIAS_TABLE_BYTES = {ARCH_A2: 1024, ARCH_950: 4096}  # `bt_size` in CANN's platform files


class Tiles(NamedTuple):
    """One tiling, or a column of values for each parameter."""

    cores: Numbers  # the most blocks to launch; beyond the chip's cores, they run in waves
    base_m: Numbers
    base_n: Numbers
    base_k: Numbers
    step_ka: Numbers  # base blocks of A in one load into L1
    step_kb: Numbers
    l1_buffers: Numbers
    l0_buffers: Numbers  # of L0A and of L0B
    l0c_buffers: Numbers
    l2_passes: Numbers  # the most bands to cut M into; a band is finished before the next
    split_k: Numbers  # the most slices to cut K into

    @classmethod
    def of(cls, candidates: Candidates) -> "Tiles":
        return cls(*columns_of(candidates))

    @classmethod
    def leading(cls, tiling: Tiling) -> "Tiles":
        """Take the tiles of a tiling that may have more parameters after these."""
        return cls(*tiling[: len(cls._fields)])

    def as_candidates(self) -> Candidates:
        return from_columns(self)


class TaskLayout(NamedTuple):
    """A task is one base block of the output over one slice of K. Cores take tasks in turn."""

    row_blocks: Numbers
    column_blocks: Numbers
    slice_k: Numbers
    slices: Numbers
    tasks: Numbers
    blocks: Numbers  # launched
    cores: Numbers  # at work together
    waves: Numbers  # tasks on the busiest core
    band_blocks: Numbers  # row blocks in a band
    bands: Numbers  # in the largest group


def lay_out(problem: GroupedProduct, tiles: Tiles) -> TaskLayout:
    row_blocks, column_blocks = problem.row_blocks(tiles.base_m), ceil_div(problem.n, tiles.base_n)
    slice_k = minimum(round_up(ceil_div(problem.k, tiles.split_k), tiles.base_k), problem.k)
    slices = ceil_div(problem.k, slice_k)
    tasks = row_blocks * column_blocks * slices
    group_blocks = ceil_div(problem.rows, tiles.base_m)
    band_blocks = ceil_div(group_blocks, tiles.l2_passes)
    blocks, bands = minimum(tiles.cores, tasks), ceil_div(group_blocks, band_blocks)
    cores = minimum(blocks, problem.cube_cores)
    rounds, left_over = divmod(tasks, blocks)  # tasks go to blocks in turn, and blocks to cores
    waves = rounds * ceil_div(blocks, cores) + ceil_div(left_over, cores)
    return TaskLayout(
        row_blocks, column_blocks, slice_k, slices, tasks, blocks, cores, waves, band_blocks, bands
    )


def most_slices(problem: GroupedProduct, chip: Chip) -> int:
    """The grouped kernel has no merge step; elsewhere, more slices than cores serve nothing."""
    return 1 if problem.op.group_tokens else chip.cube_cores


def tile_checks(problem: GroupedProduct, chip: Chip, given: Tiles) -> Iterator[Check]:
    tiles = Tiles._make([clamp(value, 1, LARGEST_FIELD) for value in given])
    outside = reduce(or_, map(ne, reversed(tiles), reversed(given)))
    yield Check("range", outside, 0, f"every parameter must be from 1 to {LARGEST_FIELD}")
    message = "a split K needs its {used} blocks to meet at a barrier, but {limit} run at once"
    yield Check("cores", tiles.cores * (tiles.split_k > 1), chip.cube_cores, message)
    for name in _BUFFER_COUNTS:
        yield Check(name, getattr(given, name), 2, "{used} buffers, but the most is {limit}")
    for name, unit in zip(("base_m", "base_n", "base_k"), problem.alignments, strict=True):
        over = getattr(tiles, name) & (unit - 1)
        yield Check("alignment", over, 0, f"{name} must be a multiple of {unit}")
    uneven = maximum(tiles.step_ka, tiles.step_kb) % minimum(tiles.step_ka, tiles.step_kb)
    yield Check("steps", uneven, 0, "one of step_ka and step_kb must divide the other")
    message = "{used} slices of K, but this kernel allows {limit}"
    yield Check("split_k", given.split_k, most_slices(problem, chip), message)
    yield from buffer_checks(problem, chip, tiles)


def buffer_checks(problem: GroupedProduct, chip: Chip, tiles: Tiles) -> Iterator[Check]:
    line_bytes = tiles.base_k * problem.element_bytes
    a_bytes, b_bytes = tiles.base_m * line_bytes, tiles.base_n * line_bytes
    sum_bytes = tiles.base_m * tiles.base_n * ACCUMULATOR_BYTES
    load_bytes = tiles.step_ka * a_bytes + tiles.step_kb * b_bytes
    l1_bytes = load_bytes * tiles.l1_buffers + tiles.base_n * problem.column_bytes
    for name, used, limit in (
        ("L0A", a_bytes * tiles.l0_buffers, chip.l0a_bytes),
        ("L0B", b_bytes * tiles.l0_buffers, chip.l0b_bytes),
        ("L0C", sum_bytes * tiles.l0c_buffers, chip.l0c_bytes),
        ("L1", l1_bytes, chip.l1_bytes),
    ):
        yield Check(name, used, limit, NEEDS, is_buffer=True)
    if problem.op.bias:
        used, limit = tiles.base_n * ACCUMULATOR_BYTES, _BIAS_TABLE_BYTES[chip.npu_arch]
        yield Check("bias_table", used, limit, NEEDS, is_buffer=True)


def all_hold(checks: Iterator[Check]) -> Numbers:
    holds: Numbers = True
    for check in checks:
        holds = holds & (check.used <= check.limit)
    return holds
