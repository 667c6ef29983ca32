"""From a plan to its time: the event engine's program, and what the closed form shares with it."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.base.hardware import Chip
from tilefwk.kinds.attention.space import Shape
from tilefwk.kinds.attention.stages import BARRIER_CYCLES, Rates, block_cycles, part_cycles
from tilefwk.kinds.attention.tiling_data import gradient_elements
from tilefwk.sim.constants import Constants
from tilefwk.sim.memory import hbm_us, l2_hit_share, l2_us, least_memory_us
from tilefwk.sim.program import CoreWork, Run
from tilefwk.split import EndPoint, FlashDecodeResult, Grid, TileParams
from tilefwk.split.geometry import LENGTHS, reach

_CLOSES = np.array([[0], [0], [0], [1]])  # of a plain block, a crossed one, a tail and a last tail


def sums_up_to(
    shape: Shape, grid: Grid, ends: Sequence[EndPoint], plain: Floats, crossed: Floats, tail: Floats
) -> tuple[Floats, Integers]:
    """Sum figures of blocks from the grid's start to each end. Also the row each end cuts, or -1.

    The figures have one line for each row of the grid and one for its end.
    """
    lo, hi, clear_lo, clear_hi = (
        np.concatenate((each, [0])) for each in (grid.lo, grid.hi, grid.clear_lo, grid.clear_hi)
    )

    def ahead_of(column: Integers, at: Integers | slice) -> Floats:
        clear = np.maximum(np.minimum(column, clear_hi[at]) - clear_lo[at], 0)[:, None]
        blocks = np.maximum(column - lo[at], 0)[:, None]
        return np.asarray(clear * plain[at] + (blocks - clear) * crossed[at])

    whole = ahead_of(hi - 1, slice(None)) + (hi > lo)[:, None] * tail
    before = whole.cumsum(axis=0) - whole
    head, row, column = np.array(ends, np.int64).T
    request, earlier_heads = np.divmod(head, shape.op.kv_heads)
    first = np.append(grid.first_row, grid.first_row[-1])
    base, at = before[first[request]], first[request] + row
    sums = shape.op.kv_heads * base + earlier_heads[:, None] * (before[first[request + 1]] - base)
    return sums + before[at] - base + ahead_of(column, at), np.where(column > lo[at], at, -1)


def block_work(
    shape: Shape, tiles: TileParams, grid: Grid, ends: Sequence[EndPoint], rates: Rates
) -> list[CoreWork]:
    """Two runs a core: the mean of its blocks that wait for the cube, and that of the others."""
    is_crossed = (grid.clear_hi < grid.hi) | (grid.clear_lo == grid.hi)
    tails = np.append(grid.height << 32 | grid.tail_width << 1 | is_crossed, 0)
    distinct, kind_of_row = np.unique(tails, return_inverse=True)
    height, width = (distinct >> 32) * 1.0, (distinct >> 1 & 2**31 - 1) * 1.0
    widths = np.array([0 * width + tiles.s2_base_size] * 2 + [width] * 2)
    crossings = np.array([0 * width, 0 * width + 1] + [distinct & 1] * 2)
    cycles = np.stack(block_cycles(rates, height, widths, crossings, _CLOSES), axis=-1)
    waits_for_cube = cycles[..., ::2].sum(-1, keepdims=True) > cycles[..., 1::2].sum(-1)[..., None]
    waits_for_cube[2] = waits_for_cube[3]
    figures = np.concatenate([np.ones_like(cycles[..., :1]), cycles], axis=-1)
    figures = np.concatenate([figures * waits_for_cube, figures * ~waits_for_cube], axis=-1)
    plain, crossed, tail, closing = figures
    per_row = (each[kind_of_row] for each in (plain, crossed, closing))
    sums, cut = sums_up_to(shape, grid, ends, *per_row)
    loads = np.diff(sums, axis=0, prepend=0.0).reshape(-1, 2, 5)
    # A core that stops inside a row closes its part of it too.
    closings = (closing - tail)[kind_of_row[cut]].reshape(-1, 2, 5).sum(axis=1)
    loads[np.arange(len(cut)), loads[:, :, 0].argmax(axis=1)] += (cut >= 0)[:, None] * closings
    loads = loads.round(3)
    loads[:, :, 1:] /= np.where(loads[:, :, :1], loads[:, :, :1], np.inf)
    return [
        CoreWork([Run(round(run[0]), tuple(run[1:])) for run in core if run[0]], len(list(same)))
        for core, same in groupby(loads.tolist())
    ]


def loaded_keys(shape: Shape, tiles: TileParams, grid: Grid) -> tuple[int, int]:
    """Count the keys loaded for one head of each request, and the own ones among them."""
    keys = np.maximum(grid.hi - grid.lo - 1, 0) * tiles.s2_base_size + grid.tail_width
    per_request = np.bincount(grid.request, keys, shape.op.batch)
    return int(keys.sum()), int(np.minimum(per_request, shape.problem.kv_lens).sum())


def memory_us(shape: Shape, loaded: int, touched: int, cores: int, constants: Constants) -> float:
    """All traffic of Q, K, V and the output, from the counts of `loaded_keys`."""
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


def _merge_runs(tasks: FlashDecodeResult, fd_slice: int) -> list[tuple[int, float]]:
    """List the parts that each vector core of the merge adds, and their mean height."""
    runs, task, piece = [], 0, 0
    for last_task, last_piece in zip(
        tasks.gs1_idx_end_of_fd_head, tasks.gs1_idx_end_of_fd_head_split, strict=True
    ):
        parts = queries = 0
        while task < last_task or (task == last_task and piece <= last_piece):
            slices, each = tasks.gs1_split_num_of_fd_head[task], tasks.s2_split_num_of_fd_head[task]
            until = last_piece + 1 if task == last_task else slices
            parts += each * (until - piece)
            queries += each * (until - piece) * fd_slice
            piece = until
            if until == slices:
                queries -= each * (fd_slice - tasks.gs1_last_part_size_of_fd_head[task])
                task, piece = task + 1, 0
        runs.append((parts, queries / parts if parts else 0.0))
    return runs


def merge_work(tasks: FlashDecodeResult, fd_slice: int, rates: Rates) -> list[CoreWork]:
    """One more step than parts, which writes the result."""
    return [
        CoreWork([Run(parts + 1, part_cycles(rates, height))], len(list(same)), BARRIER_CYCLES)
        for (parts, height), same in groupby(_merge_runs(tasks, fd_slice))
    ]


def gradient_pass_bytes(shape: Shape) -> tuple[int, int]:
    """The backward kernel's vector passes: zero the sums and reduce dO x O; then cast the sums."""
    op, elements = shape.op, gradient_elements(shape)
    outputs = op.kv_heads * shape.problem.merged_queries * op.head_dim_v
    return 4 * elements + 4 * outputs, 6 * elements


