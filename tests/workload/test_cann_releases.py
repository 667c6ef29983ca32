"""Which of a server's products run as MatMulV3 depends on its release's CANN."""

import pytest

import tilefwk
from support.scripts import QWEN, write_script

WIDE = QWEN | {"hidden_size": 12288, "intermediate_size": 12288, "num_hidden_layers": 2}
DECODE = {"kind": "matmul", "dtype": "bf16", "m": 256, "n": 9344, "k": 9216, "trans_b": True}


@pytest.mark.parametrize(
    ("fields", "operator"),
    [
        ({}, "MatMulV3"),
        ({"n": 32768, "k": 20480, "trans_b": False}, "MatMulV3"),
        ({"operator": "own"}, "own"),
        *(({"m": 257}, ""), ({"n": 9216}, ""), ({"n": 32896}, ""), ({"n": 9360}, "")),
        *(({"k": 9088}, ""), ({"k": 20608}, ""), ({"k": 9232}, "")),
        *(({"trans_a": True}, ""), ({"dtype": "fp32"}, ""), ({"weight_format": "NZ"}, "")),
    ],
)
def test_the_open_rule_of_cann_9_2(fields, operator):
    op = tilefwk.make_op(**DECODE | fields)
    assert op.under_cann((9, 2)).operator == operator
    assert op.under_cann((9, 1)) == op


@pytest.mark.parametrize(("release", "has_bank"), [("0.29", False), ("0.30", True), ("0.35", True)])
def test_a_bank_reaches_a_wide_decode_from_0_30_on(tmp_path, release, has_bank):
    script = write_script(tmp_path, "--max-num-seqs 8 --max-model-len 4096", WIDE)
    workload = tilefwk.load(script, soc="910B3", release=release)
    wide = [
        op for op in workload.ops if op.kind == "matmul" and op.m <= 8 and op.n == op.k == 12288
    ]
    assert wide
    kernel = tilefwk.estimate(tilefwk.make_workload(wide[:1], "910B3")).kernels[0]
    assert kernel.apply_note.startswith("A bank reaches it") == has_bank
