"""From a graph of table ops to a kernel, by evaluating each formula symbolically."""

import ast
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, reduce
from typing import Any, NamedTuple

from tilefwk.base.dtypes import is_float
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.vector.frames import INPUT, Frames, GraphNode, Source
from tilefwk.kinds.vector.kernel import Access, VectorKernel, Window
from tilefwk.kinds.vector.shapes import Inferred, Shape, promoted, resized
from tilefwk.kinds.vector.steps import StepBuilder

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


class Miniature(NamedTuple):
    """An op's kernel with each size replaced by its place in `sizes`, which start with 0 and 1.

    The steps depend only on which sizes are 0, 1 or equal. Ops that differ in nothing else thus
    share one such kernel, and all that follows from it. It is for costing, and is never run.
    """

    kernel: VectorKernel
    sizes: Shape
    inputs: tuple[Tensor, ...]  # at their real sizes, as are the next two
    outputs: tuple[Tensor, ...]
    space: Shape


@lru_cache(maxsize=4096)
def trace_miniature(
    inputs: tuple[Tensor, ...], nodes: tuple[GraphNode, ...], outputs: tuple[Source, ...]
) -> Miniature:
    places = {0: 0, 1: 1}

    def small(shape: Shape) -> Shape:
        return tuple([places.setdefault(size, len(places)) for size in shape])

    def small_tensors(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple([Tensor(small(each.shape), each.dtype) for each in tensors])

    small_nodes = []
    for (call, results, space), sources in nodes:
        if call.shape is not None:  # it repeats the space, and offsets change no cost
            call = call._replace(shape=None, offsets=None)
        small_nodes.append(GraphNode(Inferred(call, small_tensors(results), small(space)), sources))
    kernel = trace(small_tensors(inputs), tuple(small_nodes), outputs)
    sizes = tuple(places)
    real_outputs = tuple([nodes[node].inferred.outputs[which] for node, which in outputs])
    space = tuple([sizes[place] for place in kernel.space])
    return Miniature(kernel, sizes, inputs, real_outputs, space)


@lru_cache(maxsize=4096)
def trace(
    inputs: tuple[Tensor, ...], nodes: tuple[GraphNode, ...], outputs: tuple[Source, ...]
) -> VectorKernel:
    """`nodes` are in order of evaluation. Raises InputError if they share no iteration space."""
    tracer = _Tracer(inputs, nodes)
    stores = [store for each in enumerate(outputs) for store in tracer.stores(*each)]
    steps, values = tracer.builder.needed_for([value for value, _ in stores])
    return VectorKernel(
        inputs,
        tuple(nodes[node].inferred.outputs[which] for node, which in outputs),
        tracer.frames.space,
        tracer.frames.reduced_axes,
        steps,
        tuple(zip(values, (access for _, access in stores), strict=True)),
    )


class _Tracer:
    """A value is a step's index, or a pair of them for a result in halves."""

    def __init__(self, inputs: Sequence[Tensor], nodes: Sequence[GraphNode]) -> None:
        self.inputs, self.nodes = inputs, nodes
        self.frames = Frames(nodes)
        self.builder = StepBuilder(self.frames)
        self._results: list[dict[bool, list[Any]]] = []  # by node, then by frame
        for node, frames in zip(nodes, self.frames.of_node, strict=True):
            self._results.append({frame: self._evaluate(node, frame) for frame in sorted(frames)})

    def stores(self, position: int, source: Source) -> Iterator[tuple[int, Access]]:
        index, which = source
        inferred, frame = self.nodes[index].inferred, min(self._results[index])
        value = self._results[index][frame][which]
        extent = inferred.call.results[which].extent
        lost = {"full": (), "across": self.frames.kept_axes}.get(extent, self.frames.reduced_axes)
        shape = resized(self.frames.aligned(inferred.space, frame), lost, 1)
        halves = isinstance(value, tuple)
        for side, part in enumerate(value if halves else [value]):
            window = _piece(inferred, side) if halves else None
            access = Access((position,), shape, inferred.outputs[which].dtype, window)
            yield self.builder.stored(part, access, inferred.call.op), access

    def _evaluate(self, node: GraphNode, frame: bool) -> list[Any]:
        builder, inferred, op = self.builder, node.inferred, node.inferred.call.op
        definition, values = inferred.call.definition, self._arguments(node, frame)
        if definition.form == "split":
            return values
        dtype = builder.working_dtype(values, definition.exact)
        if definition.is_variadic:
            names: dict[str, Any] = {
                "x": reduce(lambda a, b: builder.apply("add", [a, b], dtype, op), values)
            }
        else:
            defaults = list(definition.parameters.values())[len(values) :]
            values += [builder.constant(default or 0) for default in defaults]
            names = dict(zip(definition.parameters, values, strict=True))

        def value_of(tree: Any) -> Any:
            match tree:
                case ast.Name(id="position"):
                    return builder.position(dtype)
                case ast.Name():
                    return names[tree.id]
                case ast.Constant(value=int() | float() as number):
                    return builder.constant(number)
                case ast.Tuple():
                    return tuple(map(value_of, tree.elts))
                case ast.Subscript(slice=ast.Constant(value=int() as side)):
                    return self._load_half(value_of(tree.value), side, inferred)
                case ast.UnaryOp():
                    name, operands = "neg", [tree.operand]
                case ast.BinOp():
                    name, operands = _OPERATORS[type(tree.op)], [tree.left, tree.right]
                case ast.Compare():
                    name, operands = _OPERATORS[type(tree.ops[0])], [tree.left, *tree.comparators]
                case _:
                    name, operands = tree.func.id, tree.args
            return builder.apply(name, list(map(value_of, operands)), dtype, op)

        for name, expression in _statements(definition.formula):
            names[name] = value_of(expression)
        results = [names[each.name] for each in definition.results]
        # Floats stay wide from node to node, as AutoFuse keeps them; integers are rounded now.
        return [
            value
            if is_float(tensor.dtype) or isinstance(value, tuple)
            else builder.cast(value, tensor.dtype, op)
            for value, tensor in zip(results, inferred.outputs, strict=True)
        ]

    def _arguments(self, node: GraphNode, frame: bool) -> list[int]:
        """The forms that read through a window are never fused: their sources are the inputs."""
        call, space = node.inferred.call, node.inferred.space
        form, positions = call.definition.form, tuple(which for _, which in node.sources)
        if form == "slice":
            return [self._load(positions, space, Window("slice", call.offsets or ()))]
        if form == "split":
            pieces = range(len(node.inferred.outputs))
            return [self._load(positions, space, _piece(node.inferred, each)) for each in pieces]
        if form == "channels":
            by_channel = resized(space, (0, 3), 1)
            weights = [self._load((each,), by_channel) for each in positions[1:]]
            return [self._load(positions[:1], space), *weights]
        if form == "concat":
            return [self._load(positions, space, Window("concat", call.axis or ()))]
        if form == "transpose":
            perm = call.perm or ()
            value = self._load(positions, space, Window("transpose", perm))
            if perm and perm[-1] != len(perm) - 1:
                value = self.builder.apply("transpose", [value], self.inputs[0].dtype, call.op)
            return [value]
        if form == "dropout":
            x, _, *keep = node.sources
            mask = self._load((1,), space, Window("bits"))
            return [self._read(x, frame), mask, *(self._read(each, frame) for each in keep)]
        return [self._read(source, frame) for source in node.sources]

    def _read(self, source: Source, frame: bool) -> int:
        index, which = source
        if index == INPUT:
            return self._load((which,), self.frames.aligned(self.inputs[which].shape, frame))
        by_frame = self._results[index]  # a reduction has one frame, whatever its readers have
        value: int = by_frame[frame if frame in by_frame else not frame][which]
        return value

    def _load(self, tensors: tuple[int, ...], shape: Shape, window: Window | None = None) -> int:
        dtype = promoted([self.inputs[each].dtype for each in tensors])
        return self.builder.load(Access(tensors, shape, dtype, window))

    def _load_half(self, whole: int, side: int, inferred: Inferred) -> int:
        access, axes = self.builder.steps[whole].access, inferred.call.axis or ()
        if access is None or access.shape[axes[0]] == 1:  # an omitted input, or a scalar
            return whole
        shape = resized(access.shape, axes, inferred.space[axes[0]])
        return self._load(access.tensors, shape, _piece(inferred, side))


@cache
def _statements(formula: str) -> list[tuple[str, ast.expr]]:
    assignments: Any = ast.parse(formula).body
    return [(each.targets[0].id, each.value) for each in assignments]


def _piece(inferred: Inferred, index: int) -> Window:
    """One of the equal pieces, each as large as the space, that lie along the op's axis."""
    axes, origin = inferred.call.axis or (), (0,) * len(inferred.space)
    return Window("slice", resized(origin, axes, index * inferred.space[axes[0]]))
