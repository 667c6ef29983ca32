"""The tiling data: the vendor's layout, and what damage to it does."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.template_contract import make_template

# The splitter's worked example: four cores, and the first row in three parts.
EXAMPLE = {"kind": "attention", "q_heads": 8, "kv_heads": 1, "head_dim": 16}
EXAMPLE |= {"q_lens": 1, "kv_lens": [1800, 700]}
TILING = (32, 512, 4, 0, 8)


def words(launch, offset, count=1):
    return list(struct.unpack_from(f"<{count}I", launch.tiling_data, offset))


def damaged(launch, offset, value):
    data = bytearray(launch.tiling_data)
    struct.pack_into("<I", data, offset, value)
    return replace(launch, tiling_data=bytes(data))


def test_fields_lie_at_the_vendors_offsets():
    launch = make_template(EXAMPLE).launch(TILING)
    assert len(launch.tiling_data) == 1512
    expected = {
        0: [2, 1, 8, 1, 1800, 16, 0],
        48: [4],
        100: [2**31 - 1] * 2,
        120: [8 * 512, 8 * 32, 2 * 24 * 32 * 32, 32 * 24 * 32, 32, 512],
        144: [0, 0, 1, 2, 0],
        352: [1, 2, 0, 0],
        456: [1, 0, 8, 1],
        680: [3, 0],
        784: [0, 1, 2, 0],
        888: [1],
        992: [8],
    }
    assert {at: words(launch, at, len(values)) for at, values in expected.items()} == expected
    assert launch.workspace_bytes == 24 * 8 * (12 * 512 + 16 * 32) + 8 * 24 * 32 * (32 + 16)


@pytest.mark.parametrize(
    ("backward", "offset", "value"),
    [
        (False, 156, 1),  # the last core stops a request early
        (False, 680, 2),  # the merge leaves out a part
        (False, 792, 1),  # two cores write the same slot
        (False, 992, 5),  # the merge leaves out queries
        (False, 468, 0),  # no vector merges
        (True, 156, 1),
        (True, 148, 2),  # a core runs on into the work of the next two
    ],
)
def test_a_damaged_plan_has_faults_and_computes_the_wrong_thing(backward, offset, value):
    template = make_template(EXAMPLE | {"backward": backward})
    launch = damaged(template.launch(TILING[: len(template.parameters)]), offset, value)
    assert template.faults(launch)
    inputs = template.sample_inputs(np.random.default_rng(0))
    assert not np.allclose(template.run_tiled(launch, inputs)[0], template.run_untiled(inputs)[0])


@pytest.mark.parametrize("field", ["block_dim", "tiling_key", "workspace_bytes"])
def test_a_launch_must_match_its_tiling_data(field):
    template = make_template(EXAMPLE)
    launch = template.launch(TILING)
    assert template.faults(replace(launch, **{field: getattr(launch, field) - 1}))


@given(
    st.sampled_from([12, 34, 35, 36, 37, 39, 62, 65, 88, 89, 114, 116, 117]) | st.integers(0, 377),
    st.integers(0, 40) | st.integers(0, 2**32 - 1),
)
def test_any_word_gives_a_fault_or_a_plan_that_still_computes_the_right_thing(word, value):
    template = make_template(EXAMPLE)
    launch = damaged(template.launch(TILING), 4 * word, value)
    if not template.faults(launch):
        inputs = template.sample_inputs(np.random.default_rng(0))
        assert np.allclose(template.run_tiled(launch, inputs), template.run_untiled(inputs))
