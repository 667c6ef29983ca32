"""The stand-in for the stock kernel's tiling rule, which is not published.

It starts from the vendor's best base block, 128 x 256, and leaves it only where a rough count of
cycles says that another block fills the cores better. Then it fills L0 and L1.
"""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from tilefwk.base.arithmetic import (
    Integers,
    Numbers,
    ceil_div,
    maximum,
    minimum,
    round_up,
    where,
)
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.tiles import (
    LARGEST_FIELD,
    Tiles,
    all_hold,
    buffer_checks,
    lay_out,
    most_slices,
    tile_checks,
)
from tilefwk.sim.memory import contended_us, least_memory_us
from tilefwk.space import Candidates, Tiling

_BLOCK_NAMES = ("base_m", "base_n", "split_k")
_BLOCK_SIZES = (16, 32, 48, 64, 96, 128, 192, 256)
_SLICE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_SHORTEST_SLICE = 256
_LONGEST_STEP = 8  # the vendor's tuned example loads 8 blocks of A at once
_LONGEST_BLOCK_ROW_BYTES = 512
_L2_SHARE = 0.5  # for a band of A; the rest is for what streams past it
# The rough count, from the published rates of one core.
_PORT_SHARE = 0.72  # rereads from L2 reach 110 of 153 bytes a cycle
_STEP_CYCLES = 250
_MERGE_CYCLES = 5000
_OVERLAP = 3
_WORTH_LEAVING = 0.03  # gaps below this are ties, which the larger block wins


@lru_cache(maxsize=256)  # a model has few widths
def block_sizes(ladder: tuple[int, ...], length: int, unit: int) -> tuple[int, ...]:
    """The ladder's aligned sizes, cut off at one block for the whole axis."""
    return tuple(sorted({round_up(min(size, length), unit) for size in ladder}))


