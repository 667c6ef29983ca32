import csv

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.att_problems import add, problems, total
from support.reference import shared
from tilefwk.base.dtypes import parse_dtype
from tilefwk.kinds.vector.att import Instruction, Transfer
from tilefwk.kinds.vector.att.cases import all_cases
from tilefwk.kinds.vector.att.cost import CaseCost
from tilefwk.kinds.vector.att.figures import INSTRUCTIONS, issued_cycles, linear_cycles

OUR_NAMES = {
    "CompareEQAligned": "Compare",
    "CompareScalarEQ": "CompareScalar",
    "Eq": "Compare",
    "Vcadd": "ReduceSum",
}


def test_the_figures_are_the_vendors():
    compared = 0
    for row in csv.DictReader(shared("spec/vector_costs.csv").read_text().splitlines()):
        name = OUR_NAMES.get(row["api"], row["api"].removeprefix("Whole"))
        if name not in INSTRUCTIONS or name == "Sigmoid":  # the vendor never uses Sigmoid's row
            continue
        for dtype in map(parse_dtype, row["src_dtype"].split("|")):
            if row["model"] == "linear":
                found = linear_cycles(name, dtype, parse_dtype(row["dst_dtype"]))
                assert found == (float(row["slope"]), float(row["fixed"])), row
            else:
                assert issued_cycles(name, dtype) == [(int(row["latency"]), int(row["issue"]))], row
            compared += 1
    assert compared > 200


def cost_of(problem, rows, cols, v2=False, case=-1):
    return CaseCost(problem, all_cases(problem)[case], v2).of_tile(rows, cols, ceilings=True)


@pytest.mark.parametrize(
    ("v2", "tile", "load", "store"),
    [
        (False, (8, 1000), 32000 / 17.8554 + 27.01, 32000 / 11.855 + 12.09),
        (False, (2, 8), 64 / 11.5602 + 27.01 + 0.14 * 224, 64 / 11.855 + 12.09 + 0.04 * 224),
        (False, (2, 4), 1024 / 11.5602 + 27.01, 2 * (-2.402 * 16 + 114.02) + 12.09),
        (False, (1, 100), 400 / 11.5602 + 27.01, 400 / 2 + 1.3),
        (False, (1, 513), 2052 / 11.5602 + 27.01, 1540 / 11.855 + 256),
        (True, (8, 1000), 32000 / 15.13695 + 160, 32000 / 16.9065 + 160),
        (True, (2, 8), 256 / 16.3399 + 160 + 0.01 * 3968, 64 / 16.9065 + 160 + 0.077 * 3968),
    ],
)
def test_each_size_of_transfer_has_its_formula(v2, tile, load, store):
    cost = cost_of(add(1000, 100), *tile, v2)
    assert cost.loads.cycles(2) == pytest.approx(2 * load)
    assert cost.stores.cycles(2) == pytest.approx(store)


def test_a_row_pitch_costs_a_stride_penalty():
    sliced = add(64, 100, other=Transfer("fp32", row_pitch=100))
    extra = cost_of(sliced, 10, 64).loads.fixed - cost_of(add(64, 100), 10, 64).loads.fixed
    assert extra == pytest.approx(0.07 * 10 * 36)


def test_a_broadcast_row_is_loaded_once_and_copied_for_each_row():
    dense = cost_of(add(64, 100), 10, 64, case=0)
    biased = cost_of(add(64, 100, other=Transfer("fp32", spans_rows=False)), 10, 64, case=0)
    assert biased.loads.cycles(1) == pytest.approx(dense.loads.cycles(1) / 2)
    assert biased.load_head.small_bytes == 256
    assert biased.vector - dense.vector == pytest.approx(10 / 255 * (0.0157 * 255 * 64 + 12.9966))


@pytest.mark.parametrize(("length", "issues"), [(64, 1), (4096, 65), (8192, 131)])
def test_a_sum_on_the_950_adds_registers_in_levels(length, issues):
    assert cost_of(total(1, length, "cols"), 1, length, v2=True).vector == 20 + 19 + issues


def test_instructions_on_the_950_fuse_into_one_function():
    work = (Instruction("Exp", "fp32"), Instruction("Mul", "fp32"))
    fused = add(640)._replace(instructions=work)
    assert cost_of(fused, 1, 640, v2=True).vector == 20 + 13 + (4 + 1) * 10


@given(problems(), st.booleans(), st.lists(st.integers(1, 9000), min_size=2, max_size=2))
def test_arrays_are_priced_as_numbers_are(problem, v2, sizes):
    rows, cols = np.minimum(sizes, problem.rows), np.minimum(sizes[::-1], problem.cols)
    tiles = zip(rows.tolist(), cols.tolist(), strict=True)
    singly = [cost_of(problem, *tile, v2).cycles(3, 7) for tile in tiles]
    together = cost_of(problem, rows, cols, v2).cycles(np.full(2, 3), np.full(2, 7))
    assert together.tolist() == pytest.approx(singly)
