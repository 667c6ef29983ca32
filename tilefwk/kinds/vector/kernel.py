"""A kernel: loads, primitive steps and stores over one iteration space.

A single op and a fused graph both become one. Costs, buffers and execution derive from it.
All its shapes have the rank of the space, with 1 on the axes that they do not span.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilefwk.base.caching import cached_property
from tilefwk.base.dtypes import dtype_bits
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.vector.primitives import PRIMITIVES
from tilefwk.kinds.vector.shapes import Shape
from tilefwk.kinds.vector.table import OPS


class Window(NamedTuple):
    """How memory maps to the iteration space where that is more than broadcasting."""

    form: Literal["slice", "concat", "transpose", "bits"]  # bits: eight elements to a byte
    numbers: Shape = ()  # the offsets, the axis alone, or the permutation


class Access(NamedTuple):
    """A load or a store. A concat reads several tensors as one."""

    tensors: tuple[int, ...]  # positions among the kernel's inputs, or its outputs
    shape: Shape
    dtype: str
    window: Window | None = None

    @property
    def element_bits(self) -> int:
        return 1 if self.window and self.window.form == "bits" else dtype_bits(self.dtype)


class Step(NamedTuple):
    """`primitive` is a key of PRIMITIVES, or else `load`, `constant` or `position`."""

    primitive: str
    operands: tuple[int, ...]  # earlier steps
    dtype: str
    shape: Shape
    op: str = ""  # the table op that it comes from
    access: Access | None = None
    constant: float = 0.0

    @property
    def is_instruction(self) -> bool:
        return self.primitive in PRIMITIVES

    @property
    def is_reduction(self) -> bool:
        return self.is_instruction and PRIMITIVES[self.primitive].neutral is not None


@dataclass(frozen=True, eq=False)  # tracing is memoised, so equal kernels are one object
class VectorKernel:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    space: Shape
    reduced_axes: Shape
    steps: tuple[Step, ...]
    stores: tuple[tuple[int, Access], ...]  # each with the step that it writes

    @cached_property
    def loads(self) -> tuple[tuple[int, Access], ...]:
        return tuple((index, step.access) for index, step in enumerate(self.steps) if step.access)

    @cached_property
    def reductions(self) -> tuple[str, ...]:
        return tuple(step.primitive for step in self.steps if step.is_reduction)

    @cached_property
    def depths(self) -> tuple[int, ...]:
        """Count the reductions that must finish, one after another, before each step is known."""
        depths: list[int] = []
        for step in self.steps:
            depths.append(
                max((depths[each] for each in step.operands), default=0) + step.is_reduction
            )
        return tuple(depths)

    @cached_property
    def passes(self) -> tuple[frozenset[int], ...]:
        """The steps of each pass along the reduced axes, where those do not fit in one tile."""
        goals: dict[int, set[int]] = {}
        for index, step in enumerate(self.steps):
            if step.is_reduction:
                goals.setdefault(self.depths[index] - 1, set()).add(index)
        for index, access in self.stores:
            if not self.depths[index] or (
                self.spans_reduced(access.shape) and not self._sums_across(index)
            ):
                goals.setdefault(self.depths[index], set()).add(index)
        return tuple(self._needed(goals[depth], depth) for depth in sorted(goals))

    @cached_property
    def is_library_row_op(self) -> bool:
        """Whether it holds a softmax, a norm or a gated unit, whose kernels are slow to start."""
        return any(
            step.op and OPS[step.op].form in ("softmax", "norm", "channels", "halves")
            for step in self.steps
        )

    @cached_property
    def only_copies(self) -> bool:
        """Such a kernel stores each tile from the buffer that it was loaded into."""
        return not any(step.is_instruction for step in self.steps)

    def passes_through(self, index: int) -> int:
        return max(sum(index in steps for steps in self.passes), 1)

    def spans_reduced(self, shape: Shape) -> bool:
        return any(shape[axis] != 1 for axis in self.reduced_axes)

    def _sums_across(self, index: int) -> bool:
        return self.steps[index].primitive == "sum_across"

    def _needed(self, goals: set[int], depth: int) -> frozenset[int]:
        """The goals and all they are made from, back to the reductions of earlier passes."""
        needed = set(goals)
        for index in reversed(range(len(self.steps))):
            step = self.steps[index]
            if index in needed and step.is_reduction and self.depths[index] <= depth:
                needed.remove(index)
            elif index in needed:
                needed.update(step.operands)
        return frozenset(needed)
