"""From a plan to its time: the event engine's program, and what the closed form shares with it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from tilefwk.base.hardware import Chip
from tilefwk.kinds.attention.space import WIDE_WIDTH, Shape
from tilefwk.kinds.attention.stages import BARRIER_CYCLES, Rates, block_cycles, part_cycles
from tilefwk.kinds.attention.tiling_data import gradient_elements
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import hbm_us, l2_hit_share, l2_us, least_memory_us
from tilefwk.sim.program import CoreWork, Run
from tilefwk.split import EndPoint, FlashDecodeResult, Stretch
from tilefwk.split.geometry import reach
from tilefwk.split.loops import merge_shares

# A load is one long integer, so that a single exact addition sums all its figures. It has five
# fields for the blocks that wait for the cube, their count and their four stages' cycles, and
# above them five for the other blocks.
_FIELD, _CYCLE = 128, 2.0**48  # the bits of a field, and a cycle in its units
_FIELD_MASK, _HALF = 2**_FIELD - 1, 5 * _FIELD
_STAGE_FIELDS, _HALF_MASK = range(_FIELD, _HALF, _FIELD), 2**_HALF - 1

BlockFigure = Callable[[int, int, bool, bool], int]
"""Gives a number for a block, from the arguments of `block_cycles`."""


def sums_up_to(
    heads: int, s: int, grid: Sequence[Stretch], ends: Sequence[EndPoint], figure: BlockFigure
) -> Iterator[tuple[int, Stretch | None]]:
    """Sum a figure of the blocks from the grid's start to each end, and give the row it cuts."""

    def ahead_of(stretch: Stretch, column: int) -> int:
        _, _, _, height, lo, _, clear_lo, clear_hi, _ = stretch
        clear = (column if column < clear_hi else clear_hi) - clear_lo if column > clear_lo else 0
        total = clear and clear * figure(height, s, False, False)
        crossed = column - lo - clear
        return total + crossed * figure(height, s, True, False) if crossed else total

    each_row, before = [], [0]
    for stretch in grid:
        whole = stretch.hi and ahead_of(stretch, stretch.hi - 1) + figure(*_tail(stretch), True)
        each_row.append(whole)
        before.append(before[-1] + stretch.rows * whole)
    request = first = beyond = -1
    for head, row, column in ends:
        if head // heads != request:
            request = head // heads
            first, beyond = bisect_left(grid, (request,)), bisect_left(grid, (request + 1,))
        total, cut = heads * before[first] + head % heads * (before[beyond] - before[first]), None
        if row or column:
            stretch = grid[at := bisect_left(grid, (request, row + 1), first, beyond) - 1]
            total += before[at] - before[first] + (row - stretch.first_row) * each_row[at]
            if column > stretch.lo:
                total, cut = total + ahead_of(stretch, column), stretch
        yield total, cut


def _tail(stretch: Stretch) -> tuple[int, int, bool]:
    """Return the last block's height and width, and whether the mask's edge crosses it."""
    _, _, _, height, _, hi, clear_lo, clear_hi, width = stretch
    return height, width, not clear_lo < hi == clear_hi


@lru_cache(maxsize=4)
def _block_loads(rates: Rates) -> BlockFigure:
    """Remember the loads of a model's blocks, which its steps share: a row has few last widths."""

    @lru_cache(maxsize=WIDE_WIDTH)
    def load_of(height: int, width: int, is_crossed: bool, closes: bool) -> int:
        c1, v1, c2, v2 = block_cycles(rates, 1.0 * height, 1.0 * width, is_crossed, closes)
        load = 0
        for cycles in (v2, c2, v1, c1):
            load = (load + int(cycles * _CYCLE)) << _FIELD
        return load + 1 if c1 + c2 > v1 + v2 else (load + 1) << _HALF

    return load_of


def block_work(
    heads: int, s: int, grid: Sequence[Stretch], ends: Sequence[EndPoint], rates: Rates
) -> list[CoreWork]:
    """Two runs a core: the mean of its blocks that wait for the cube, and that of the others."""
    load_of, cores, taken = _block_loads(rates), [], 0
    runs: dict[tuple[int, int], list[Run]] = {}
    for total, cut in sums_up_to(heads, s, grid, ends, load_of):
        load, closing, taken = total - taken, 0, total
        if cut:  # a core that stops inside a row closes its part of it too
            closed, left_open = load_of(*_tail(cut), True), load_of(*_tail(cut), False)
            closing = sum(_halves(closed)) - sum(_halves(left_open))
        if (own := runs.get((load, closing))) is None:
            own = runs[load, closing] = _mean_runs(load, closing)
        cores.append(own)
    return [CoreWork(own, len(list(same))) for own, same in groupby(cores)]


def _halves(load: int) -> list[int]:
    return [load & _HALF_MASK, load >> _HALF]