def slice_counts(problem: GroupedProduct, chip: Chip) -> tuple[int, ...]:
    """Splitting K makes sense only where large output blocks are too few for the cores."""
    if problem.row_blocks(128) * ceil_div(problem.n, 256) >= 2 * chip.cube_cores:
        return (1,)
    most = max(1, min(most_slices(problem, chip), problem.k // _SHORTEST_SLICE))
    return tuple(sorted({min(count, most) for count in _SLICE_COUNTS}))


def choose(problem: GroupedProduct, chip: Chip, given: Mapping[str, int]) -> Tiling:
    """The rule's tiling among those with the given parameters; a legal one if it finds any."""
    kept = {name: min(max(value, 1), LARGEST_FIELD) for name, value in given.items()}
    block = _best_blocks(problem, chip, kept, kept.get("cores", chip.cube_cores)).tolist()
    tiles = fill_buffers(problem, chip, kept | dict(zip(_BLOCK_NAMES, block, strict=True)))
    return tuple(map(int, map(given.get, Tiles._fields, tiles)))


def choose_for_cores(problem: GroupedProduct, chip: Chip, cores: Integers) -> Candidates:
    """`choose` under each limit on cores, up to the chip's own, in one pass."""
    blocks = dict(zip(_BLOCK_NAMES, _best_blocks(problem, chip, {}, cores[:, None]), strict=True))
    return fill_buffers(problem, chip, blocks | {"cores": cores}).as_candidates()


def _best_blocks(
    problem: GroupedProduct, chip: Chip, given: Mapping[str, int], cores: Numbers
) -> Integers:
    """Return base M, base N and the slices of K, for `cores` or for each in a column of them."""
    unit_m, unit_n, _ = problem.alignments
    ladders = (
        block_sizes(_ladder(problem.rows, chip), problem.rows, unit_m),
        block_sizes(_ladder(problem.n, chip), problem.n, unit_n),
        slice_counts(problem, chip),
    )
    pairs = zip(_BLOCK_NAMES, ladders, strict=True)
    blocks = _by_preference(*((given[name],) if name in given else own for name, own in pairs))
    if given and blocks.shape[1] == 1:  # as for a neighbour's tiling, which leaves no choice
        return blocks[:, 0]
    # Longer steps change neither the rough count nor whether a block fits.
    offers = {**given, "base_m": blocks[0], "base_n": blocks[1], "split_k": blocks[2]}
    tiles = _fill_l0(problem, chip, offers | {"cores": cores})
    checks = tile_checks if given else buffer_checks  # only a pin can break the others
    legal = all_hold(checks(problem, chip, tiles))
    cycles = np.where(legal, _rough_cycles(problem, chip, tiles), np.inf)
    close = cycles <= cycles.min(axis=-1, keepdims=True) * (1 + _WORTH_LEAVING)
    return blocks[:, close.argmax(axis=-1)]


@lru_cache(maxsize=256)
def _by_preference(*ladders: tuple[int, ...]) -> Integers:
    """Return every block of these ladders, a column each: few slices, then large and square."""
    blocks = np.empty((len(ladders), *map(len, ladders)), np.int64)
    blocks[0].T[:], blocks[1].swapaxes(1, 2)[:], blocks[2] = ladders
    base_m, base_n, split_k = blocks = blocks.reshape(len(ladders), -1)
    order = np.lexsort((-base_n, base_m + base_n, -base_m * base_n, split_k))
    return np.asarray(blocks.take(order, axis=1))


def fill_buffers(problem: GroupedProduct, chip: Chip, given: Mapping[str, Numbers]) -> Tiles:
    """Whole tilings around `base_m` and `base_n`: double buffers, as large as they can be."""
    tiles = _fill_l0(problem, chip, given)
    base_m, base_n, base_k, width = tiles.base_m, tiles.base_n, tiles.base_k, problem.element_bytes
    # B takes up to half of L1, and A the rest. Two loads or more let the first overlap with work.
    row_bytes = tiles.l1_buffers * base_k * width
    l1_rows = (chip.l1_bytes - base_n * problem.column_bytes) / row_bytes
    line_steps = chip.gm_align_bytes / (base_k * width)
    k_steps = ceil_div(_slice_k(problem, tiles.split_k), base_k)
    longest = minimum(maximum(k_steps / 4, minimum(line_steps, k_steps)), _LONGEST_STEP)
    b_rows = (
        l1_rows - given["step_ka"] * base_m
        if "step_ka" in given
        else minimum(chip.l1_bytes / 2 / row_bytes, l1_rows - base_m)
    )
    step_kb = given.get("step_kb", _step(minimum(b_rows / base_n, longest), given.get("step_ka")))
    a_rows = l1_rows - step_kb * base_n
    step_ka = given.get("step_ka", _step(minimum(a_rows / base_m, longest), given.get("step_kb")))
    return tiles._replace(step_ka=step_ka, step_kb=step_kb)


def _fill_l0(problem: GroupedProduct, chip: Chip, given: Mapping[str, Numbers]) -> Tiles:
    """Do as `fill_buffers`, but leave at 1 the steps that are not given."""
    base_m, base_n, split_k = given["base_m"], given["base_n"], given.get("split_k", 1)
    step_ka, step_kb = given.get("step_ka", 1), given.get("step_kb", 1)
    width, unit_k = problem.element_bytes, problem.alignments[2]
    l0_k = minimum(chip.l0a_bytes / base_m, chip.l0b_bytes / base_n) / width
    l0_buffers = given.get("l0_buffers", 1 + (l0_k >= 2 * given.get("base_k", unit_k)))
    l1_free_bytes = chip.l1_bytes - base_n * problem.column_bytes
    l1_k = l1_free_bytes / ((step_ka * base_m + step_kb * base_n) * width)
    l1_buffers = given.get("l1_buffers", 1 + (l1_k >= 2 * given.get("base_k", unit_k)))
    room_k = minimum(l0_k / l0_buffers, l1_k / l1_buffers)
    deepest = _power_of_two(minimum(room_k, _LONGEST_BLOCK_ROW_BYTES / width))
    two_sums_fit = base_m * base_n <= chip.l0c_bytes // (2 * ACCUMULATOR_BYTES)
    return Tiles(
        given.get("cores", chip.cube_cores),
        base_m,
        base_n,
        given.get("base_k", minimum(maximum(deepest, unit_k), _slice_k(problem, split_k))),
        step_ka,
        step_kb,
        l1_buffers,
        l0_buffers,
        given.get("l0c_buffers", 1 + two_sums_fit),
        given.get("l2_passes", l2_passes(problem, chip)),
        split_k,
    )


def _slice_k(problem: GroupedProduct, split_k: Numbers) -> Numbers:
    return round_up(ceil_div(problem.k, split_k), problem.alignments[2])


def l2_passes(problem: GroupedProduct, chip: Chip) -> int:
    """The fewest bands of A that each stay in L2 while B streams past."""
    a_bytes = int(problem.rows * problem.k * problem.element_bytes)
    return min(max(1, ceil_div(a_bytes, int(chip.l2_bytes * _L2_SHARE))), LARGEST_FIELD)


def _ladder(length: int, chip: Chip) -> tuple[int, ...]:
    """The usual sizes, and the one that shares this axis out evenly in the fewest waves."""
    waves = ceil_div(length, chip.cube_cores * _BLOCK_SIZES[-1])
    return (*_BLOCK_SIZES, ceil_div(length, chip.cube_cores * waves))


def _power_of_two(most: Numbers) -> Numbers:
    if isinstance(most, np.ndarray):
        return 1 << np.log2(np.maximum(most, 1)).astype(np.int64)
    return 1 << int(math.log2(max(most, 1)))


def _step(most: Numbers, other: Numbers | None) -> Numbers:
    """The longest step that divides a pinned other step or is a multiple of it."""
    step = _power_of_two(most)
    if other is None:
        return step
    return where(most >= other, other * _power_of_two(most / other), np.gcd(step, other))


def _rough_cycles(problem: GroupedProduct, chip: Chip, tiles: Tiles) -> Numbers:
    """Waves of whole blocks, each as slow as its busiest pipe."""
    layout = lay_out(problem, tiles)
    op, width, line = problem.op, problem.element_bytes, chip.gm_align_bytes
    rows = problem.padded_rows / layout.row_blocks
    columns = round_up(problem.n, FRACTAL) / layout.column_blocks
    waves = layout.waves
    rows, columns = rows + (tiles.base_m - rows) / waves, columns + (tiles.base_n - columns) / waves
    # An operand that is contiguous along M or N is read in whole lines, however narrow the block.
    a_bytes = round_up(tiles.base_m * width, line) if op.trans_a else rows * width
    narrow_b = not op.trans_b and op.weight_format == "ND"
    b_bytes = round_up(tiles.base_n * width, line) if narrow_b else columns * width
    cube = rows * columns / (chip.fp16_macs_per_cycle * problem.macs_against_fp16)
    port = chip.gm_to_l1_bytes_per_cycle * _PORT_SHARE
    load = (a_bytes + b_bytes) / port
    per_k = np.maximum(np.maximum(cube, load), _STEP_CYCLES / tiles.base_k)
    per_k = per_k + (tiles.l1_buffers * tiles.l0_buffers < 4) * load  # only under a pin
    write = rows * round_up(tiles.base_n * problem.out_bytes, line) / chip.fixpipe_bytes_per_cycle
    partial_bytes = layout.slices * problem.total_rows * problem.n * ACCUMULATOR_BYTES
    merge = _MERGE_CYCLES + 2 * partial_bytes / (chip.cube_cores * port)
    core = waves * np.maximum(per_k * layout.slice_k, write)
    memory_us = least_memory_us(chip, problem.a_bytes + problem.b_bytes, warm=op.l2 == "warm")
    return contended_us(core, memory_us * chip.clock_mhz, _OVERLAP) + (layout.slices > 1) * merge
