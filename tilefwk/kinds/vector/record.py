"""The record of a vector op: one op of the table, or a small fused graph of them."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import prod
from operator import attrgetter
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    ValidationError,
    model_validator,
)
from typing_extensions import Self

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError, located, suggest
from tilefwk.base.limits import MAX_ELEMENTS, MAX_FUSED_NODES, MAX_RANK, MAX_VECTOR_INPUTS
from tilefwk.kinds.record import (
    Dtype,
    Op,
    PositiveSize,
    Size,
    Tensor,
    input_error,
    without_defaults,
)
from tilefwk.kinds.vector import att
from tilefwk.kinds.vector.frames import INPUT, Frames, GraphNode, Source
from tilefwk.kinds.vector.kernel import VectorKernel
from tilefwk.kinds.vector.names import op_name
from tilefwk.kinds.vector.shapes import Call, Inferred, infer
from tilefwk.kinds.vector.table import FUSED
from tilefwk.kinds.vector.tracing import Miniature, trace, trace_miniature


def _listed(value: object) -> object:
    return value if value is None or isinstance(value, list | tuple) else (value,)


Sizes = Annotated[tuple[Size, ...], Field(max_length=MAX_RANK)]
Axes = Annotated[tuple[StrictInt, ...], Field(max_length=MAX_RANK)]
_call_values = attrgetter(*Call._fields)


class Attributes(BaseModel):
    """An op of the table with its attributes."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    op: Annotated[str, BeforeValidator(op_name)]
    axis: Annotated[Axes | None, BeforeValidator(_listed)] = None
    keep_dims: StrictBool = False
    out_dtype: Dtype | None = None
    shape: Sizes | None = None
    offsets: Sizes | None = None
    perm: Axes | None = None
    groups: PositiveSize | None = None

    def call(self) -> Call:
        return Call._make(_call_values(self))


class Node(Attributes):
    """A node of a fused op. It reads the op's inputs by position, and earlier nodes by name.

    `name:1` is a node's second output.
    """

    name: str
    inputs: Annotated[tuple[StrictInt | str, ...], Field(max_length=MAX_VECTOR_INPUTS)] = ()


