"""Defaults, pins, and what is found in a damaged launch record."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.template_contract import make_template
from support.vector_ops import op_fields
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.vector.plan import STRUCT, Plan


@pytest.mark.parametrize(
    ("elements", "tile", "blocks"), [(4096, 280, 15), (65536, 1368, 48), (4194304, 7944, 48)]
)
def test_the_default_of_an_add_is_the_vendors(elements, tile, blocks):
    template = make_template(op_fields("Add", [elements]))
    assert (template.baseline, template.default_tiling()) == ("vendor", (blocks, 1, tile, 2, 0))


def test_a_row_too_long_for_the_ub_gets_a_stand_in_on_every_core():
    template = make_template(op_fields("Softmax", [96, 151936]))
    assert (template.baseline, template.default_tiling()[0]) == ("stand-in", 48)


def test_a_concat_within_rows_gets_a_stand_in_with_whole_rows():
    template = make_template(op_fields("Concat", [4096, 100], "bf16"))
    assert (template.baseline, template.default_tiling()[2]) == ("stand-in", 300)


def test_a_pin_gets_one_buffer_where_two_do_not_fit():
    template = make_template(op_fields("RealDiv", [1 << 20]))
    assert pinned_tiling(template, {"tile_cols": 4096})[3] == 2
    assert pinned_tiling(template, {"tile_cols": 12288})[3] == 1


def test_more_blocks_than_rows_spread_the_reduction():
    template = make_template(op_fields("ReduceMin", [1, 65536]))
    tiling = pinned_tiling(template, {"block_dim": 128, "tile_rows": 1, "tile_cols": 512})
    assert template.describe(tiling)["spread"] == 1
    assert template.workspace_bytes(tiling) == 128 * 4


def test_a_ub_overflow_shows_each_buffer_and_a_tile_that_fits():
    template = make_template(op_fields("Sigmoid", [4096, 4096], "bf16"))
    with pytest.raises(InputError) as caught:
        pinned_tiling(template, {"tile_rows": 16, "tile_cols": 1001, "buffers": 2})
    assert (
        "ub: needs 201,728 bytes of the 196,352 that the reserve leaves: input 0 2 x 32,256, "
        "output 0 2 x 32,256, temporaries 1 x 64,512, scratch 8,192"
    ) in caught.value.problem
    assert "nearest legal" in caught.value.fix


def test_a_forcing_flag_narrows_the_space():
    fields = op_fields("ReduceSum", [1000, 8192])
    forced = make_template(fields, config=AutoFuseConfig(force_schedule_result=1))
    assert forced.default_tiling()[4] == 1
    (violation,) = forced.violations((40, 4, 512, 2, 0))
    assert violation.constraint == "forced_case"


def test_a_neighbours_tiles_shrink_to_the_shape():
    template = make_template(op_fields("Softmax", [3, 100]))
    given = {"block_dim": 48, "tile_rows": 8, "tile_cols": 1024, "buffers": 2, "spread": 0}
    assert template.adapt(given)[1:3] == (3, 100)


def test_an_empty_op_costs_only_its_launch():
    template = make_template(op_fields("RmsNorm", [0, 1024]))
    simulation = template.simulate(template.launch(template.default_tiling()))
    assert simulation.time_us == simulation.launch_us > 0


@pytest.mark.parametrize(
    ("op", "tiling", "damage"),
    [
        ("Exp", (4, 1, 32, 2, 0), {"tiles_per_block": 2}),
        ("Softmax", (4, 3, 8, 2, 0), {"tiles_per_block": 6}),
        ("ReduceSum", (5, 12, 8, 2, 1), {"spread": 0}),
        ("ReduceSum", (5, 12, 8, 2, 1), {"tile_cols": 7}),
    ],
)
def test_a_damaged_plan_has_faults_and_computes_the_wrong_thing(op, tiling, damage):
    template = make_template(op_fields(op, [12, 40]))
    launch = template.launch(tiling)
    plan = Plan(*STRUCT.unpack(launch.tiling_data))._replace(**damage)
    damaged = replace(launch, tiling_data=STRUCT.pack(*plan))
    inputs = template.sample_inputs(np.random.default_rng(0))
    (wanted,) = template.run_untiled(inputs)
    assert not template.faults(launch)
    assert np.allclose(template.run_tiled(launch, inputs)[0], wanted)
    assert template.faults(damaged)
    assert not np.allclose(template.run_tiled(damaged, inputs)[0], wanted)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(0, STRUCT.size - 1), st.integers(0, 255), st.sampled_from([0, 1, 40, 2**64 - 1]))
def test_any_bytes_either_have_faults_or_simulate(position, byte, block_dim):
    template = make_template(op_fields("ReduceSum", [1000, 8192]))
    launch = template.launch((40, 4, 512, 2, 0))
    data = bytearray(launch.tiling_data)
    data[position] = byte
    changed = replace(launch, block_dim=block_dim, tiling_data=bytes(data))
    assert template.faults(changed) or template.simulate(changed).time_us >= template.bound_us()
