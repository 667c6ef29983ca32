"""A graph as the kernels that run it: ordinary ops, and the buffers between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilefwk.cache.blobs import run_order
from tilefwk.kinds.graph.dataflow import Buffer, Dataflow, Operation, Value, reversed_edges
from tilefwk.kinds.graph.fusion import fuse_loops
from tilefwk.kinds.graph.lowering import lower, vectorize_matmuls
from tilefwk.kinds.graph.record import Graph
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import parse_op, template_for
from tilefwk.kinds.target import Target

_NAMES_SHOWN = 4  # of the nodes in a fused kernel


@dataclass(frozen=True)
class KernelGraph:
    """The first four fields have an entry for each task. A task follows those that it needs."""

    kernels: tuple[Op, ...]
    dependencies: tuple[tuple[int, ...], ...]  # the tasks that write what it reads
    reads: tuple[tuple[Value, ...], ...]  # in the order of the kernel's inputs
    writes: tuple[tuple[Value, ...], ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True)
class _Part:
    operations: Sequence[Operation]
    reads: Sequence[Value]
    writes: Sequence[Value]


def unfused(graph: Graph, target: Target) -> KernelGraph:
    """A kernel for each node, as with AutoFuse off."""
    return _kernel_graph(graph, list(map(_alone, graph.dataflow.operations)), target)


def fuse(graph: Graph, target: Target) -> KernelGraph:
    if graph.operator:
        return unfused(graph, target)
    config = target.config
    flow = vectorize_matmuls(graph.dataflow, config.max_k_for_vectorize_mm)
    parts = []
    for group in fuse_loops(flow, lower(flow, config), target):
        operations = [flow.operations[position] for position in sorted(group.members)]
        # A loop of one op gains nothing, and goes back to being that op.
        is_lifted = len(operations) == 1
        parts.append(
            _alone(operations[0]) if is_lifted else _Part(operations, group.reads, group.writes)
        )
    return _kernel_graph(graph, parts, target)


def _alone(operation: Operation) -> _Part:
    return _Part([operation], operation.inputs, operation.outputs)


def _dependencies(parts: Sequence[_Part]) -> tuple[tuple[int, ...], ...]:
    writers = {value.buffer: task for task, part in enumerate(parts) for value in part.writes}
    return tuple(
        tuple(sorted({writers[value.buffer] for value in part.reads if value.buffer in writers}))
        for part in parts
    )


def _kernel_graph(graph: Graph, parts: Sequence[_Part], target: Target) -> KernelGraph:
    flow = graph.dataflow
    parts = [parts[task] for task in run_order(reversed_edges(_dependencies(parts)))]
    states = _l2_states(flow, parts, graph.l2, target.chip.l2_bytes)
    kernels = tuple(map(_kernel, parts, states))
    if graph.operator:
        kernels = tuple(_within(graph.operator, kernel, target) for kernel in kernels)
    return KernelGraph(
        kernels=kernels,
        dependencies=_dependencies(parts),
        reads=tuple(tuple(part.reads) for part in parts),
        writes=tuple(tuple(part.writes) for part in parts),
        inputs=flow.inputs,
        outputs=flow.outputs,
    )


def _l2_states(flow: Dataflow, parts: Sequence[_Part], graph_l2: str, l2_bytes: int) -> list[str]:
    """A kernel is warm if most of what it reads was written recently enough to be in L2 still.

    Were every kernel cold, fusion would be credited with HBM traffic that never happens.
    """
    written_at: dict[Buffer, int] = {}  # on a clock of bytes moved
    if graph_l2 == "warm":
        written_at = {value.buffer: 0 for value in flow.inputs}
    clock, states = 0, []
    for part in parts:
        sizes = {value.buffer: value.tensor.size_bytes for value in part.reads}
        warm_bytes = sum(
            size
            for buffer, size in sizes.items()
            if buffer in written_at and clock - written_at[buffer] <= l2_bytes
        )
        states.append("warm" if 2 * warm_bytes > sum(sizes.values()) else "cold")
        clock += sum(sizes.values()) + sum(value.tensor.size_bytes for value in part.writes)
        written_at |= {value.buffer: clock for value in part.writes}
    return states


def _kernel(part: _Part, l2: str) -> Op:
    first = part.operations[0]
    names = [operation.name for operation in part.operations]
    if len(names) > _NAMES_SHOWN:
        names[_NAMES_SHOWN - 2 : -1] = ["..."]
    common = {"name": "+".join(names), "l2": l2}
    if first.cube_op is not None:
        return first.cube_op.model_copy(update=common)
    tensors = [value.tensor for value in part.reads]
    operands = {
        "inputs": [tensor.shape for tensor in tensors],
        "dtype": [tensor.dtype for tensor in tensors] or part.writes[0].tensor.dtype,
    }
    fields = first.attributes if len(part.operations) == 1 else _fused_fields(part)
    return parse_op({"kind": "vector", **common, **operands, **fields})


def _within(operator: str, kernel: Op, target: Target) -> Op:
    """Make it a step of a stock operator. No route changes its tiling, so that is pinned."""
    changes: dict[str, Any] = {"vector": {"autofuse": False}, "matmul": {"operator": operator}}
    step = kernel.model_copy(update=changes.get(kernel.kind))
    template = template_for(step, target)
    return step.model_copy(update={"tiling": template.describe(template.default_tiling())})


def _fused_fields(part: _Part) -> dict[str, Any]:
    references: dict[Value, int | str] = {value: index for index, value in enumerate(part.reads)}
    nodes = []
    for index, operation in enumerate(part.operations):
        inputs = [references[value] for value in operation.inputs]
        nodes.append({"name": f"n{index}", "inputs": inputs, **operation.attributes})
        references |= {value: f"n{index}:{which}" for which, value in enumerate(operation.outputs)}
    return {"op": "Fused", "nodes": nodes, "outputs": [references[each] for each in part.writes]}
