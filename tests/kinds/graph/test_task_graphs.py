from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.graphs import compiled, graphs, make_graph, target
from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import CoreType, decode_function, encode_function
from tilefwk.kinds.graph.execution import execute_graph
from tilefwk.kinds.graph.kernels import fuse
from tilefwk.kinds.graph.tasks import schedule_graph

TARGET = target()
RESIDUAL = make_graph(
    "a = Relu x; m = MatMul a w; s = Softmax m; out = Add s a", shapes={"w": [40, 40]}
)


def test_equal_kernels_share_a_program_behind_a_virtual_node():
    text = "a = Relu x; " + "; ".join(f"m{i} = MatMul a w{i}" for i in range(12))
    shapes = {f"w{i}": [40, 16] for i in range(12)}
    graph = make_graph(text, " ".join(f"m{i}" for i in range(12)), shapes)
    value, launches, _ = compiled(graph, TARGET)
    function = decode_function(value)
    assert [task.core_type for task in function.tasks] == [CoreType.AIV] + [CoreType.AIC] * 12
    assert (len(function.programs), len(function.virtual_nodes), function.ready) == (2, 1, (0,))
    assert set(function.callees()) == set(launches)


def test_an_edge_that_a_longer_path_implies_is_not_stored():
    function = decode_function(compiled(RESIDUAL, TARGET)[0])
    assert [task.successors for task in function.tasks] == [(1,), (2,), (3,), ()]


def test_a_chain_takes_the_sum_of_its_kernels_and_follows_a_retuned_one():
    value, _, simulations = compiled(RESIDUAL, TARGET)
    total_us = sum(each.time_us for each in simulations.values())
    assert schedule_graph(value, simulations, TARGET.chip).makespan_us == pytest.approx(total_us)
    name, first = next(iter(simulations.items()))
    slower = simulations | {name: first._replace(time_us=first.time_us + 5)}
    assert schedule_graph(value, slower, TARGET.chip).makespan_us == pytest.approx(total_us + 5)
    with pytest.raises(DamagedEntryError, match="unknown kernel"):
        schedule_graph(value, {name: first}, TARGET.chip)


def test_cube_and_vector_branches_overlap_but_share_memory():
    shapes = {"a": [2048, 2048], "b": [2048, 2048], "x": [8192, 4096]}
    graph = make_graph("m = MatMul a b; r = Relu x", "m r", shapes, "fp16")
    value, _, simulations = compiled(graph, TARGET)
    memory_us = sum(phase.memory_us for each in simulations.values() for phase in each.phases)
    serial_us = sum(each.time_us for each in simulations.values())
    assert memory_us <= schedule_graph(value, simulations, TARGET.chip).makespan_us < serial_us


@settings(max_examples=80)
@given(graphs(), st.sampled_from([0, 1, 3]), st.sampled_from([2, 64]), st.sampled_from([9, 64]))
def test_fused_kernels_compute_what_the_nodes_do(graph, threshold, loop_ops, size):
    chosen = target(
        recomputation_threshold=threshold, max_fused_loop_ops=loop_ops, max_fusion_size=size
    )
    value, launches, _ = compiled(graph, chosen)
    execute_graph(graph, value, launches, chosen)  # raises if they differ


@pytest.mark.parametrize(
    ("q", "kv", "attributes"),
    [
        ([2, 20, 4, 64], [2, 30, 2, 64], {"sparse_mode": 3, "kv_lens": [30, 21]}),
        ([2, 4, 20, 64], [2, 2, 30, 64], {"layout": "BNSD", "sparse_mode": 1}),
        ([6, 4, 64], [50, 2, 64], {"layout": "TND", "q_lens": 3, "kv_lens": [41, 9]}),
    ],
)
def test_attention_and_matmul_nodes_execute(q, kv, attributes):
    text = "p = MatMul q w bias; o = Attention p k v; g = MatMul o column; out = Mul o g"
    shapes = {"q": q, "k": kv, "v": kv, "w": [64, 64], "bias": [64], "column": [64, 1]}
    graph = make_graph(text, None, shapes, "bf16", o=attributes)
    value, launches, _ = compiled(graph, TARGET)
    execute_graph(graph, value, launches, TARGET)  # raises if they differ


def test_blobs_with_a_lost_edge_fail_execution():
    value, launches, _ = compiled(RESIDUAL, TARGET)
    function = decode_function(value)
    tasks = [replace(function.tasks[0], successors=()), *function.tasks[1:]]
    with pytest.raises(DamagedEntryError, match="before its inputs"):
        execute_graph(RESIDUAL, encode_function(tasks, function.programs), launches, TARGET)


def test_a_damaged_launch_fails_execution():
    value, launches, _ = compiled(RESIDUAL, TARGET)
    name, launch = next(iter(launches.items()))
    damaged = launches | {name: replace(launch, tiling_data=launch.tiling_data[:-4])}
    with pytest.raises(DamagedEntryError, match="unsound"):
        execute_graph(RESIDUAL, value, damaged, TARGET)


def test_a_wrong_fusion_fails_execution(monkeypatch):
    graph, wrong = (make_graph(f"s = {op} x y; out = Relu s") for op in ("Add", "Sub"))
    value, launches, _ = compiled(wrong, TARGET)
    monkeypatch.setattr("tilefwk.kinds.graph.execution.fuse", lambda _, chosen: fuse(wrong, chosen))
    with pytest.raises(DamagedEntryError, match="output out differs"):
        execute_graph(graph, value, launches, TARGET)


def test_a_large_graph_is_not_executed():
    graph = make_graph("out = Relu x", shapes={"x": [2**13, 2**13]})
    value, launches, _ = compiled(graph, TARGET)
    with pytest.raises(InputError, match="too many to execute"):
        execute_graph(graph, value, launches, TARGET)
