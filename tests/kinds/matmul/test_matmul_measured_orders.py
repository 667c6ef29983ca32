"""The model puts tilings in the order in which real chips ran them."""

import csv
from itertools import permutations

import pytest

from support.reference import shared
from support.template_contract import make_template
from tilefwk.kinds.pinning import pinned_tiling

TIE = 1.03
CUBE = {"m": 8192, "n": 8192, "k": 8192}
ONE_BLOCK_A_LOAD = {"step_ka": 1, "step_kb": 1, "l1_buffers": 1}


def simulated_us(soc, sizes, pin):
    fields = {"kind": "matmul", "dtype": "fp16", "trans_b": True, "operator": "a sample"}
    template = make_template(fields | sizes, soc)
    tiling = pinned_tiling(template, {"base_k": 64, **pin})
    return template.simulate(template.launch(tiling)).time_us


def rows_of(table):
    with shared(f"data/timings/{table}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def measured_us(kernel, soc):
    rows = (row for row in rows_of("measured") if row["kernel"].startswith(kernel))
    return {int(row["case"]): float(row["task_us"]) for row in rows if row["soc"] == soc}


def assert_same_order(measured, simulated):
    gaps = [(a, b) for a, b in permutations(simulated, 2) if measured[a] > TIE * measured[b]]
    assert gaps
    for slower, faster in gaps:
        assert simulated[slower] > simulated[faster], (slower, faster, simulated)


def sample_cases(cores, base_m, full_step_ka):
    """The six steps by which the vendor's sample speeds up one product."""
    block = {"cores": cores, "base_m": base_m, "base_n": 256, "l0c_buffers": 1}
    return [
        block | ONE_BLOCK_A_LOAD | {"cores": 1, "base_m": 64, "base_n": 64},
        block | ONE_BLOCK_A_LOAD | {"cores": 1},
        block | ONE_BLOCK_A_LOAD,
        block | ONE_BLOCK_A_LOAD,
        block | {"step_ka": 2, "step_kb": 2},
        block | {"step_ka": full_step_ka, "step_kb": 4},
    ]


def test_the_910b1_sample_cases_keep_their_order():
    cases = enumerate(sample_cases(24, 128, 8))
    simulated = {case: simulated_us("910B1", CUBE, pin) for case, pin in cases}
    assert_same_order(measured_us("matmul", "Ascend910B1"), simulated)


def test_the_950_sweep_keeps_its_order():
    rows = [row for row in rows_of("timings_sweeps") if row["sweep"] == "matmul_950PR"]
    cases = enumerate(sample_cases(32, 256, 4))
    simulated = {case: simulated_us("950PR_9589", CUBE, pin) for case, pin in cases}
    assert_same_order([float(row["duration_us"]) for row in rows], simulated)


def copy_us(soc, columns, tile_columns, reads=1, l2_passes=1):
    """A product with one fractal of B a block does little but copy A into L1."""
    sizes = {"m": 12288, "n": 16 * reads, "k": columns}
    base_k = min(tile_columns, 256)
    steps = {"base_k": base_k, "step_ka": tile_columns // base_k, "step_kb": 1024 // base_k}
    pin = {"base_m": 64, "base_n": 16, "split_k": 1, "l2_passes": l2_passes, **steps}
    return simulated_us(soc, sizes, pin)


CHIPS = pytest.mark.parametrize(("family", "soc"), [("A2/A3", "910B1"), ("950", "950PR_9589")])


@CHIPS
def test_short_and_unaligned_rows_slow_a_copy_into_l1(family, soc):
    shapes = {1: (12288, 64), 2: (12288, 256), 3: (12287, 256)}
    simulated = {case: copy_us(soc, *shape) for case, shape in shapes.items()}
    assert_same_order(measured_us("copy GM->L1", family), simulated)


@CHIPS
def test_rereading_a_quarter_at_a_time_beats_rereading_the_whole(family, soc):
    simulated = {
        case: copy_us(soc, 12288, 1024, 4, passes) for case, passes in {4: 1, 5: 4}.items()
    }
    measured = measured_us("copy GM->L1", family)
    assert_same_order(measured, simulated)
    assert simulated[4] / simulated[5] == pytest.approx(measured[4] / measured[5], rel=0.4)
