"""Proof that a stored graph computes the right thing: its kernels, run in NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.base.limits import MAX_EXECUTED_ELEMENTS
from tilefwk.cache.blobs import CacheValue, decode_function, run_order
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.graph.dataflow import Buffer, reachable, reversed_edges
from tilefwk.kinds.graph.kernels import KernelGraph, fuse, unfused
from tilefwk.kinds.graph.record import Graph
from tilefwk.kinds.protocols import Array, Executable, agree, sample
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target


def execute_graph(
    graph: Graph, value: CacheValue, launches_by_hash: Mapping[str, LaunchRecord], target: Target
) -> None:
    """Run the launch records as the blobs order them, and compare with the nodes run one by one.

    Raises DamagedEntryError if the two differ, and InputError if the graph is too large to run.
    """
    plain, fused = unfused(graph, target), fuse(graph, target)
    values = (*plain.inputs, *(each for written in plain.writes for each in written))
    if (elements := sum(each.tensor.elements for each in values)) > MAX_EXECUTED_ELEMENTS:
        problem = f"the graph's tensors have {elements} elements, too many to execute"
        raise InputError(problem, f"keep to {MAX_EXECUTED_ELEMENTS}")
    random = np.random.default_rng(0)
    expected = {each.buffer: sample(each.tensor, random) for each in plain.inputs}
    computed = dict(expected)
    with np.errstate(all="ignore"):
        for task in range(len(plain.kernels)):
            _run(plain, task, target, expected, None)
        for task, callee in _ordered_calls(value, fused):
            if callee not in launches_by_hash:
                raise DamagedEntryError(f"the task graph calls an unknown kernel ({callee})")
            _run(fused, task, target, computed, launches_by_hash[callee])
    for name, output in zip(graph.outputs, plain.outputs, strict=True):
        if not agree(computed[output.buffer], expected[output.buffer]):
            raise DamagedEntryError(f"output {name} differs from the nodes run one by one")


def _ordered_calls(value: CacheValue, kernel_graph: KernelGraph) -> list[tuple[int, str]]:
    """Tasks with their callees. Any order that the blobs allow must be right, not just this one."""
    function = decode_function(value)
    callees = function.callees()
    if not len(callees) == len(function.tasks) == len(kernel_graph.kernels):
        raise DamagedEntryError("the task graph does not have a call for each kernel")
    successors = [function.successors_of(task) for task in range(len(callees))]
    order = run_order(successors)
    ancestors = reachable(reversed_edges(successors), order)
    for task, needed in enumerate(kernel_graph.dependencies):
        if not all(ancestors[task] >> other & 1 for other in needed):
            name = kernel_graph.kernels[task].name
            raise DamagedEntryError(f"{name} may start before its inputs are written")
    return [(task, callees[task]) for task in order]


def _run(
    kernel_graph: KernelGraph,
    task: int,
    target: Target,
    memory: dict[Buffer, Array],
    launch: LaunchRecord | None,
) -> None:
    """Run one kernel, tiled if it has a launch record."""
    kernel = kernel_graph.kernels[task]
    template = template_for(kernel, target)
    assert isinstance(template, Executable)  # every kind that a node can be
    if launch and (faults := template.faults(launch)):
        raise DamagedEntryError(f"the plan of {kernel.name} is unsound ({faults[0]})")
    arrays = [memory[each.buffer].reshape(each.tensor.shape) for each in kernel_graph.reads[task]]
    if kernel.kind == "attention":
        arrays = _attention_inputs(template, arrays)
    inputs = [each.reshape(own.shape) for each, own in zip(arrays, template.inputs, strict=True)]
    outputs = template.run_tiled(launch, inputs) if launch else template.run_untiled(inputs)
    for value, array in zip(kernel_graph.writes[task], outputs, strict=True):
        if kernel.kind == "attention":
            array = _attention_output(template, array, value.tensor.shape)
        memory[value.buffer] = np.asarray(array)


def _attention_inputs(template: Executable[Any], arrays: Sequence[Array]) -> list[Array]:
    """Attention runs on requests laid end to end. A mask is no tensor of the graph, so is drawn."""
    op = template.op
    lengths = (op.query_lengths, op.key_lengths, op.key_lengths)
    packed = [
        np.concatenate(_requests(array, op.layout, each))
        for array, each in zip(arrays, lengths, strict=True)
    ]
    random = np.random.default_rng(0)
    return packed + [random.standard_normal(mask.shape) for mask in template.inputs[len(packed) :]]


def _attention_output(template: Executable[Any], packed: Array, shape: tuple[int, ...]) -> Array:
    padded, lengths = np.zeros(shape), template.op.query_lengths
    sources = _requests(packed, "TND", lengths)
    for request, source in zip(
        _requests(padded, template.op.layout, lengths), sources, strict=True
    ):
        request[...] = source
    return padded


def _requests(array: Array, layout: str, lengths: Sequence[int]) -> list[Array]:
    """A view of each request as (tokens, heads, head size), without its padding."""
    if layout == "TND":
        return np.split(array, np.cumsum(lengths)[:-1])
    by_token = array.swapaxes(1, 2) if layout == "BNSD" else array
    return [request[:length] for request, length in zip(by_token, lengths, strict=True)]
