"""The three ways to share a grid's blocks among cores."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from tilefwk import limits
from tilefwk.arithmetic import Integers
from tilefwk.errors import InputError, suggest
from tilefwk.split import loops
from tilefwk.split.problem import (
    MAX_TOTAL_COST,
    SplitProblem,
    TileParams,
    checked_row_count,
    whole_number,
)
from tilefwk.split.result import SplitResult, unpack
from tilefwk.split.runner import Loop

logger = logging.getLogger(__name__)

Policy = Literal["vendor", "optimal", "timed"]
POLICIES: tuple[Policy, ...] = get_args(Policy)

MAX_VEC_CUBE_RATIO = 16
TIMED_PRECISION = 4096  # bisection stops within this fraction of the mean load

make_plan = Loop(loops.make_plan)
_NO_ROWS: Integers = np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class BlockTimes:
    """What `timed` balances, in whole ticks of any length.

    Each row of the grid has the words that `loops` names: its spans; the time of a PLAIN block, of
    one that the mask's edge has CROSSED and of its TAIL; and the EXTRA that each of its cores pays.
    """

    rows: Integers
    merge_ticks: Callable[[SplitResult], float] | None = None  # asked only of plans that cut rows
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
        result = _plan(problem, params, _NO_ROWS, cores, ratio, max_parts, 0)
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
    plan = make_plan(row_count, problem.words, rows, m, s, f, cores, ratio, max_parts, slack)
    return unpack(tuple(np.asarray(plan).tolist()), cores, ratio)


def _split_timed(
    problem: SplitProblem, params: TileParams, cores: int, ratio: int, times: BlockTimes
) -> SplitResult:
    """The best of the partitions with ever fewer parts to a row, down to whole rows."""
    rows, m, group = times.rows, params.m_base_size, problem.group_size
    row_count = sum([(q * group + m - 1) // m for q in problem.q_lens])
    if len(rows) != (row_count + 1) * loops.ROW_WORDS:
        raise InputError("the rows are another problem's", "weigh this one's", "weights.rows")
    total = int(rows[-loops.ROW_WORDS + loops.BEFORE]) * problem.kv_heads
    if not 0 <= total < MAX_TOTAL_COST:
        raise InputError("block times are negative or too long", "use longer ticks", "weights")
    slack = total // (cores * TIMED_PRECISION)
    max_parts = whole_number("max_parts", times.max_parts, 1, 2**31)
    best, best_ticks = None, 0.0
    while True:
        result = _plan(problem, params, rows, cores, ratio, max_parts, slack)
        ticks = float(result.max_cost)
        if result.num_of_fd_head and times.merge_ticks:
            ticks += times.merge_ticks(result)
        if best is None or ticks <= best_ticks:
            best, best_ticks = result, ticks
        if not result.num_of_fd_head or result.max_cost > best_ticks:  # fewer parts only slow it
            return best
        max_parts = (result.max_s2_split_num + 1) // 2


def _log(
    problem: SplitProblem, params: TileParams, cores: int, policy: str, result: SplitResult
) -> None:
    logger.debug("split input: %s, %s, core_num=%d, policy=%s", problem, params, cores, policy)
    fields = result.as_json()
    fields |= fields.pop("fd_res")
    logger.debug("split result: %s", ", ".join(f"{name}={one}" for name, one in fields.items()))
