"""Lowering: each producer is inlined into its readers, unless its result has to be written out."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.limits import MAX_FUSED_NODES, MAX_VECTOR_INPUTS
from tilefwk.kinds.graph.dataflow import Buffer, Dataflow, Operation, Value
from tilefwk.kinds.graph.nodes import MATMUL, make_operation
from tilefwk.kinds.record import Tensor

_FLOATS = ("fp16", "bf16", "fp32")


@dataclass(frozen=True)
class Loop:
    """One result that is written out, with all that is inlined into it."""

    members: frozenset[int]  # positions of operations; a recomputed one is in several loops
    root: int
    fusible: bool


def vectorize_matmuls(flow: Dataflow, max_k: int) -> Dataflow:
    """Turn each short matrix-vector product into a multiply and a sum on the vector cores."""
    operations = [new for each in flow.operations for new in _vectorized(each, max_k)]
    return replace(flow, operations=tuple(operations))


def lower(flow: Dataflow, config: AutoFuseConfig) -> list[Loop]:
    """The loops, each after those that it reads."""
    operations = flow.operations
    writers = {out.buffer: i for i, each in enumerate(operations) for out in each.outputs}
    max_ops = min(config.max_fused_loop_ops, config.max_fusion_size, MAX_FUSED_NODES)
    max_loads = min(config.max_fused_loop_loads, MAX_VECTOR_INPUTS)
    written = _always_written(flow, writers, config.recomputation_threshold)
    unfusible = {position for position, each in enumerate(operations) if not each.lowers}

    def producers(position: int) -> set[int]:
        return {writers[v.buffer] for v in operations[position].inputs if v.buffer in writers}

    def body(root: int) -> frozenset[int]:
        members, pending = {root}, [root]
        while pending:
            inlined = producers(pending.pop()) - written - members
            members |= inlined
            pending += inlined
        return frozenset(members)

    def room(root: int) -> int:
        """How far the body is from the nearer limit; negative if it overshoots."""
        members = body(root)
        return min(max_ops - len(members), max_loads - len(loads(operations, members)))

    for position in range(len(operations)):
        left = room(position)
        if left < 0:
            written |= producers(position)
            left = room(position)
        if left < 0:
            unfusible.add(position)
        if left <= 0:
            written.add(position)
    return [Loop(body(root), root, root not in unfusible) for root in sorted(written)]


def loads(operations: Sequence[Operation], members: Collection[int]) -> list[Value]:
    """What these operations read from memory, in order of first use."""
    own = {value.buffer for position in members for value in operations[position].outputs}
    read = (value for position in sorted(members) for value in operations[position].inputs)
    return list(dict.fromkeys(value for value in read if value.buffer not in own))


def _always_written(flow: Dataflow, writers: dict[Buffer, int], max_readers: int) -> set[int]:
    """The results that go to memory whatever the size of the loop."""
    written = {writers[value.buffer] for value in flow.outputs if value.buffer in writers}
    readers = defaultdict(set)
    for position, operation in enumerate(flow.operations):
        # Exp is too dear to recompute, and a reduction ends its loop.
        if not operation.lowers or operation.reduces or operation.attributes["op"] == "Exp":
            written.add(position)
        for value in operation.inputs:
            if (producer := writers.get(value.buffer)) is not None:
                readers[producer].add(position)
                is_reshaped = value not in flow.operations[producer].outputs
                if is_reshaped or not operation.lowers or len(readers[producer]) > max_readers:
                    written.add(producer)
    return written


def _vectorized(operation: Operation, max_k: int) -> Sequence[Operation]:
    if operation.attributes["op"] != MATMUL or operation.cube_op is None:
        return [operation]
    op = operation.cube_op.identity()
    is_plain = not (op["bias"] or op["trans_a"] or op["group_tokens"]) and op["dtype"][1] in _FLOATS
    if not (is_plain and op["n"] == 1 and 0 < op["k"] <= max_k and op["out_dtype"] in _FLOATS):
        return [operation]
    (a, b), (result,) = operation.inputs, operation.outputs
    row = Value(b.buffer, Tensor((*b.tensor.shape[:-2], 1, op["k"]), b.tensor.dtype))
    node, _ = result.buffer
    # The cube sums its products in fp32, and so does this.
    multiply = {"op": "Mul", "out_dtype": "fp32"}
    product = make_operation(node, f"{operation.name}.mul", multiply, [a, row])
    product = replace(product, outputs=(product.outputs[0]._replace(buffer=(node, 1)),))
    total = {"op": "ReduceSum", "axis": -1, "keep_dims": True, "out_dtype": op["out_dtype"]}
    return [product, make_operation(node, operation.name, total, product.outputs)]