def bound_us(shape: Shape) -> float:
    """Return the roofline of the scores that the mask leaves, and the keys that a query sees."""
    op, chip, problem = shape.op, shape.chip, shape.problem
    header, pairs, keys = problem.words[:LENGTHS].tolist(), 0, 0
    for (q, own), count in Counter(zip(problem.q_lens, problem.kv_lens, strict=True)).items():
        k = own + op.prefix
        back, ahead = reach(header, q, k)
        if q and back + ahead >= 0:
            seen = _ramp(ahead + 1 + q, k) - _ramp(ahead + 1, k)
            pairs += count * (seen - _ramp(q - back, k) + _ramp(-back, k))
            keys += count * max(min(q + ahead, k) - max(-back, op.prefix), 0)
    macs_per_us = chip.cube_cores * chip.fp16_macs_per_cycle * chip.clock_mhz
    value_dim = 0 if op.is_latent else op.head_dim_v  # MLA's values may be its keys' latent part
    elements = keys * (op.head_dim + value_dim) + problem.merged_queries * op.head_dim
    return max(
        op.q_heads * pairs * op.macs_per_pair / macs_per_us,
        least_memory_us(chip, 2 * op.kv_heads * elements, op.l2 == "warm"),
    )


def _ramp(stop: int, top: int) -> int:
    """The sum of all whole numbers below `stop`, each clipped to [0, top]."""
    clipped = min(max(stop, 0), top)
    return clipped * (clipped - 1) // 2 + top * max(stop - top, 0)
