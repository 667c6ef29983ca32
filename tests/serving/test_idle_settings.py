"""A setting or a chip figure that cannot take effect is warned of."""

import json
from dataclasses import replace

import pytest

import tilefwk
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target

MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 16, "n": 16, "k": 16}
RELU = {"kind": "vector", "name": "relu", "op": "Relu", "dtype": "fp16", "inputs": [[64]]}


@pytest.mark.parametrize(
    ("op", "settings", "is_idle"),
    [
        (RELU, {"max_fusion_size": 2}, True),
        (MATMUL, {"att_accuracy_level": 0}, True),
        (RELU, {"att_accuracy_level": 0}, False),
        (RELU, {"force_schedule_result": 0, "force_template_op_name": "rleu"}, True),
        (RELU, {"force_schedule_result": 0, "force_template_op_name": "relu"}, False),
    ],
)
def test_a_setting_that_no_op_uses_is_warned_of(op, settings, is_idle, tmp_path, caplog):
    path = tmp_path / "workload.json"
    path.write_text(json.dumps({"soc": "910B2", "ops": [op]}))
    tilefwk.estimate(tilefwk.load(path), settings=settings)
    assert (f"{next(iter(settings))} does not apply" in caplog.text) == is_idle


def test_attention_on_a_chip_with_smaller_buffers_is_warned_of(caplog):
    op = tilefwk.make_op(kind="attention", q_heads=8, head_dim=128, q_lens=1, kv_lens=512)
    template_for(op, Target(find_chip("910B4")))
    assert not caplog.text
    template_for(op, Target(replace(find_chip("910B4"), l0a_bytes=12_288)))
    assert "has smaller l0a_bytes" in caplog.text
