"""A kernel run in NumPy: whole, and tile by tile as a plan says. All values are float64."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import TypeAlias

import numpy as np

from tilefwk.kinds.protocols import Array
from tilefwk.kinds.vector.kernel import Access, Step, VectorKernel
from tilefwk.kinds.vector.layout import PlaneLayout
from tilefwk.kinds.vector.plan import Plan, strips
from tilefwk.kinds.vector.primitives import PRIMITIVES
from tilefwk.kinds.vector.shapes import Shape

Values: TypeAlias = dict[int, Array]
"""By step."""
Tile: TypeAlias = tuple[slice, slice]


@np.errstate(all="ignore")
def run_untiled(kernel: VectorKernel, inputs: Sequence[Array]) -> list[Array]:
    values = _sources(kernel, inputs)
    kept_axes = tuple(axis for axis in range(len(kernel.space)) if axis not in kernel.reduced_axes)
    for index, step in enumerate(kernel.steps):
        if step.is_reduction:
            axes = kept_axes if step.primitive == "sum_across" else kernel.reduced_axes
            values[index] = _reduce(step, values[step.operands[0]], axes)
        elif step.is_instruction:
            values[index] = np.broadcast_to(_compute(step, values), step.shape)
    outputs = _unwritten(kernel)
    for index, access in kernel.stores:
        outputs[access.tensors[0]].flat[_places(kernel, access).ravel()] = values[index].ravel()
    return outputs


@np.errstate(all="ignore")
def run_tiled(
    kernel: VectorKernel, layout: PlaneLayout, plan: Plan, block_dim: int, inputs: Sequence[Array]
) -> list[Array]:
    if layout.is_empty:  # there is no tile
        return run_untiled(kernel, inputs)
    run = _TiledRun(kernel, layout, plan, inputs)
    count, length = strips(layout, plan)
    for block in range(block_dim):
        first = block * plan.tiles_per_block
        end = min(first + plan.tiles_per_block, count * length)
        for strip in range(first // length, -(-end // length) if first < end else 0):
            start = strip * length
            run.strip(strip, range(max(first - start, 0), min(end - start, length)))
    run.merge()
    return run.outputs


class _TiledRun:
    def __init__(
        self, kernel: VectorKernel, layout: PlaneLayout, plan: Plan, inputs: Sequence[Array]
    ) -> None:
        self.layout, self.kernel, self.plan = layout, kernel, plan
        self.axis = 0 if layout.reduced == "rows" else 1  # along a strip
        self.outputs = _unwritten(self.kernel)
        self.sources = {
            i: self._as_plane(each) for i, each in _sources(self.kernel, inputs).items()
        }
        self.places = [self._as_plane(_places(self.kernel, each)) for _, each in self.kernel.stores]
        self.partials: dict[int, list[Values]] = {}  # by strip, from each block that shares it
        self.across = {
            index: np.zeros((1, plan.cols) if self.axis else (plan.rows, 1))
            for index, step in enumerate(self.kernel.steps)
            if step.primitive == "sum_across"
        }

    def strip(self, strip: int, positions: Iterable[int]) -> None:
        """One block's share of a strip: a pass over its tiles for each level of reductions."""
        totals: Values = {}
        for steps in self.kernel.passes:
            fresh: Values = {}
            for tile in self._tiles(strip, positions):
                values = self._evaluate(tile, steps, totals)
                for index in steps & self.across.keys():
                    self.across[index][self._side(tile, self.axis)] += values.pop(index)
                self._fold(fresh, values, steps)
                self._store(
                    tile, values, depth=max(map(self.kernel.depths.__getitem__, totals), default=0)
                )
            totals |= fresh
        if self.plan.spread:
            self.partials.setdefault(strip, []).append(totals)
        elif self.layout.reduced:
            self._finish(strip, totals)

    def merge(self) -> None:
        for strip, shares in self.partials.items():
            totals: Values = {}
            for share in shares:
                self._fold(totals, share, share)
            self._finish(strip, totals)
        for (index, access), places in zip(self.kernel.stores, self.places, strict=True):
            if index in self.across:
                self.outputs[access.tensors[0]].flat[places] = np.broadcast_to(
                    self.across[index], places.shape
                )

    def _finish(self, strip: int, totals: Values) -> None:
        """Write the outputs that have one value for each reduction."""
        tile = next(self._tiles(strip, [0]))
        steps = enumerate(self.kernel.steps)
        after = {
            i
            for i, step in steps
            if not (step.is_reduction or self.kernel.spans_reduced(step.shape))
        }
        self._store(tile, self._evaluate(tile, after, totals))

    def _tiles(self, strip: int, positions: Iterable[int]) -> Iterator[Tile]:
        height, width = self.plan.tile_rows, self.plan.tile_cols
        for position in positions:
            row, col = (strip, position) if self.axis else (position, strip)
            yield slice(row * height, (row + 1) * height), slice(col * width, (col + 1) * width)

    def _evaluate(self, tile: Tile, steps: Iterable[int], totals: Values) -> Values:
        values = dict(totals)
        for index in sorted(steps):
            step = self.kernel.steps[index]
            if index in self.sources:
                values[index] = self.sources[index][tile]
            elif step.is_reduction:
                axis = 1 - self.axis if index in self.across else self.axis
                values[index] = _reduce(step, values[step.operands[0]], (axis,))
            else:
                values[index] = _compute(step, values)
        return values

    def _fold(self, totals: Values, values: Values, steps: Iterable[int]) -> None:
        for index in steps:
            step = self.kernel.steps[index]
            if step.is_reduction and index in values:
                combine = PRIMITIVES[step.primitive].compute
                totals[index] = (
                    combine(totals[index], values[index]) if index in totals else values[index]
                )

    def _store(self, tile: Tile, values: Values, depth: int | None = None) -> None:
        """Write the outputs that are known; during a pass, those that wait for no more than it."""
        for (index, access), places in zip(self.kernel.stores, self.places, strict=True):
            if index in values and depth in (None, self.kernel.depths[index]):
                where = places[tile]
                self.outputs[access.tensors[0]].flat[where] = np.broadcast_to(
                    values[index], where.shape
                )

    def _as_plane(self, array: Array) -> Array:
        layout = self.layout
        spread = np.broadcast_to(array, self.kernel.space).transpose(
            layout.row_axes + layout.col_axes
        )
        return spread.reshape(self.plan.rows, self.plan.cols)

    @staticmethod
    def _side(tile: Tile, axis: int) -> Tile:
        return (slice(None), tile[1]) if axis else (tile[0], slice(None))


