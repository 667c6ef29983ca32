import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.reference import shared
from support.task_graphs import task_graphs
from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.blobs import (
    CacheValue,
    CoreType,
    Task,
    call_program,
    callee_of,
    decode_function,
    encode_function,
)
from tilefwk.cache.launch import LaunchRecord

BLOBS = ("header", "topo", "bins", "ready")
FAN_OUT = encode_function(
    [Task(CoreType.AIC, 0, tuple(range(2, 12)))] * 2 + [Task(CoreType.AIV, 1)] * 10, [b"abc", b"d"]
)


def test_blobs_equal_the_vendors_byte_for_byte():
    graphs = json.loads(shared("vectors/function_cache_vectors.json").read_text())["graphs"]
    assert len(graphs) == 6
    for graph in graphs:
        tasks = [
            Task(
                CoreType[task["core"]],
                task["program"],
                tuple(task["successors"]),
                task.get("ext_type", 0),
                tuple(task.get("ext_params", ())),
            )
            for task in graph["tasks"]
        ]
        programs = tuple(map(bytes.fromhex, graph["programs_hex"]))
        expected = graph["expected"]
        blobs = (expected[f"{name}_hex"] for name in ("header", "topo", "bin", "ready"))
        value = CacheValue(*map(bytes.fromhex, blobs))
        assert encode_function(tasks, programs) == value, graph["name"]

        function = decode_function(value)
        nodes = function.tasks + function.virtual_nodes
        assert [node.core_type for node in nodes] == expected["core_types"]
        assert list(function.ready_counts) == expected["ready_counts"]
        assert list(function.ready) == [task_id for task_id, _ in expected["ready_list"]]
        assert function.programs == programs


@given(task_graphs())
def test_decoding_gives_back_the_edges(tasks):
    function = decode_function(encode_function(tasks, [b"x"] * len(tasks)))
    assert [function.successors_of(i) for i in range(len(tasks))] == [t.successors for t in tasks]


def test_a_task_with_parameters_keeps_them_and_gets_no_virtual_node():
    source = Task(CoreType.AICPU, 0, tuple(range(1, 11)), 7, (3, -1))
    function = decode_function(encode_function([source] + [Task(CoreType.AIV, 0)] * 10, [b""]))
    assert function.tasks[0] == source
    assert not function.virtual_nodes


@pytest.mark.parametrize(
    "tasks",
    [
        [],
        [Task(CoreType.HUB, 0)],
        [Task(CoreType.AIV, 0), Task(CoreType.HUB, 0, (2,)), Task(CoreType.AIV, 0)],
        [Task(CoreType.MIX, 0)],
        [Task(CoreType.AIV, 1)],
        [Task(CoreType.AIV, 0, (1,))],
        [Task(CoreType.AIV, 0), Task(CoreType.AIV, 0, (2,)), Task(CoreType.AIV, 0, (1,))],
    ],
)
def test_a_graph_that_cannot_run_is_not_encoded(tasks):
    with pytest.raises(ValueError, match="task"):
        encode_function(tasks, [b""])


@pytest.mark.parametrize("name", BLOBS)
def test_a_cut_or_lengthened_blob_is_damaged(name):
    blob = getattr(FAN_OUT, name)
    for changed in [blob + b"\0", *(blob[:size] for size in range(len(blob)))]:
        with pytest.raises(DamagedEntryError):
            decode_function(replace(FAN_OUT, **{name: changed}))


@settings(max_examples=600)
@given(st.sampled_from(BLOBS), st.integers(0, 10**4), st.binary(min_size=1, max_size=9))
def test_overwritten_bytes_are_damaged_or_another_whole_function(name, position, junk):
    blob = getattr(FAN_OUT, name)
    position %= len(blob)
    value = replace(FAN_OUT, **{name: blob[:position] + junk + blob[position + len(junk) :]})
    try:
        function = decode_function(value)
    except DamagedEntryError:
        return
    assert (function == decode_function(FAN_OUT)) == (value == FAN_OUT)


@given(st.binary(max_size=40), st.binary(max_size=99), st.binary(max_size=40), st.binary())
def test_random_bytes_are_damaged(header, topo, bins, ready):
    with pytest.raises(DamagedEntryError):
        decode_function(CacheValue(header, topo, bins, ready))


def test_a_call_and_a_launch_record_are_never_confused():
    call = call_program("0123456789abcdef")
    assert callee_of(call) == "0123456789abcdef"
    with pytest.raises(DamagedEntryError):
        LaunchRecord.from_bytes(call)
    lookalike = [int.from_bytes(call[start : start + 8], "little") for start in (0, 8, 16)]
    assert callee_of(LaunchRecord(*lookalike, "", b"").to_bytes()) is None
    with pytest.raises(ValueError, match="16"):
        call_program("abc")
