"""The baseline is the vendor's rule, and each product has the right route."""

import csv
import json
import random
import re
import subprocess
import sys
from collections import Counter

import pytest

import tilefwk
from support.reference import shared
from support.template_contract import make_template
from tilefwk.kinds.matmul.v3.default import default_conversions, vendor_tiling

FIELDS = ("m", "n", "k", "dtype", "trans_a", "trans_b", "bias", "weight_format")
SKINNY = {"m": 3072, "n": 40, "k": 16384}
DECODE = {"m": 16, "n": 4096, "k": 4096, "trans_b": True}


def estimated(soc="910B3", **fields):
    op = tilefwk.make_op(kind="matmul", **{"dtype": "fp16"} | fields)
    return tilefwk.estimate(tilefwk.make_workload([op], soc)).kernels[0]


def test_the_default_and_its_conversions_are_those_of_the_vendors_code():
    lines = shared("vectors/matmul_default_vectors.jsonl").read_text().splitlines()
    for case in map(json.loads, lines):
        fields = {name: case[name] for name in FIELDS} | {"kind": "matmul"}
        template = make_template(fields, case["soc"])
        assert template.op.is_incremental == case["incremental"]
        assert template.baseline == ("stand-in" if case["incremental"] else "vendor")
        if tiling := case["tiling"]:
            assert list(template.knowledge(template.default_tiling()).items()) == [*tiling.items()]
            converted = default_conversions(template.shape, tiling["tilingEnable"])
            assert converted == (case["nd2nz_a"], case["nd2nz_b"])


