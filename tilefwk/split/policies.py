"""The three ways to share a grid's blocks among cores."""

import logging
from typing import Literal, NamedTuple, get_args

import numpy as np

from tilefwk.base import limits
from tilefwk.base.arithmetic import Integers
from tilefwk.base.errors import InputError, suggest
from tilefwk.split import loops
from tilefwk.split.geometry import Stretch, Words, list_stretches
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

make_plan, _list_stretches = Loop(loops.make_plan), Loop(list_stretches)
_TOTAL = loops.BEFORE - loops.ROW_WORDS  # the word of all rows' cost, from the end
_NO_WORDS: Integers = np.zeros(0, np.int64)


class BlockTimes(NamedTuple):
    """What `timed` balances, in whole ticks of any length.

    Each row of the grid has the words that `loops` names: its spans; the time of a PLAIN block, of
    one that the mask's edge has CROSSED and of its TAIL; and the EXTRA that each of its cores pays.
    """

    rows: Integers
    merge: Integers = _NO_WORDS  # MERGE_ONCE, MERGE_PART and MERGE_ROW; none if it is free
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
    if policy not in POLICIES:
        raise InputError(f"unknown policy {policy!r}", suggest(str(policy), POLICIES), "policy")
    if (policy == "timed") != (weights is not None):
        fix = "pass block times with 'timed', and with no other policy"
        raise InputError(f"the policy is {policy!r}", fix, "weights")
    if weights is not None:
        _check_rows(problem, params.m_base_size, weights.rows)
        if not 0 <= int(weights.rows[_TOTAL]) * problem.kv_heads < MAX_TOTAL_COST:
            raise InputError("block times are negative or too long", "use longer ticks", "weights")
        whole_number("max_parts", weights.max_parts, 1, 2**31)
    cores = whole_number("core_num", cores, 1, limits.MAX_SPLIT_CORES)
    ratio = whole_number("vec_cube_ratio", vec_cube_ratio, 1, MAX_VEC_CUBE_RATIO)
    words = split_words(problem, params, cores, ratio, policy, weights)
    return unpack(words, cores, ratio)


def split_words(
    problem: SplitProblem,
    params: TileParams,
    cores: int,
    ratio: int,
    policy: str,
    weights: BlockTimes | None,
) -> Words:
    """`split` without checks or `unpack`, for callers whose own loops weigh rows and read plans."""
    rows, merge, max_parts = weights or (_NO_WORDS, _NO_WORDS, cores)
    max_parts = loops.VENDOR if policy == "vendor" else max_parts
    row_count = checked_row_count(problem, params)
    words = make_plan(row_count, problem.words, rows, merge, *params, cores, ratio, max_parts)
    if logger.isEnabledFor(logging.DEBUG):
        _log(problem, params, cores, policy, unpack(words, cores, ratio))
    return words


def describe_grid(problem: SplitProblem, params: TileParams) -> list[Stretch]:
    """List the rows that the kernel walks, for one head of each request."""
    row_count, m, s = checked_row_count(problem, params), params.m_base_size, params.s2_base_size
    return list(map(Stretch._make, _list_stretches(row_count, problem.words, m, s)))


def _check_rows(problem: SplitProblem, m: int, rows: Integers) -> None:
    group = problem.group_size
    row_count = sum([(q * group + m - 1) // m for q in problem.q_lens])
    if len(rows) != (row_count + 1) * loops.ROW_WORDS:
        raise InputError("the rows are another problem's", "weigh this one's", "weights.rows")


def _log(
    problem: SplitProblem, params: TileParams, cores: int, policy: str, result: SplitResult
) -> None:
    logger.debug("split input: %s, %s, core_num=%d, policy=%s", problem, params, cores, policy)
    fields = result.as_json()
    fields |= fields.pop("fd_res")
    logger.debug("split result: %s", ", ".join(f"{name}={one}" for name, one in fields.items()))
