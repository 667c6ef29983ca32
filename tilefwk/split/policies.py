"""The three ways to share a grid's blocks among cores."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from tilefwk import limits
from tilefwk.arithmetic import Integers, Numbers
from tilefwk.errors import InputError, suggest
from tilefwk.split import loops, runner
from tilefwk.split.grid import Grid
from tilefwk.split.problem import (
    MAX_TOTAL_COST,
    SplitProblem,
    TileParams,
    checked_row_count,
    whole_number,
)
from tilefwk.split.result import SplitResult, unpack

logger = logging.getLogger(__name__)

Policy = Literal["vendor", "optimal", "timed"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

MAX_VEC_CUBE_RATIO = 16
PICOSECONDS_PER_US = 1e6
TIMED_PRECISION = 4096  # bisection stops within this fraction of the mean load


@dataclass(frozen=True, eq=False)
class BlockTimes:
    """What `timed` balances. Each time is a number, or an array with one for each row of `grid`."""

    grid: Grid  # describe_grid(problem, params)
    plain_us: Numbers  # a block in [clear_lo, clear_hi)
    crossed_us: Numbers  # a block that the mask's edge crosses
    tail_us: Numbers  # the row's last block, crossed or not, full or not
    row_us: Numbers = 0.0  # paid by every core that holds a block of the row
    merge_us: Callable[[SplitResult], float] | None = None  # asked only of plans that cut rows
    max_parts: int = limits.MAX_SPLIT_CORES  # cores that may share one row


def split(
    problem: SplitProblem,
    params: TileParams,
    cores: int,
    vec_cube_ratio: int,
    policy: str = "vendor",
    weights: BlockTimes | None = None,
) -> SplitResult:
    """Give each of at most `cores` cores a contiguous run of blocks.

    vendor:  the vendor's SplitCore.
    optimal: the lowest possible max_cost under the vendor's weight.
    timed:   the lowest time for the slowest core plus the merge, under `weights`.

    `optimal` and `timed` always end at (head_count, 0, 0), so that the kernel also visits, and
    zeroes, empty requests at the end of the batch. The vendor's plan can stop before them.
    """
    cores = whole_number("core_num", cores, 1, limits.MAX_SPLIT_CORES)
    ratio = whole_number("vec_cube_ratio", vec_cube_ratio, 1, MAX_VEC_CUBE_RATIO)
    if policy not in POLICIES:
        raise InputError(f"unknown policy {policy!r}", suggest(str(policy), POLICIES), "policy")
    if (policy == "timed") != (weights is not None):
        fix = "pass block times with 'timed', and with no other policy"
        raise InputError(f"the policy is {policy!r}", fix, "weights")
    if weights is not None:
        result = _split_timed(problem, params, cores, ratio, weights)
    else:
        max_parts = loops.VENDOR if policy == "vendor" else cores
        result = _plan(problem, params, runner.NO_ROWS, cores, ratio, max_parts, 0)
    if logger.isEnabledFor(logging.DEBUG):
        _log(problem, params, cores, policy, result)
    return result


def _plan(
    problem: SplitProblem,
    params: TileParams,
    rows: Integers,
    cores: int,
    ratio: int,
    max_parts: int,
    slack: int,
) -> SplitResult:
    m, s, f = params.m_base_size, params.s2_base_size, params.gs1_base_size_of_fd
    row_count = checked_row_count(problem, params)
    plan = runner.run(problem.words, rows, row_count, m, s, f, cores, ratio, max_parts, slack)
    return unpack(plan, cores, ratio)


def _split_timed(
    problem: SplitProblem, params: TileParams, cores: int, ratio: int, times: BlockTimes
) -> SplitResult:
    """The best of the partitions with ever fewer parts to a row, down to whole rows."""
    rows = _timed_rows(problem, params, times)
    total = int(rows[-loops.ROW_WORDS + loops.BEFORE]) * problem.kv_heads
    slack = total // (cores * TIMED_PRECISION)
    max_parts = whole_number("max_parts", times.max_parts, 1, 2**31)
    best, best_us = None, 0.0
    while True:
        result = _plan(problem, params, rows, cores, ratio, max_parts, slack)
        time_us = slowest_us = result.max_cost / PICOSECONDS_PER_US
        if result.num_of_fd_head and times.merge_us:
            time_us += times.merge_us(result)
        if best is None or time_us <= best_us:
            best, best_us = result, time_us
        if not result.num_of_fd_head or slowest_us > best_us:  # fewer parts only slow it further
            return best
        max_parts = (result.max_s2_split_num + 1) // 2


def _timed_rows(problem: SplitProblem, params: TileParams, times: BlockTimes) -> Integers:
    """The rows' words, with times in whole picoseconds so that both forms round alike."""
    grid, m = times.grid, params.m_base_size
    q_lens = problem.words[loops.LENGTHS :][: len(problem.q_lens)]
    if not np.array_equal(np.diff(grid.first_row), (q_lens * problem.group_size + m - 1) // m):
        raise InputError("the grid is another problem's", "describe this one's", "weights.grid")
    costs = np.empty((4, len(grid.row)))
    try:
        costs[0], costs[1] = times.plain_us, times.crossed_us
        costs[2], costs[3] = times.tail_us, times.row_us
    except ValueError as error:
        fix = f"give a number, or one for each of the {len(grid.row)} rows"
        raise InputError("block times of the wrong shape", fix, "weights") from error
    owns = grid.hi > grid.lo
    costs = np.where(owns, np.rint(costs * PICOSECONDS_PER_US), 0.0)
    bound = (costs * (grid.hi - grid.lo + 1)).sum() * problem.kv_heads
    if not (bound < MAX_TOTAL_COST and costs.min(initial=0) >= 0):
        problem_text = "block times are negative, not numbers, or add up to weeks"
        raise InputError(problem_text, "give times in microseconds", "weights")
    plain, crossed, tail = np.maximum(costs[:3], owns).astype(np.int64)  # no block is free
    extra = costs[3].astype(np.int64)
    last = grid.hi - owns
    clear_lo, clear_hi = np.minimum(grid.clear_lo, last), np.minimum(grid.clear_hi, last)
    clear = clear_hi - clear_lo
    rows = np.zeros((len(grid.row) + 1, loops.ROW_WORDS), np.int64)
    rows.T[: loops.BEFORE, :-1] = grid.lo, grid.hi, clear_lo, clear_hi, plain, crossed, tail, extra
    rows[1:, loops.BEFORE] = (
        clear * plain + (last - grid.lo - clear) * crossed + tail + extra
    ).cumsum()
    return rows.ravel()


def _log(
    problem: SplitProblem, params: TileParams, cores: int, policy: str, result: SplitResult
) -> None:
    logger.debug("split input: %s, %s, core_num=%d, policy=%s", problem, params, cores, policy)
    fields = result.as_json()
    fields |= fields.pop("fd_res")
    logger.debug("split result: %s", ", ".join(f"{name}={one}" for name, one in fields.items()))
