"""The forms of the table: rows that are in no fit, their growth, and a user's calibration."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cli import run_json, write_ops
from support.reference import shared
from support.template_contract import assert_keeps_contract, make_template
from tilefwk.kinds.fixed.table import TABLE

SIZES = {"requests": 2, "tokens": 8, "kv_len": 9000, "heads": 16, "kv_heads": 2, "head_dim": 128}
SIZES |= {"topk": 8, "ratio": 4, "hidden": 4096, "inter": 1024, "experts": 64, "ep": 8}
SIZES |= {"ranks": 8, "buffer_bytes": 2**20}


def time_us(soc="A3", **fields):
    template = make_template({"kind": "fixed"} | fields, soc)
    return template.simulate(template.launch(())).time_us


@pytest.mark.parametrize("op", TABLE)
@given(grown=st.sampled_from(["tokens", "kv_len", "hidden", "heads"]), factor=st.integers(2, 64))
def test_more_work_is_never_faster_nor_under_the_roofline(op, grown, factor):
    larger = SIZES | {"op": op, grown: SIZES[grown] * factor}
    assert time_us(**larger) >= time_us(op=op, **SIZES) > 0
    assert_keeps_contract(make_template({"kind": "fixed"} | larger, "A3"), batch_tolerance=1e-9)


def test_the_rows_that_are_in_no_fit_are_near():
    with shared("data/models/timings_layers.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["use"] == "check"]
    chips = {"A3-20c": "Ascend910_9362,clock_mhz=1650", "950-32c": "950DT_9581"}
    ratios = []
    for row in rows:
        sizes = {name: int(row[name]) for name in SIZES if row.get(name)}
        soc = chips.get(row["soc"], "A3")
        if "+" in row["op"]:
            simulated_us = time_us(soc, op="LightningIndexer", **sizes)
            simulated_us += time_us(soc, op="SparseFlashAttention", **sizes | {"head_dim": 576})
        else:
            simulated_us = time_us(soc, op=row["op"], **sizes)
        ratios.append(simulated_us / float(row["duration_us"]))
    assert len(ratios) == 8
    assert sum(0.8 < ratio < 1.2 for ratio in ratios) >= 7  # not the 950's short convolution


def test_the_fused_moe_waits_for_the_rank_with_the_most_busy_experts():
    op = {"op": "DispatchFFNCombine", "dtype": "w8a8", "tokens": 1, "hidden": 6144, "inter": 2048}
    op |= {"topk": 8, "experts": 256, "ep": 32}  # five of a rank's eight are busy on average
    assert time_us(**op, busy_experts=7) < time_us(**op) <= time_us(**op, busy_experts=8)


def test_calibrate_refits_them(tmp_path):
    ops = [
        {"kind": "fixed", "op": "LightningIndexer", "tokens": 256, "heads": 32, "kv_len": 2**power}
        for power in range(12, 21)
    ]
    for op in ops:
        op["measured_us"] = 0.6 * time_us(**op)
    path = write_ops(tmp_path, ops, "A3")
    (fitted,) = run_json("calibrate", path, "--name", "mine")["kinds"]
    assert (fitted["kind"], fitted["verdict"]) == ("fixed", "better")
    for kernel in run_json("estimate", path, "--calibration", "mine")["kernels"]:
        assert kernel["time_us"] == pytest.approx(kernel["measured_us"], rel=0.08)
