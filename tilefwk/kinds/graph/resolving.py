"""From named inputs and nodes, in any order, to a checked dataflow and a name-free description."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.limits import MAX_ELEMENTS, MAX_RANK
from tilefwk.cache.blobs import run_order
from tilefwk.kinds.graph.dataflow import GRAPH_INPUT, Dataflow, Operation, Value, reversed_edges
from tilefwk.kinds.graph.nodes import RESHAPE, VIEWS, make_operation, make_view, node_op_name
from tilefwk.kinds.record import Dtype, Size, Tensor

log = logging.getLogger(__name__)

_Source: TypeAlias = tuple[str, int]  # the name of an input or a node, and which of its outputs
Name = Annotated[str, Field(min_length=1, max_length=200, coerce_numbers_to_str=True)]


class GraphInput(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    shape: Annotated[tuple[Size, ...], Field(max_length=MAX_RANK)]
    dtype: Dtype


class ResolvedNode(BaseModel):
    """Its other keys are the op's attributes. The input `name:1` is a node's second output."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    name: Name
    op: str
    inputs: tuple[Name, ...] = ()


@dataclass(frozen=True)
class ResolvedGraph:
    dataflow: Dataflow
    fields: dict[str, Any]  # the inputs, nodes and outputs, normalised and named by position


def resolve(
    inputs: Mapping[str, GraphInput], nodes: Sequence[ResolvedNode], outputs: Sequence[str]
) -> ResolvedGraph:
    names = _all_names(inputs, nodes)
    reads = {}
    for position, node in enumerate(nodes):
        with located(place=_place(position, node)):
            reads[node.name] = [_source(names, name, "inputs") for name in node.inputs]
    wanted = [_source(names, name, "outputs") for name in outputs]
    values = {(name, 0): _input_value(i, name, inputs[name]) for i, name in enumerate(inputs)}
    order = _sorted_nodes(nodes, reads)
    operations: dict[str, Operation] = {}
    for position in order:
        node = nodes[position]
        with located(place=_place(position, node)):
            attributes = {**(node.model_extra or {}), "op": node_op_name(node.op)}
            operands = [_value(values, source, "inputs") for source in reads[node.name]]
            results: Sequence[Value]
            if attributes["op"] in VIEWS:
                results = [make_view(attributes, operands)]
            else:
                operations[node.name] = make_operation(position, node.name, attributes, operands)
                results = operations[node.name].outputs
        values |= {(node.name, which): value for which, value in enumerate(results)}
    results = tuple(_value(values, source, "outputs") for source in wanted)
    live = _live_nodes([nodes[position].name for position in order], reads, wanted)

    # Inputs are numbered by first use, so that the order of their keys does not matter.
    read_names = (name for sources in (*map(reads.get, live), wanted) for name, _ in sources or ())
    used = [name for name in dict.fromkeys(read_names) if name in inputs]
    renamed = {name: f"x{index}" for index, name in enumerate(used)}
    renamed |= {name: f"n{index}" for index, name in enumerate(live)}

    def references(sources: Sequence[_Source]) -> list[str]:
        return [renamed[name] + (f":{which}" if which else "") for name, which in sources]

    def node_fields(name: str) -> dict[str, Any]:
        view = {"op": RESHAPE, "shape": list(values[name, 0].tensor.shape)}
        attributes = operations[name].attributes if name in operations else view
        return {"name": renamed[name], **attributes, "inputs": references(reads[name])}

    fields = {
        "inputs": {renamed[name]: inputs[name].model_dump(mode="json") for name in used},
        "nodes": list(map(node_fields, live)),
        "outputs": references(wanted),
    }
    computed = tuple(operations[name] for name in live if name in operations)
    return ResolvedGraph(
        Dataflow(tuple(values[name, 0] for name in used), computed, results), fields
    )


def _place(position: int, node: ResolvedNode) -> str:
    return f"nodes[{position}] ({node.name[:60]})"


def _all_names(inputs: Collection[str], nodes: Sequence[ResolvedNode]) -> dict[str, None]:
    names = dict.fromkeys(inputs)
    for position, node in enumerate(nodes):
        if node.name in names:
            raise InputError("this name is taken", "rename one of the two", _place(position, node))
        names[node.name] = None
    return names


def _source(names: Collection[str], reference: str, place: str) -> _Source:
    if reference in names:
        return reference, 0
    name, _, which = reference.rpartition(":")
    if name in names and which.isdecimal():
        return name, int(which)
    problem = f"{reference[:60]!r} is neither an input nor a node"
    if re.fullmatch(r"[-+]?[\d.]+(e[-+]?\d+)?", reference):
        raise InputError(
            problem, "for a constant, use Muls or Adds, or an input of shape []", place
        )
    raise InputError(problem, suggest(reference, names), place)


def _value(values: Mapping[_Source, Value], source: _Source, place: str) -> Value:
    if source not in values:
        problem = f"{source[0][:60]!r} has no output {source[1]}"
        raise InputError(problem, "outputs count from 0", place)
    return values[source]


def _input_value(index: int, name: str, given: GraphInput) -> Value:
    if prod(max(size, 1) for size in given.shape) > MAX_ELEMENTS:
        fix = f"keep to {MAX_ELEMENTS} elements"
        raise InputError("this tensor is too large", fix, f"inputs.{name[:60]}")
    return Value((GRAPH_INPUT, index), Tensor(given.shape, given.dtype))


def _sorted_nodes(
    nodes: Sequence[ResolvedNode], reads: Mapping[str, Sequence[_Source]]
) -> list[int]:
    """Positions in the order given, as far as each node can follow those that it reads."""
    positions = {node.name: position for position, node in enumerate(nodes)}
    before = [
        {positions[name] for name, _ in reads[node.name] if name in positions} for node in nodes
    ]
    order = run_order(reversed_edges(before))
    held_up = set(range(len(nodes))) - set(order)
    if not held_up:
        return order
    walk: list[int] = []
    position = min(held_up)
    while position not in walk:
        walk.append(position)
        position = min(before[position] & held_up)
    cycle = [nodes[each].name[:60] for each in walk[walk.index(position) :]]
    shown = " reads ".join([*cycle[:8], *(["..."] if cycle[8:] else []), cycle[0]])
    problem = f"the nodes form a cycle: {shown}"
    raise InputError(problem, "remove one of these inputs", _place(position, nodes[position]))


def _live_nodes(
    order: Sequence[str], reads: Mapping[str, Sequence[_Source]], wanted: Sequence[_Source]
) -> list[str]:
    """The nodes that some output needs. A compiler would drop the others too."""
    needed = {name for name, _ in wanted}
    for name in reversed(order):
        if name in needed:
            needed.update(source for source, _ in reads[name])
    if wanted and (dead := [name for name in order if name not in needed]):
        log.warning(
            "no output needs node %s%s, which is left out; add it to `outputs` to keep it",
            dead[0],
            f" (or {len(dead) - 1} more)" if dead[1:] else "",
        )
    return [name for name in order if name in needed]
