"""The model orders tilings as the vendor's add and copy samples measured them.

The samples also helped to set the constants: this guards a calibration, and validates nothing.
"""

import csv
from itertools import permutations

import pytest

from support.reference import shared
from support.template_contract import make_template
from support.vector_ops import op_fields
from tilefwk.kinds.pinning import pinned_tiling

TIE = 1.03


def time_us(fields, soc, block_dim, tile_rows, tile_cols, **others):
    template = make_template(fields, soc)
    given = {"block_dim": block_dim, "tile_rows": tile_rows, "tile_cols": tile_cols, **others}
    return template.simulate(template.launch(pinned_tiling(template, given))).time_us


def assert_ordered_as_measured(kernel, family, predicted):
    with shared("data/timings/measured.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["kernel"].startswith(kernel)]
    measured = {
        int(row["case"]): float(row["task_us"]) for row in rows if row["soc"].startswith(family)
    }
    pairs = [(a, b) for a, b in permutations(predicted, 2) if measured[a] > TIE * measured[b]]
    assert len(pairs) >= 3
    assert [(a, b) for a, b in pairs if predicted[a] <= predicted[b]] == []


@pytest.mark.parametrize(
    ("family", "soc", "cores", "tile"),
    [("A2", "910B1", 48, 16384), ("950", "950PR_9589", 64, 21760)],
)
def test_the_add_cases_keep_their_order(family, soc, cores, tile):
    add = op_fields("Add", [8192, 8192], "fp16")
    cases = {1: (1, 4096), 2: (cores, 4096), 3: (cores, tile)}
    predicted = {
        case: time_us(add, soc, blocks, 1, size, buffers=1)
        for case, (blocks, size) in cases.items()
    }
    assert_ordered_as_measured("add", family, predicted)


@pytest.mark.parametrize(
    ("family", "soc", "cores"), [("A2", "910B1", 48), ("950", "950PR_9589", 64)]
)
def test_the_copy_cases_keep_their_order(family, soc, cores):
    cases = {1: (12288, 1, 64), 2: (12288, 64, 64), 3: (12288, 64, 1024), 4: (12287, 64, 1024)}
    predicted = {
        case: time_us(op_fields("TensorMove", [12288, cols], "fp16"), soc, cores, *tile)
        for case, (cols, *tile) in cases.items()
    }
    assert_ordered_as_measured("copy GM->UB", family, predicted)


def test_a_second_wave_costs_more_than_its_share():
    mean = op_fields("ReduceMean", [1000, 8192]) | {"l2": "warm"}
    assert time_us(mean, "910B4", 50, 20, 512) > 1.4 * time_us(mean, "910B4", 40, 25, 512)


def test_rereading_is_quick_only_while_the_data_fits_in_l2():
    def speed_up(rows):
        fields = op_fields("TensorMove", [rows, 12288], "fp16")
        return time_us(fields, "910B1", 48, 1, 32768) / time_us(
            fields | {"l2": "warm"}, "910B1", 48, 1, 32768
        )

    assert speed_up(3072) > 1.5
    assert speed_up(12288) == pytest.approx(1)