def _mean_runs(load: int, closing: int) -> list[Run]:
    """Unpack a core's load. The run with more blocks bears the closing."""
    halves, runs = _halves(load), []
    halves[halves[1] & _FIELD_MASK > halves[0] & _FIELD_MASK] += closing
    for half in halves:
        if count := half & _FIELD_MASK:
            sums = [(half >> at & _FIELD_MASK) / _CYCLE for at in _STAGE_FIELDS]
            runs.append(Run(count, tuple([round(each * 1000) / 1000 / count for each in sums])))
    return runs


def memory_us(shape: Shape, loaded: int, touched: int, cores: int, constants: Constants) -> float:
    """All traffic of Q, K, V and the output, from the counts of `loads.loaded_keys`."""
    op, chip, problem = shape.op, shape.chip, shape.problem
    token_bytes = 2 * (op.head_dim + op.head_dim_v)
    head_bytes = token_bytes * op.kv_heads
    first_bytes = head_bytes * min(loaded, touched + op.prefix)
    reread_bytes = head_bytes * loaded - first_bytes
    query_bytes = 2 * op.head_dim * op.kv_heads * problem.merged_queries
    output_bytes = 2 * op.head_dim_v * op.kv_heads * problem.merged_queries
    unique_bytes = first_bytes + query_bytes + output_bytes
    # Cores work on different heads, each going over that head's keys again and again.
    distance = min(reread_bytes and first_bytes, cores * token_bytes * problem.longest_keys)
    from_hbm = reread_bytes * miss_share(chip, distance, constants)
    # Where all fits, the output stays in L2, and warm inputs are there already.
    spilled = miss_share(chip, unique_bytes, constants)
    from_hbm += spilled * output_bytes
    from_hbm += (spilled if op.l2 == "warm" else 1) * (first_bytes + query_bytes)
    time_us = hbm_us(chip, from_hbm, constants["hbm_efficiency"])
    if op.kv_heads > 1 and op.group > 1:
        time_us *= constants["strided_factor"]
    return float(time_us + l2_us(chip, unique_bytes + reread_bytes - from_hbm))


def miss_share(chip: Chip, distance_bytes: int, constants: Constants) -> float:
    usable = constants["l2_share"]
    if distance_bytes <= chip.l2_bytes * usable:  # the common case, without NumPy
        return 0.0
    return 1 - float(l2_hit_share(chip, distance_bytes, usable))


def launch_us(shape: Shape, cores: int, constants: Constants) -> float:
    mask_us = constants["mask_launch_us"] if shape.op.is_masked and shape.s1 > 1 else 0.0
    return constants["launch_us"] + cores * constants["core_launch_us"] + mask_us


def merge_work(tasks: FlashDecodeResult, fd_slice: int, rates: Rates) -> list[CoreWork]:
    """One more step than parts, which writes the result."""
    _, _, parts, slices, last_heights, task_ends, slice_ends, _ = tasks
    shares = merge_shares(parts, slices, last_heights, task_ends, slice_ends, fd_slice)
    runs = {
        (parts, queries): [Run(parts + 1, part_cycles(rates, queries / parts if parts else 0.0))]
        for parts, queries in set(shares)
    }
    return [CoreWork(runs[each], len(list(same)), BARRIER_CYCLES) for each, same in groupby(shares)]


def gradient_pass_bytes(shape: Shape) -> tuple[int, int]:
    """The backward kernel's vector passes: zero the sums and reduce dO x O; then cast the sums."""
    op, elements = shape.op, gradient_elements(shape)
    outputs = op.kv_heads * shape.problem.merged_queries * op.head_dim_v
    return 4 * elements + 4 * outputs, 6 * elements


def bound_us(shape: Shape) -> float:
    """Return the roofline of the scores that the mask leaves, and the keys that a query sees."""
    op, chip, problem = shape.op, shape.chip, shape.problem
    words, prefix, pairs, keys = problem.word_list, op.prefix, 0, 0
    for (q, own), count in Counter(zip(problem.q_lens, problem.kv_lens, strict=True)).items():
        k = own + prefix
        back, ahead = reach(words, q, k)
        if q and back + ahead >= 0:
            pairs += count * (_ramp(ahead + 1, q, k) - _ramp(-back, q, k))
            first, stop = -back if -back > prefix else prefix, q + ahead if q + ahead < k else k
            keys += count * (stop - first) * (stop > first)
    macs_per_us = chip.cube_cores * chip.fp16_macs_per_cycle * chip.clock_mhz
    value_dim = 0 if op.is_latent else op.head_dim_v  # MLA's values may be its keys' latent part
    elements = keys * (op.head_dim + value_dim) + problem.merged_queries * op.head_dim
    return max(
        op.q_heads * pairs * op.macs_per_pair / macs_per_us,
        least_memory_us(chip, 2 * op.kv_heads * elements, op.l2 == "warm"),
    )


def _ramp(first: int, count: int, top: int) -> int:
    """Sum `count` whole numbers from `first` on, each clipped to [0, top]."""
    if first >= top or first + count <= 0:
        return count * top * (first >= top)
    low, high = max(first, 0), min(first + count, top)
    return (low + high - 1) * (high - low) // 2 + top * (first + count - high)
