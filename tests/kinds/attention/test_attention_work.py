"""Each core's runs, against a sum over its blocks one by one."""

import numpy as np
import pytest
from hypothesis import given, settings

import tilefwk
from support import split_reference as reference
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.attention import KIND
from tilefwk.kinds.attention.stages import block_cycles, rates_for
from tilefwk.kinds.attention.timing import block_work
from tilefwk.kinds.target import Target
from tilefwk.split import describe_grid, split

CHIP = find_chip("910B2")
OP = tilefwk.make_op(kind="attention", q_heads=8, head_dim=128, q_lens=1, kv_lens=1)
RATES = rates_for(OP, CHIP, KIND.constants(Target(CHIP)))


def cycles_of(problem, params, grid, block, is_last_of_core):
    head, row, column = block
    at = grid.first_row[head // problem.kv_heads] + row

    def cycles(column, closes):
        width = grid.tail_width[at] if column == grid.hi[at] - 1 else params.s2_base_size
        is_crossed = not grid.clear_lo[at] <= column < grid.clear_hi[at]
        return np.array(block_cycles(RATES, grid.height[at], width, is_crossed, closes))

    tail = grid.hi[at] - 1
    closing = cycles(tail, True) - cycles(tail, False)
    return cycles(column, False) + closing * (column == tail or is_last_of_core)


@settings(max_examples=100)
@given(reference.small_cases())
def test_a_cores_runs_hold_its_blocks_and_their_cycles(case):
    problem, params, _ = case
    ends, grid = split(*case, 2, "optimal").ends, reference.row_arrays(problem, params)
    stretches = describe_grid(problem, params)
    work = block_work(problem.kv_heads, params.s2_base_size, stretches, ends, RATES)
    cores = [each.runs for each in work for _ in range(each.cores)]
    shares = reference.blocks_by_core(list(reference.weighed_blocks(problem, params)), ends)
    for runs, share in zip(cores, shares, strict=True):
        listed = [cycles_of(problem, params, grid, each, each == share[-1]) for each in share]
        summed = [run.steps * np.array(run.cycles) for run in runs]
        assert sum(run.steps for run in runs) == len(share)
        assert sum(summed) == pytest.approx(sum(listed), abs=0.002)
