"""Builds a kernel's steps: shares equal ones, folds constants and inserts casts."""

from collections.abc import Sequence
from math import prod

from tilefwk.base.dtypes import dtype_bits, is_float
from tilefwk.kinds.vector.frames import Frames
from tilefwk.kinds.vector.kernel import Access, Step
from tilefwk.kinds.vector.primitives import PRIMITIVES
from tilefwk.kinds.vector.shapes import broadcast, promoted, resized

_NO_EFFECT = {"add": 0.0, "mul": 1.0}  # as the second operand, where omitted inputs stand


class StepBuilder:
    """Every value is the index of a step. `op` names the table op that is being traced."""

    def __init__(self, frames: Frames) -> None:
        self.frames = frames
        self.steps: list[Step] = []
        self._indices: dict[Step, int] = {}

    def constant(self, value: float) -> int:
        shape = self.frames.aligned(())
        return self._add(Step("constant", (), "fp32", shape, constant=float(value)))

    def position(self, dtype: str) -> int:
        """Each element's index along the reduced axes."""
        shape = resized(self.frames.space, self.frames.kept_axes, 1)
        return self._add(Step("position", (), dtype, shape))

    def load(self, access: Access) -> int:
        return self._add(Step("load", (), access.dtype, access.shape, access=access))

    def cast(self, value: int, dtype: str, op: str) -> int:
        step = self.steps[value]
        if step.dtype == dtype or step.primitive == "constant":
            return value
        if dtype == "bool":
            return self._add(Step("ne", (value, self.constant(0)), dtype, step.shape, op))
        primitive = "truncate" if is_float(step.dtype) and not is_float(dtype) else "cast"
        return self._add(Step(primitive, (value,), dtype, step.shape, op))

    def stored(self, value: int, access: Access, op: str) -> int:
        """The value in the type and shape of a store."""
        value = self.cast(value, access.dtype, op)
        step = self.steps[value]
        if step.shape == access.shape and step.primitive != "constant":
            return value
        primitive = "copy" if prod(step.shape) > 1 else "fill"
        return self._add(Step(primitive, (value,), access.dtype, access.shape, op))

    def apply(self, name: str, operands: Sequence[int], dtype: str, op: str) -> int:
        frames, steps = self.frames, [self.steps[each] for each in operands]
        if name == "mean":
            count = max(prod(frames.space[axis] for axis in frames.reduced_axes), 1)
            total = self.apply("sum", operands, dtype, op)
            return self.apply("mul", [total, self.constant(1 / count)], dtype, op)
        primitive, shape = PRIMITIVES[name], broadcast([each.shape for each in steps])
        if primitive.neutral is not None:
            if not frames.reduced_axes and name != "sum_across":  # a scalar is its own reduction
                return operands[0]
            axes = frames.kept_axes if name == "sum_across" else frames.reduced_axes
            whole = tuple(frames.space[a] if a in axes else size for a, size in enumerate(shape))
            operand = self.stored(operands[0], Access((), whole, dtype), op)
            dtype = "fp32" if name == "sum_across" else dtype
            return self._add(Step(name, (operand,), dtype, resized(shape, axes, 1), op))
        if all(each.primitive == "constant" for each in steps):
            return self.constant(primitive.compute(*(each.constant for each in steps)))
        if steps[-1].primitive == "constant" and steps[-1].constant == _NO_EFFECT.get(name):
            return operands[0]
        if primitive.with_scalar and any(prod(each.shape) == 1 for each in steps):
            name = primitive.with_scalar
        masks = int(name == "where")  # a mask keeps its type
        converted = (*operands[:masks], *(self.cast(each, dtype, op) for each in operands[masks:]))
        return self._add(
            Step(name, converted, "bool" if primitive.is_compare else dtype, shape, op)
        )

    def working_dtype(self, values: Sequence[int], exact: bool) -> str:
        """The vector unit has no arithmetic in bf16 or in single bytes."""
        steps = [self.steps[each] for each in values]
        tensors = [each for each in steps if prod(each.shape) != 1 and each.dtype != "bool"]
        dtype = promoted([each.dtype for each in tensors or steps] or ["fp32"])
        if dtype == "bf16" or (not exact and (dtype_bits(dtype) < 32 or not is_float(dtype))):
            return "fp32"
        return "fp16" if dtype_bits(dtype) < 16 else dtype

    def needed_for(self, values: Sequence[int]) -> tuple[tuple[Step, ...], list[int]]:
        """Return the steps that these values are made from, and the values' indices among them."""
        needed = set(values)
        for index in reversed(range(len(self.steps))):
            if index in needed:
                needed.update(self.steps[index].operands)
        if len(needed) == len(self.steps):
            return tuple(self.steps), list(values)
        new = {old: index for index, old in enumerate(sorted(needed))}
        kept = (self.steps[old] for old in new)
        steps = tuple(each._replace(operands=tuple(new[i] for i in each.operands)) for each in kept)
        return steps, [new[each] for each in values]

    def _add(self, step: Step) -> int:
        index = self._indices.setdefault(step, len(self.steps))
        if index == len(self.steps):
            self.steps.append(step)
        return index
