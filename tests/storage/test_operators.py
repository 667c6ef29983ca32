"""An op has one template, which its `operator` chooses, and an entry keeps that operator."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefwk
from support.cli import ATTENTION, MATMUL, run, run_json, write_ops
from support.stores import store
from tilefwk.base.hardware import find_chip
from tilefwk.cache import format_2
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.keys import KeyWriter, function_key, measured_key, measurements_hash
from tilefwk.storage.database import Database
from tilefwk.storage.usage import costliest_misses

PROFILED = MATMUL | {"m": 512, "n": 4096, "k": 4096, "operator": "MatMulV3"}
TND = ATTENTION | {"layout": "TND", "q_lens": 1, "kv_lens": [9000, 70, 300]}
MEASURED = {"direct": True, "trials": 0, "evaluations": 24, "measure_candidates": 2}
MEASURED["measure"] = lambda request: 100 if request["is_default"] else 50

products = st.fixed_dictionaries(
    {
        "kind": st.just("matmul"),
        "dtype": st.sampled_from(["bf16", "fp32", "int8"]),
        "m": st.sampled_from([1, 64, 65, 128, 129, 2048]),
        "n": st.sampled_from([48, 1280]),
        "k": st.sampled_from([96, 100, 160, 192, 1024, 16384, 27392, 65536]),
        "trans_b": st.booleans() | st.just(True),
    },
    optional={"bias": st.booleans(), "batch": st.integers(1, 2), "weight_format": st.just("NZ")},
)
calls = st.fixed_dictionaries(
    {
        "layout": st.sampled_from(["TND", "TND", "BSND"]),
        "head_dim": st.sampled_from([128, 256, 512]),
        "sparse_mode": st.sampled_from([0, 2, 3, 4]),
        "prefix": st.sampled_from([0, 0, 64]),
    }
).map(lambda fields: ATTENTION | fields)


@settings(max_examples=150)
@given(products | calls, st.sampled_from(["910B3", "A3", "950"]), st.data())
def test_the_migration_gives_an_old_entry_the_key_of_its_template(fields, soc, data):
    """It fails if the choice of a template changes, which would orphan measured entries."""
    operators = ["", "own", *["MatMulV3"] * (fields["kind"] == "matmul")]
    target, plain = Target(find_chip(soc)), tilefwk.make_op(**fields)
    op = tilefwk.make_op(**fields, operator=data.draw(st.sampled_from(operators)))
    old_key = measured_key(function_key(plain, target), target)
    plan = untuned_plan(op, target, old_key)
    old_entry = replace(plan.to_entry(target, 1.0, 1.0), operator="")
    new_key = measured_key(KeyWriter(target).key(op), target)
    assert format_2.upgrade_entry(old_entry.to_bytes(), set()).hashes["hash"] == new_key.hash
    assert measurements_hash(op, target) == measurements_hash(plain, target)


@pytest.mark.parametrize("fields", [MATMUL, TND], ids=["matmul", "TND"])
def test_the_stock_kernel_and_ones_own_are_measured_apart(fields):
    ops = [tilefwk.make_op(**fields, operator=operator) for operator in ("", "own")]
    workload = tilefwk.make_workload(ops, "910B3")
    tuned = tilefwk.tune(workload, **MEASURED).kernels
    stock, own = tilefwk.replay(workload, strict=True).kernels
    assert (stock.timing, own.timing, own.apply) == ("measured", "measured", "own-kernel")
    assert [each.tiling for each in tuned] == [stock.tiling, own.tiling]
    assert stock.tiling.keys() != own.tiling.keys()
    assert run_json("cache", "verify")["problems"] == []


@pytest.mark.parametrize(("wanted", "stored"), [("", "own"), ("own", "")])
def test_the_other_kernels_tiling_is_never_served(wanted, stored, caplog):
    """An older release that is still measuring during the upgrade may store one."""
    target = Target(find_chip("910B3"))
    op, other = (tilefwk.make_op(**MATMUL, operator=each) for each in (wanted, stored))
    plan = untuned_plan(other, target, measured_key(function_key(op, target), target))
    store(plan.to_entry(target, 1.0, 2.0))
    with tilefwk.open_cache(read_only=True) as cache:
        assert cache.lookup(op, "910B3").source == "default"
    assert "another operator's kernel" in caplog.text


def test_an_entry_and_a_miss_keep_their_operator(tmp_path):
    path = write_ops(tmp_path, [PROFILED], "910B3")
    run("replay", path)
    with Database() as database:
        assert costliest_misses(database, 1)[0].request["op"]["operator"] == "MatMulV3"
    (kernel,) = run_json("tune", path, "--direct", "--trials", 0)["kernels"]
    explained = run_json("explain", kernel["hash"])
    assert explained["apply"] == kernel["apply"] == "bank"
    assert run_json("cache", "show", kernel["hash"])["op"]["operator"] == "MatMulV3"
    other = write_ops(tmp_path, [PROFILED | {"m": 640}], "910B3")
    (miss,) = run_json("cache", "why", other)["misses"]
    assert [each["field"] for each in miss["differences"]] == ["m"]


def test_attention_knows_no_other_operator():
    with pytest.raises(tilefwk.InputError, match="operator: unknown operator 'mine'; write `own`"):
        tilefwk.make_op(**ATTENTION, operator="mine")