def _sources(kernel: VectorKernel, inputs: Sequence[Array]) -> Values:
    values: Values = {}
    for index, step in enumerate(kernel.steps):
        if step.access:
            values[index] = _seen(
                [np.asarray(inputs[each]) for each in step.access.tensors], step.access
            )
        elif step.primitive == "position":
            values[index] = np.arange(prod(step.shape), dtype=float).reshape(step.shape)
        elif step.primitive == "constant":
            values[index] = np.full(step.shape, step.constant)
    return values


def _seen(arrays: Sequence[Array], access: Access) -> Array:
    """Tensors as the iteration space sees them."""
    window, array = access.window, arrays[0]
    if window is None:
        return array.reshape(access.shape)
    if window.form == "concat":
        return np.concatenate(arrays, axis=window.numbers[0])
    if window.form == "bits":
        bits = np.unpackbits(array.astype(np.uint8), count=prod(access.shape), bitorder="little")
        return bits.reshape(access.shape)
    if window.form == "transpose":
        return array.transpose(window.numbers)
    cuts = (
        slice(start, start + size) for start, size in zip(window.numbers, access.shape, strict=True)
    )
    return np.asarray(np.array(array, ndmin=len(access.shape))[tuple(cuts)])


def _places(kernel: VectorKernel, access: Access) -> Array:
    """Return where in its output each element of a store goes."""
    tensor = kernel.outputs[access.tensors[0]]
    return _seen([np.arange(tensor.elements).reshape(tensor.shape)], access)


def _unwritten(kernel: VectorKernel) -> list[Array]:
    return [np.full(tensor.shape, np.nan) for tensor in kernel.outputs]


def _compute(step: Step, values: Values) -> Array:
    return np.asarray(PRIMITIVES[step.primitive].compute(*(values[each] for each in step.operands)))


def _reduce(step: Step, operand: Array, axes: Shape) -> Array:
    primitive = PRIMITIVES[step.primitive]
    assert isinstance(primitive.compute, np.ufunc)
    return np.asarray(
        primitive.compute.reduce(operand, axes, keepdims=True, initial=primitive.neutral)
    )
