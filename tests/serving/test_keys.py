"""No stale hit: every field that changes the answer changes the hash."""

from dataclasses import replace

import pytest

from support.cli import ADD, ATTENTION, MATMUL
from tilefwk import make_op
from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.hardware import find_chip
from tilefwk.kinds.record import BOOKKEEPING
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.kinds.vector.record import Node
from tilefwk.serving.plans.keys import function_key, measured_key
from tilefwk.sim.constants import Calibration

TARGET = Target(find_chip("910B2"))
INDEXER = {
    "kind": "sparse_indexer_grad",
    "dtype": "bf16",
    "layout": "BSND",
    "q_lens": 64,
    "kv_lens": 1024,
    "q_heads": 8,
    "head_dim": 128,
    "topk": 512,
}
GRAPH = {
    "kind": "graph",
    "inputs": {"x": {"shape": [64, 256], "dtype": "fp16"}},
    "nodes": [
        {"name": "s", "op": "Abs", "inputs": ["x"]},
        {"name": "out", "op": "Sigmoid", "inputs": ["s"]},
    ],
    "outputs": ["out"],
}


def hash_of(op, target=TARGET):
    return function_key(op, target).hash


def another(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + 1
    if isinstance(value, str):
        return value + "x"
    return (*value, value[-1]) if isinstance(value, tuple) and value else (1,)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the copies are not validated
@pytest.mark.parametrize(
    "given", [ADD, MATMUL, ATTENTION | {"layout": "TND"}, INDEXER], ids=lambda op: op["kind"]
)
def test_every_field_of_an_op_changes_the_hash(given):
    op = make_op(**given)
    walked = set(type(op).model_fields) - BOOKKEEPING
    assert {"l2", "tiling", "dtype"} < walked
    for name in walked:
        value = (Node(name="n", op="Abs"),) if name == "nodes" else another(getattr(op, name))
        changed = op.model_copy(update={name: value})
        assert hash_of(changed) != hash_of(op), name


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": {"x": {"shape": [64, 512], "dtype": "fp16"}}},
        {"inputs": {"x": {"shape": [64, 256], "dtype": "fp32"}}},
        {"nodes": [GRAPH["nodes"][0], GRAPH["nodes"][1] | {"op": "Tanh"}]},
        {"outputs": ["s", "out"]},
        {"l2": "warm"},
    ],
)
def test_every_part_of_a_graph_changes_the_hash(change):
    assert hash_of(make_op(**GRAPH | change)) != hash_of(make_op(**GRAPH))


@pytest.mark.parametrize("field", TARGET.chip.figures())
def test_every_figure_of_the_chip_changes_the_hash(field):
    chip = replace(TARGET.chip, **{field: another(getattr(TARGET.chip, field))})
    assert hash_of(make_op(**MATMUL), Target(chip)) != hash_of(make_op(**MATMUL))


def test_names_counts_and_spellings_do_not():
    respelt = MATMUL | {"name": "q_proj", "count": 9, "measured_us": 3.0, "dtype": "DT_BF16"}
    assert hash_of(make_op(**respelt)) == hash_of(make_op(**MATMUL))


@pytest.mark.parametrize(
    ("given", "settings", "changes"),
    [
        (ADD, {"force_tiling_case": "0"}, True),
        (ADD, {"force_schedule_result": 0}, True),
        (ADD, {"force_tiling_case": "0", "force_template_op_name": "another op"}, False),
        (ADD, {"att_accuracy_level": 0, "autofuse_pgo_algo": "pruning"}, False),
        (GRAPH, {"max_fusion_size": 2}, True),
        (GRAPH, {"max_fused_loop_loads": 2}, True),
        (MATMUL, {"max_fusion_size": 2, "force_tiling_case": "0"}, False),
    ],
)
def test_settings_change_the_hash_only_where_they_change_the_answer(given, settings, changes):
    op, target = make_op(**given), replace(TARGET, config=AutoFuseConfig(**settings))
    assert (hash_of(op, target) != hash_of(op)) == changes


def test_a_calibration_changes_simulated_hashes_and_a_toolchain_measured_ones():
    op = make_op(**MATMUL)
    constants = {name: 1.01 * each for name, each in kind_named("matmul").constants(TARGET).items()}
    calibrated = replace(TARGET, calibration=Calibration("own", 2201, {"matmul": constants}))
    tagged = replace(TARGET, toolchain="cann-9")

    def measured(target):
        return measured_key(function_key(op, target), target).hash

    assert hash_of(op, calibrated) != hash_of(op) == hash_of(op, tagged)
    assert measured(calibrated) == measured(TARGET) != measured(tagged)
    assert hash_of(make_op(**ADD), calibrated) == hash_of(make_op(**ADD))