class VectorOp(Op, Attributes):
    kind: ClassVar[str] = "vector"
    size_fields: ClassVar[frozenset[str]] = frozenset({"inputs", "shape", "offsets"})
    unmeasured_fields: ClassVar[frozenset[str]] = frozenset({"static"})

    dtype: Annotated[tuple[Dtype, ...], BeforeValidator(_listed)]  # one for each input
    inputs: Annotated[tuple[Sizes, ...], Field(max_length=MAX_VECTOR_INPUTS)] = ()
    nodes: Annotated[tuple[Node, ...], Field(max_length=MAX_FUSED_NODES)] = ()
    outputs: Annotated[tuple[str, ...], Field(max_length=MAX_FUSED_NODES)] = ()
    autofuse: StrictBool | None = None  # whether AutoFuse compiles it; by default, if it can
    write_back: StrictBool = False  # L2 is full of earlier results, so every write reaches HBM
    static: StrictBool = False  # compiled for this one shape, as in graph mode, so it starts sooner

    @model_validator(mode="after")
    def _normalise(self) -> Self:
        settled = self.__dict__  # the record is frozen once this has run
        if self.op == "Cast" and len(self.dtype) == 2 and self.out_dtype is None:
            settled.update(dtype=self.dtype[:1], out_dtype=self.dtype[1])
        if len(self.dtype) == 1 and self.inputs:
            settled.update(dtype=self.dtype * len(self.inputs))
        if len(self.dtype) != max(len(self.inputs), 1):
            problem = f"{len(self.dtype)} dtypes for {len(self.inputs)} inputs"
            raise InputError(problem, "give one for all, or one for each", "dtype")
        settled.update(self._fused_fields() if self.op == FUSED else self._single_fields())
        return self

    def _single_fields(self) -> dict[str, Any]:
        if self.nodes or self.outputs:
            fix = f"remove it, or use op: {FUSED}"
            raise InputError("only a fused op has this", fix, "nodes" if self.nodes else "outputs")
        call = infer(self.call(), self.tensors()).call
        settled = call._asdict()
        if not self.inputs:  # a fill: the dtype given is the output's
            settled["out_dtype"] = self.out_dtype or self.dtype[0]
        settled["autofuse"] = call.definition.lowers if self.autofuse is None else self.autofuse
        return settled

    def _fused_fields(self) -> dict[str, Any]:
        """Nodes are renamed by position, so that names do not reach the hash."""
        for name in Call._fields[1:]:
            if getattr(self, name) not in (None, False):
                raise InputError(f"a fused op has no {name}", "give it to a node", name)
        graph, outputs = self._graph()
        if prod(filter(None, Frames(graph).space)) > MAX_ELEMENTS:
            raise InputError("the nodes span too much", f"keep to {MAX_ELEMENTS} elements", "nodes")
        nodes = tuple(
            Node.model_construct(
                name=f"n{index}",
                inputs=tuple(map(_reference, node.sources)),
                **node.inferred.call._asdict(),
            )
            for index, node in enumerate(graph)
        )
        return {
            "nodes": nodes,
            "outputs": tuple(map(_reference, outputs)),
            "autofuse": self.autofuse is not False,
        }

    def _graph(self) -> tuple[tuple[GraphNode, ...], tuple[Source, ...]]:
        tensors = self.tensors()
        if self.op != FUSED:
            only = infer(self.call(), tensors)
            node = GraphNode(only, _all_of(INPUT, len(tensors)))
            return (node,), _all_of(0, len(only.outputs))
        if not self.outputs:
            raise InputError("a fused op needs outputs", "list the names of nodes", "outputs")
        known: dict[int | str, tuple[Source, Tensor]] = {
            index: ((INPUT, index), tensor) for index, tensor in enumerate(tensors)
        }
        graph = []
        for index, each in enumerate(self.nodes):
            with located(place=f"nodes[{index}]"):
                if each.name in known:
                    raise InputError(f"two nodes are named {each.name[:60]!r}", "rename one")
                found = [_look_up(known, reference, "inputs") for reference in each.inputs]
                operands = tuple(tensor for _, tensor in found)
                inferred = None if each.op == FUSED else infer(each.call(), operands)
                if inferred is None or not inferred.fusible:
                    raise InputError(f"{each.op} cannot be fused", "make it an op of its own")
            graph.append(GraphNode(inferred, tuple(source for source, _ in found)))
            for which, tensor in enumerate(inferred.outputs):
                known[f"{each.name}:{which}"] = (index, which), tensor
            known[each.name] = known[f"{each.name}:0"]
        return tuple(graph), tuple(_look_up(known, name, "outputs")[0] for name in self.outputs)

    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(map(Tensor, self.inputs, self.dtype))

    def kernel(self) -> VectorKernel:
        return trace(self.tensors(), *self._graph())

    def miniature(self) -> Miniature:
        return trace_miniature(self.tensors(), *self._graph())

    def summary(self) -> str:
        name = "+".join(node.op for node in self.nodes[:4]) or self.op
        more = f"+{len(self.nodes) - 4} more" if len(self.nodes) > 4 else ""
        shape = max(self.inputs or [self.shape or ()], key=prod)
        return f"{name}{more} {self.dtype[0]} {'x'.join(map(str, shape)) or 'scalar'}"

    def size_meanings(self) -> dict[str, str]:
        return {
            "outer": "the elements that the kernel iterates over, divided by inner",
            "inner": "the elements along the reduced axes, else along the last axis",
        }

    def sizes(self) -> tuple[float, ...]:
        miniature = self.miniature()
        space, axes = miniature.space, miniature.kernel.reduced_axes
        inner = prod([space[axis] for axis in axes] or space[-1:])
        return max(prod(space) / max(inner, 1), 1), max(inner, 1)

    def key_fields(self) -> dict[str, Any]:
        given = super().key_fields()
        if self.nodes:
            given["nodes"] = [without_defaults(Node, node) for node in given["nodes"]]
        return given

    def hashed_settings(self, config: AutoFuseConfig) -> dict[str, Any]:
        return att.hashed_settings(config, self.name)

    def baseline_settings(self, config: AutoFuseConfig) -> dict[str, Any]:
        return att.baseline_settings(config)


def infer_op(attributes: Mapping[str, Any], inputs: Sequence[Tensor]) -> Inferred:
    """The outputs and the class of one table op, given as `{"op": ..., "axis": ...}`."""
    try:
        parsed = Attributes.model_validate(attributes)
    except ValidationError as error:
        raise input_error(error, Attributes) from None
    if parsed.op == FUSED:
        raise InputError("a fused op cannot be a node", "list its nodes instead", "op")
    return infer(parsed.call(), tuple(inputs))


@cache
def _all_of(node: int, count: int) -> tuple[Source, ...]:
    return tuple((node, which) for which in range(count))


def _reference(source: Source) -> int | str:
    node, which = source
    return which if node == INPUT else f"n{node}:{which}" if which else f"n{node}"


def _look_up(
    known: Mapping[int | str, tuple[Source, Tensor]], reference: int | str, place: str
) -> tuple[Source, Tensor]:
    if reference not in known:
        problem = f"{str(reference)[:60]!r} is neither an input's position nor an earlier node"
        names = [str(name) for name in known if not str(name).endswith(":0")]
        raise InputError(problem, suggest(str(reference), names), place)
    return known[reference]
