"""More blocks than cores, and the room that a bias or a scale takes."""

import numpy as np
import pytest

from support.template_contract import make_template
from tilefwk.base.errors import InputError
from tilefwk.kinds.pinning import pinned_tiling

LARGE = {"kind": "matmul", "dtype": "fp16", "m": 3072, "n": 4096, "k": 4096, "operator": "own"}
BLOCK = {"base_m": 128, "base_n": 256}


def test_more_blocks_than_cores_run_in_waves():
    template = make_template(LARGE)
    launches = {
        cores: template.launch(pinned_tiling(template, BLOCK | {"cores": cores}))
        for cores in (24, 25, 48)
    }
    assert [launch.block_dim for launch in launches.values()] == [24, 25, 48]
    assert not any(map(template.faults, launches.values()))
    one, ragged, two = (template.simulate(launch).time_us for launch in launches.values())
    assert one < two < 1.05 * one
    assert ragged > 1.7 * one


def test_blocks_in_waves_compute_the_product():
    template = make_template(LARGE | {"m": 130, "n": 100, "k": 40})
    launch = template.launch(pinned_tiling(template, {"cores": 50, "base_m": 16, "base_n": 16}))
    a, b = template.sample_inputs(np.random.default_rng(0))
    np.testing.assert_allclose(template.run_tiled(launch, [a, b])[0], a @ b, atol=1e-9)


def test_a_bias_must_fit_the_bias_table():
    wide = {"base_m": 64, "base_n": 512}
    assert pinned_tiling(make_template(LARGE), wide)
    assert pinned_tiling(make_template(LARGE | {"bias": True}, "950"), wide)
    with pytest.raises(InputError, match="bias_table: needs 2048 bytes of 1024"):
        pinned_tiling(make_template(LARGE | {"bias": True}), wide)


@pytest.mark.parametrize(
    ("extra", "base_k"), [({"bias": True}, 64), ({"dtype": "int8", "out_dtype": "fp16"}, 128)]
)
def test_a_full_l1_leaves_no_room_for_a_bias_or_a_scale(extra, base_k):
    full = BLOCK | {"base_k": 64, "step_ka": 8, "step_kb": 4, "l1_buffers": 2}
    assert pinned_tiling(make_template(LARGE), full)
    with pytest.raises(InputError, match="L1: needs"):
        pinned_tiling(make_template(LARGE | extra), full | {"base_k": base_k})
