"""The stand-in for the stock kernel's tiling rule, which is not published.

It starts from the vendor's best base block, 128 x 256, and leaves it only where a rough count of
cycles says that another block fills the cores better. Then it fills L0 and L1.
"""

from collections.abc import Mapping

import numpy as np

from tilefwk.base.arithmetic import Integers, Numbers, ceil_div, round_up
from tilefwk.base.hardware import Chip
from tilefwk.kinds.matmul.problem import ACCUMULATOR_BYTES, FRACTAL, GroupedProduct
from tilefwk.kinds.matmul.tiles import (
    LARGEST_FIELD,
    Tiles,
    all_hold,
    lay_out,
    most_slices,
    tile_checks,
)
from tilefwk.sim.memory import contended_us, least_memory_us
from tilefwk.space import Candidates, Tiling, as_tiling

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
    cores = min(max(given.get("cores", chip.cube_cores), 1), LARGEST_FIELD)
    (chosen,) = choose_for_cores(problem, chip, given, np.array([cores]))
    return tuple(Tiles(*as_tiling(chosen))._replace(**given))


def choose_for_cores(
    problem: GroupedProduct, chip: Chip, given: Mapping[str, int], cores: Integers
) -> Candidates:
    """`choose` under each limit on cores, in one pass."""
    unit_m, unit_n, _ = problem.alignments
    ladders = {
        "base_m": block_sizes(_ladder(problem.rows, chip), problem.rows, unit_m),
        "base_n": block_sizes(_ladder(problem.n, chip), problem.n, unit_n),
        "split_k": slice_counts(problem, chip),
    }
    kept = {name: min(max(value, 1), LARGEST_FIELD) for name, value in given.items()}
    grids = np.meshgrid(*([kept[name]] if name in kept else ladders[name] for name in ladders))
    blocks = {name: grid.ravel() for name, grid in zip(ladders, grids, strict=True)}
    tiles = fill_buffers(problem, chip, kept | blocks)
    limited = tiles._replace(cores=cores[:, None])
    legal = all_hold(tile_checks(problem, chip, limited))
    cycles = np.where(legal, _rough_cycles(problem, chip, limited), np.inf)
    close = cycles <= cycles.min(axis=1, keepdims=True) * (1 + _WORTH_LEAVING)
    area, edges = tiles.base_m * tiles.base_n, tiles.base_m + tiles.base_n
    preferred = np.lexsort((-tiles.base_n, edges, -area, tiles.split_k))
    chosen = tiles.as_candidates()[preferred[close[:, preferred].argmax(axis=1)]]
    chosen[:, Tiles._fields.index("cores")] = cores
    return np.asarray(chosen)


def fill_buffers(problem: GroupedProduct, chip: Chip, given: Mapping[str, Numbers]) -> Tiles:
    """Whole tilings around `base_m` and `base_n`: double buffers, as large as they can be."""
    base_m, base_n, split_k = given["base_m"], given["base_n"], given.get("split_k", 1)
    width, unit_k = problem.element_bytes, problem.alignments[2]
    slice_k = round_up(ceil_div(problem.k, split_k), unit_k)

    l0_k = np.minimum(chip.l0a_bytes / base_m, chip.l0b_bytes / base_n) / width
    l0_buffers = given.get("l0_buffers", 1 + (l0_k >= 2 * given.get("base_k", unit_k)))
    pinned_rows = given.get("step_ka", 1) * base_m + given.get("step_kb", 1) * base_n
    l1_free_bytes = chip.l1_bytes - base_n * problem.column_bytes
    l1_k = l1_free_bytes / (pinned_rows * width)
    l1_buffers = given.get("l1_buffers", 1 + (l1_k >= 2 * given.get("base_k", unit_k)))
    room_k = np.minimum(l0_k / l0_buffers, l1_k / l1_buffers)
    deepest = _power_of_two(np.minimum(room_k, _LONGEST_BLOCK_ROW_BYTES / width))
    base_k = given.get("base_k", np.clip(deepest, unit_k, slice_k))

    # B takes up to half of L1, and A the rest. Two loads or more let the first overlap with work.
    row_bytes = l1_buffers * base_k * width
    l1_rows, half_rows = l1_free_bytes / row_bytes, chip.l1_bytes / 2 / row_bytes
    line_steps = chip.gm_align_bytes / (base_k * width)
    k_steps = ceil_div(slice_k, base_k)
    longest = np.minimum(np.maximum(k_steps / 4, np.minimum(line_steps, k_steps)), _LONGEST_STEP)
    b_rows = (
        l1_rows - given["step_ka"] * base_m
        if "step_ka" in given
        else np.minimum(half_rows, l1_rows - base_m)
    )
    step_kb = given.get(
        "step_kb", _step(np.minimum(b_rows / base_n, longest), given.get("step_ka"))
    )
    a_rows = l1_rows - step_kb * base_n
    step_ka = given.get(
        "step_ka", _step(np.minimum(a_rows / base_m, longest), given.get("step_kb"))
    )

    two_sums_fit = 2 * base_m * base_n * ACCUMULATOR_BYTES <= chip.l0c_bytes
    return Tiles(
        given.get("cores", chip.cube_cores),
        base_m,
        base_n,
        base_k,
        step_ka,
        step_kb,
        l1_buffers,
        l0_buffers,
        given.get("l0c_buffers", 1 + two_sums_fit),
        given.get("l2_passes", l2_passes(problem, chip)),
        split_k,
    )


def l2_passes(problem: GroupedProduct, chip: Chip) -> int:
    """The fewest bands of A that each stay in L2 while B streams past."""
    a_bytes = int(problem.rows * problem.k * problem.element_bytes)
    return min(max(1, ceil_div(a_bytes, int(chip.l2_bytes * _L2_SHARE))), LARGEST_FIELD)


def _ladder(length: int, chip: Chip) -> tuple[int, ...]:
    """The usual sizes, and the one that shares this axis out evenly in the fewest waves."""
    waves = ceil_div(length, chip.cube_cores * _BLOCK_SIZES[-1])
    return (*_BLOCK_SIZES, ceil_div(length, chip.cube_cores * waves))


def _power_of_two(most: Numbers) -> Integers:
    return np.asarray(1 << np.log2(np.maximum(most, 1)).astype(np.int64))


def _step(most: Numbers, other: Numbers | None) -> Numbers:
    """The longest step that divides a pinned other step or is a multiple of it."""
    step = _power_of_two(most)
    if other is None:
        return step
    return np.where(most >= other, other * _power_of_two(most / other), np.gcd(step, other))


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