def test_the_default_is_the_one_recorded_beside_the_vendors_own_records():
    with shared("data/timings/matmul_bank_winners.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["default"] and row["k_aligned"] == "1"]
    rows = [row for row in rows if row["cores"] != "16" and row["dtype"] == row["out_dtype"]]
    assert len(rows) > 100
    for row in rows:
        fields = {name: int(row[name]) - (row[f"{name}_aligned"] == "0") for name in "mnk"}
        fields |= {name: row[name] == "1" for name in ("trans_a", "trans_b", "bias")}
        fields |= {"kind": "matmul", "dtype": row["dtype"], "weight_format": row["b_format"]}
        template = make_template(fields | {"operator": "MatMulV3"}, row["socs"].split(";")[0])
        found = list(template.knowledge(template.default_tiling()).values())
        assert found[1:] == [int(word) for word in row["default"].split(":")[1:]], row


def test_the_parameters_of_a_default_give_back_the_vendors_record():
    draw, kernels = random.Random(0), set()
    for _ in range(2000):
        sizes = {axis: draw.choice([round(2 ** draw.uniform(0, 16)), 64, 4096]) for axis in "mnk"}
        switches = {name: draw.random() < 0.4 for name in ("trans_a", "trans_b", "bias")}
        fields = {"kind": "matmul", "dtype": draw.choice(["fp16", "fp32"]), "operator": "MatMulV3"}
        template = make_template(fields | sizes | switches, draw.choice(["910B2", "910B4"]))
        record = vendor_tiling(template.shape)
        assert template.knowledge(template.default_tiling()) == record._asdict()
        kernels.add(record.tilingEnable)
    assert len(kernels) >= 7


def test_the_scorer_of_tilings_meets_every_target():
    command = [sys.executable, shared("tools/score_matmul.py")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("soc", "fields", "baseline", "route", "reason"),
    [
        ("910B3", SKINNY, "vendor", "bank", "assumed"),
        ("910_9382", {"m": 4096, "n": 4096, "k": 4096}, "vendor", "bank", "assumed"),
        ("910B3", {"m": 64, "n": 64, "k": 64, "operator": "matmulv3"}, "vendor", "bank", "runs as"),
        ("910B3", {"m": 200, "n": 4096, "k": 4096}, "vendor", "own-kernel", "MatMulV2.*assumed"),
        ("910B3", DECODE, "stand-in", "own-kernel", "MatMulV2.*assumed"),
        ("910B3", DECODE | {"operator": "MatMulV3"}, "stand-in", "bank", "runs as MatMulV3"),
        ("910B3", DECODE | {"k": 32768}, "stand-in", "bank", "assumed"),
        ("910B3", SKINNY | {"operator": "MatMulV2"}, "stand-in", "own-kernel", "as MatMulV2"),
        ("910B3", SKINNY | {"k": 16390}, "vendor", "own-kernel", "no multiple of 16"),
        ("910B3", SKINNY | {"k": 16392, "dtype": "fp32"}, "vendor", "bank", "assumed"),
        ("910B3", SKINNY | {"batch": 2}, "stand-in", "own-kernel", "only a single"),
        ("910B3", SKINNY | {"dtype": "int8"}, "stand-in", "own-kernel", "only a single"),
        ("910B3", SKINNY | {"out_dtype": "fp32"}, "stand-in", "own-kernel", "only a single"),
        ("950", SKINNY, "stand-in", "own-kernel", "950"),
    ],
)
def test_a_products_baseline_and_route(soc, fields, baseline, route, reason):
    kernel = estimated(soc, **fields, tiling={"base_m": 32, "base_n": 32, "base_k": 32})
    assert (kernel.baseline, kernel.apply) == (baseline, route)
    assert re.search(reason, kernel.apply_note)
    assert (kernel.knowledge is not None) == (baseline == "vendor" or route == "bank")


def test_the_report_of_a_training_step_says_which_products_a_bank_reaches():
    workload = tilefwk.load(
        shared("data/profiles/p01_llm_train_cann83_kernel_details.csv"), "910B4"
    )
    products = [each for each in tilefwk.estimate(workload).kernels if each.kind == "matmul"]
    notes = Counter((each.baseline, each.apply_note.partition(":")[0]) for each in products)
    assert notes == {("vendor", "A bank reaches it"): 10, ("stand-in", "No bank reaches it"): 1}


def test_the_operator_is_in_the_key_only_where_it_changes_the_space():
    def key(fields, operator):
        return estimated(**fields, operator=operator).hash

    assert key(SKINNY, "") == key(SKINNY, "MatMulV3") != key(SKINNY, "MatMulV2")
    assert key(DECODE, "") == key(DECODE, "MatMulV2") != key(DECODE, "MatMulV3")


def test_a_pin_in_the_names_of_an_own_kernel_reaches_a_bank_where_one_can_hold_it():
    held = estimated(**SKINNY, tiling={"base_m": 160, "split_k": 1})
    assert (held.apply, held.tiling["base_m"], held.knowledge["baseM"]) == ("bank", 160, 160)
    for pin in ({"split_k": 4}, {"cores": 40}):
        with pytest.raises(tilefwk.InputError, match="write `operator: own`"):
            estimated(**SKINNY, tiling=pin)
        own = estimated(**SKINNY, tiling=pin, operator="Own")
        assert pin.items() <= own.tiling.items()
        assert (own.apply, own.baseline, own.knowledge) == ("own-kernel", "stand-in", None)
        assert own.default_us == estimated(**SKINNY, operator="own").default_us
        assert "a kernel of your own" in own.apply_note


@pytest.mark.parametrize(
    "pin",
    [
        {"tilingEnable": 3},
        {"tilingEnable": 3, "stepN": 3, "usedCoreNum": 7},
        {"singleCoreM": 208, "dbL0C": 1},
        {"l2MTileBlock": 5, "l2NTileCnt": 2, "l2IterateOrder": 2},
        {"depthA1": 4, "depthB1": 1},
        {"dbL0A": 2, "dbL0B": 1},
    ],
)
def test_a_partial_pin_in_the_banks_names_is_kept_and_completed(pin):
    kernel = estimated(m=3072, n=2048, k=16384, tiling=pin)
    assert pin.items() <= kernel.knowledge.items()
    for again in (kernel.tiling, kernel.knowledge):
        assert estimated(m=3072, n=2048, k=16384, tiling=again).knowledge == kernel.knowledge
