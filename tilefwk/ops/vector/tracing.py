"""From a graph of table ops to a kernel, by evaluating each formula symbolically."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from math import prod
from typing import Any, TypeAlias

from tilefwk.dtypes import dtype_bits
from tilefwk.errors import InputError
from tilefwk.ops.record import Tensor
from tilefwk.ops.vector.kernel import Access, Kernel, Step, Window
from tilefwk.ops.vector.primitives import PRIMITIVES
from tilefwk.ops.vector.shapes import Inferred, Shape, broadcast, is_float, promoted, resized

Source: TypeAlias = tuple[int, int]
"""(node, which of its outputs), or (INPUT, which input of the kernel)."""
INPUT = -1

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}
_NO_EFFECT = {"add": 0.0, "mul": 1.0}  # as the second operand; omitted inputs often are
_SPLIT_FIX = "split the graph into two kernels there"


@dataclass(frozen=True)
class GraphNode:
    inferred: Inferred
    sources: tuple[Source, ...]


@lru_cache(maxsize=4096)
def trace(
    inputs: tuple[Tensor, ...], nodes: tuple[GraphNode, ...], outputs: tuple[Source, ...]
) -> Kernel:
    """`nodes` are in order of evaluation. Raises InputError if they share no iteration space."""
    tracer = _Tracer(inputs, nodes)
    stores = [
        store for position, each in enumerate(outputs) for store in tracer.stores(position, each)
    ]
    tensors = tuple(nodes[node].inferred.outputs[which] for node, which in outputs)
    return _pruned(
        Kernel(inputs, tensors, tracer.space, tracer.axes, tuple(tracer.steps), tuple(stores))
    )


@cache
def _statements(formula: str) -> list[tuple[str, ast.expr]]:
    assignments: Any = ast.parse(formula).body
    return [(each.targets[0].id, each.value) for each in assignments]


class _Tracer:
    """A value is the index of a step. A tensor is `squeezed` if it has lost the reduced axes."""

    def __init__(self, inputs: Sequence[Tensor], nodes: Sequence[GraphNode]) -> None:
        self.inputs, self.nodes = inputs, nodes
        self.steps: list[Step] = []
        self._indices: dict[Step, int] = {}
        self._results: dict[tuple[int, bool], list[Any]] = {}
        reducing = [each.inferred for each in nodes if each.inferred.reduced_axes]
        from_end = {
            tuple(axis - len(each.space) for axis in each.reduced_axes) for each in reducing
        }
        if len(from_end) > 1:
            raise InputError("the nodes reduce over different axes", _SPLIT_FIX, "nodes")
        self._from_end = from_end.pop() if from_end else ()
        self._squeezed: list[bool | None] = []  # None: no reduction has a say
        for node in nodes:
            self._squeezed.append(self._loses_axes(node))
        # Every node that no other reads is evaluated as it stands; that fixes the others.
        self._frames: list[set[bool]] = [set() for _ in nodes]
        spaces = []
        for index, node in reversed(list(enumerate(nodes))):
            own = self._squeezed[index]
            if own is not None or not self._frames[index]:
                self._frames[index] = {bool(own) and not node.inferred.reduced_axes}
            for frame in self._frames[index]:
                spaces.append(self._unsqueezed(node.inferred.space, frame))
                for source, _ in node.sources:
                    if source != INPUT:
                        self._frames[source].add(frame)
        self.space = broadcast(spaces)
        self.axes = tuple(axis + len(self.space) for axis in self._from_end)
        for each in reducing:
            if any(each.space[axis] != self.space[axis] for axis in self._from_end):
                raise InputError("a reduced axis is stretched afterwards", _SPLIT_FIX, "nodes")
        for index in range(len(nodes)):
            for frame in sorted(self._frames[index]):
                self._results[index, frame] = self._evaluate(nodes[index], frame)

    def stores(self, position: int, source: Source) -> list[tuple[int, Access]]:
        index, which = source
        inferred, frame = self.nodes[index].inferred, min(self._frames[index])
        value, dtype = self._results[index, frame][which], inferred.outputs[which].dtype
        shape = self._aligned(inferred.space, frame)
        extent = inferred.call.definition.results[which].extent
        if extent == "across":
            shape = self.steps[value].shape
        elif extent != "full":
            shape = resized(shape, self.axes, 1)
        if isinstance(value, tuple):
            parts = [(half, _half(inferred, side)) for side, half in enumerate(value)]
        else:
            parts = [(value, None)]  # type: ignore[list-item]
        return [
            (self._written(part, shape, dtype, inferred), Access((position,), shape, dtype, window))
            for part, window in parts
        ]

    # Shapes

    def _loses_axes(self, node: GraphNode) -> bool | None:
        """Whether this node's reduced results are squeezed."""
        inferred = node.inferred
        states = {self._is_squeezed(source) for source in node.sources} - {None}
        if len(states) > 1 or (True in states and inferred.reduced_axes):
            problem = f"{inferred.call.op} mixes reduced and unreduced axes"
            raise InputError(problem, "reduce with keep_dims, or " + _SPLIT_FIX, "nodes")
        if not inferred.reduced_axes:
            return states.pop() if states else None
        # Axes lost from the front need not be put back: broadcasting does that.
        at_front = inferred.reduced_axes == tuple(range(len(inferred.reduced_axes)))
        return not (inferred.call.keep_dims or at_front)

    def _is_squeezed(self, source: Source) -> bool | None:
        index, which = source
        if index == INPUT:
            return None
        inferred = self.nodes[index].inferred
        extent = inferred.call.definition.results[which].extent
        if extent == "across":
            raise InputError("a weight's gradient is read again", _SPLIT_FIX, "nodes")
        return False if inferred.reduced_axes and extent != "reduced" else self._squeezed[index]

    def _unsqueezed(self, shape: Shape, squeezed: bool) -> Shape:
        sizes = list(reversed(shape))
        for axis in reversed(self._from_end) if squeezed else ():
            sizes.insert(-axis - 1, 1)
        return tuple(reversed(sizes))

    def _aligned(self, shape: Shape, squeezed: bool = False) -> Shape:
        shape = self._unsqueezed(shape, squeezed)
        return (1,) * (len(self.space) - len(shape)) + shape

    # Steps

    def _add(self, step: Step) -> int:
        if step not in self._indices:
            self._indices[step] = len(self.steps)
            self.steps.append(step)
        return self._indices[step]

    def _constant(self, value: float) -> int:
        return self._add(Step("constant", (), "fp32", self._aligned(()), constant=float(value)))

    def _load(self, tensors: tuple[int, ...], shape: Shape, window: Window | None = None) -> int:
        dtype = promoted([self.inputs[each].dtype for each in tensors])
        return self._add(
            Step("load", (), dtype, shape, access=Access(tensors, shape, dtype, window))
        )

    def _cast(self, value: int, dtype: str, op: str) -> int:
        step = self.steps[value]
        if step.dtype == dtype or step.primitive == "constant":
            return value
        primitive = "truncate" if is_float(step.dtype) and not is_float(dtype) else "cast"
        if dtype == "bool":
            primitive, operands = "ne", (value, self._constant(0))
            return self._add(Step(primitive, operands, dtype, step.shape, op))
        return self._add(Step(primitive, (value,), dtype, step.shape, op))

    def _written(self, value: int, shape: Shape, dtype: str, inferred: Inferred) -> int:
        """The value as it is stored: in the output's type, and with the output's shape."""
        op = inferred.call.op
        value = self._cast(value, dtype, op)
        step = self.steps[value]
        if step.shape == shape and step.primitive != "constant":
            return value
        return self._add(
            Step("copy" if prod(step.shape) > 1 else "fill", (value,), dtype, shape, op)
        )

    def _apply(self, name: str, operands: list[int], dtype: str, op: str) -> int:
        steps = [self.steps[each] for each in operands]
        if name == "mean":
            count = max(prod(self.space[axis] for axis in self.axes), 1)
            total = self._apply("sum", operands, dtype, op)
            return self._apply("mul", [total, self._constant(1 / count)], dtype, op)
        primitive = PRIMITIVES[name]
        if primitive.neutral is None and all(each.primitive == "constant" for each in steps):
            return self._constant(primitive.compute(*(each.constant for each in steps)))
        if steps[-1].primitive == "constant" and steps[-1].constant == _NO_EFFECT.get(name):
            return operands[0]
        shape = broadcast([each.shape for each in steps])
        if name == "sum_across":
            shape = resized(shape, [a for a in range(len(shape)) if a not in self.axes], 1)
        elif primitive.neutral is not None:
            shape = resized(shape, self.axes, 1)
        elif primitive.with_scalar and any(prod(each.shape) == 1 for each in steps):
            name = primitive.with_scalar
        keeps_type = [name == "where" and position == 0 for position in range(len(operands))]
        converted = tuple(
            each if keeps else self._cast(each, dtype, op)
            for each, keeps in zip(operands, keeps_type, strict=True)
        )
        return self._add(
            Step(name, converted, "bool" if primitive.is_compare else dtype, shape, op)
        )

    # Formulas

    def _arguments(self, node: GraphNode, frame: bool) -> list[int]:
        inferred, call = node.inferred, node.inferred.call
        form, positions = call.definition.form, tuple(which for _, which in node.sources)
        if form == "slice":
            return [self._load(positions, inferred.space, Window("slice", call.offsets or ()))]
        if form == "concat":
            return [self._load(positions, inferred.space, Window("concat", call.axis or ()))]
        if form == "transpose":
            perm, space = call.perm or (), inferred.space
            value = self._load(positions, space, Window("transpose", perm))
            if perm and perm[-1] != len(perm) - 1:
                value = self._add(
                    Step("transpose", (value,), self.steps[value].dtype, space, call.op)
                )
            return [value]
        return [
            self._load((which,), self._aligned(self.inputs[which].shape, frame))
            if index == INPUT
            else self._results.get((index, frame), self._results[index, min(self._frames[index])])[
                which
            ]
            for index, which in node.sources
        ]

    def _evaluate(self, node: GraphNode, frame: bool) -> list[Any]:
        inferred, op = node.inferred, node.inferred.call.op
        definition, arguments = inferred.call.definition, self._arguments(node, frame)
        dtype = _working_dtype([self.steps[each] for each in arguments], definition.exact)
        if definition.is_variadic:
            names: dict[str, Any] = {
                "x": reduce(lambda a, b: self._apply("add", [a, b], dtype, op), arguments)
            }
        else:
            defaults = list(definition.parameters.values())[len(arguments) :]
            arguments += [self._constant(default or 0) for default in defaults]
            names = dict(zip(definition.parameters, arguments, strict=True))
        positions = resized(
            self.space, [a for a in range(len(self.space)) if a not in self.axes], 1
        )
        names["position"] = self._add(Step("position", (), dtype, positions))

        def value_of(tree: Any) -> Any:
            match tree:
                case ast.Name():
                    return names[tree.id]
                case ast.Constant(value=int() | float() as number):
                    return self._constant(number)
                case ast.Tuple():
                    return tuple(map(value_of, tree.elts))
                case ast.Subscript():
                    return self._load_half(
                        value_of(tree.value), ast.literal_eval(tree.slice), inferred
                    )
                case ast.UnaryOp():
                    name, operands = "neg", [tree.operand]
                case ast.BinOp():
                    name, operands = _OPERATORS[type(tree.op)], [tree.left, tree.right]
                case ast.Compare():
                    name, operands = _OPERATORS[type(tree.ops[0])], [tree.left, *tree.comparators]
                case _:
                    name, operands = tree.func.id, tree.args
            return self._apply(name, list(map(value_of, operands)), dtype, op)

        for name, expression in _statements(definition.formula):
            names[name] = value_of(expression)
        # Floats stay wide from node to node, as AutoFuse keeps them; integers are rounded now.
        return [
            value
            if is_float(tensor.dtype) or isinstance(value, tuple)
            else self._cast(value, tensor.dtype, op)
            for value, tensor in zip(
                (names[each.name] for each in definition.results), inferred.outputs, strict=True
            )
        ]

    def _load_half(self, whole: int, side: int, inferred: Inferred) -> int:
        step, axes = self.steps[whole], inferred.call.axis or ()
        assert step.access, "only an input can be halved"
        shape = resized(step.shape, axes, step.shape[axes[0]] // 2)
        return self._load(step.access.tensors, shape, _half(inferred, side))


def _half(inferred: Inferred, side: int) -> Window:
    axes = inferred.call.axis or ()
    return Window(
        "slice", resized((0,) * len(inferred.space), axes, side * inferred.space[axes[0]])
    )


def _working_dtype(arguments: Sequence[Step], exact: bool) -> str:
    """The vector unit has no arithmetic in bf16 or in single bytes."""
    tensors = [each for each in arguments if prod(each.shape) != 1 and each.dtype != "bool"]
    dtype = promoted([each.dtype for each in tensors or arguments] or ["fp32"])
    if dtype == "bf16" or (not exact and (dtype_bits(dtype) < 32 or not is_float(dtype))):
        return "fp32"
    return "fp16" if dtype_bits(dtype) < 16 else dtype


def _pruned(kernel: Kernel) -> Kernel:
    """Without the steps that no store needs."""
    needed = {index for index, _ in kernel.stores}
    for index in reversed(range(len(kernel.steps))):
        if index in needed:
            needed.update(kernel.steps[index].operands)
    new = {old: index for index, old in enumerate(sorted(needed))}
    steps = (kernel.steps[old] for old in new)
    return replace(
        kernel,
        steps=tuple(
            replace(step, operands=tuple(new[each] for each in step.operands)) for step in steps
        ),
        stores=tuple((new[index], access) for index, access in kernel.stores),
    )
