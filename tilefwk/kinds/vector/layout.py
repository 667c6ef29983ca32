"""A kernel as rows x cols, the plane that tiles cut.

The innermost axis always lies in `cols`. With a reduction, one side holds all the reduced axes and
the other all the kept ones. Without one, `cols` is the longest tail that is plain in every tensor.
"""

from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple

from tilefwk.base.arithmetic import ceil_div
from tilefwk.kinds.record import Tensor
from tilefwk.kinds.vector.kernel import Access, VectorKernel
from tilefwk.kinds.vector.shapes import Shape
from tilefwk.kinds.vector.tracing import Miniature

BLOCK_BYTES = 32  # the UB's unit: every row of a tile starts on one


class Extent(NamedTuple):
    """Which sides of the plane a value spans."""

    rows: bool
    cols: bool


FULL = Extent(True, True)
BY_ROW = Extent(True, False)  # one value for each row
BY_COL = Extent(False, True)
SCALAR = Extent(False, False)


class Stream(NamedTuple):
    """A load or a store as the memory system sees it. Its shapes are in miniature."""

    name: str
    dtype: str
    element_bits: int
    extent: Extent
    shape: Shape
    run_shape: Shape  # what is contiguous in a row, in `run_parts` pieces
    run_parts: int
    pitch_shape: Shape | None  # from one run to the next; None if there is no gap
    transposed: bool  # its runs lie along the rows
    passes: int  # how often it is moved where the reduced axis takes several tiles
    sources: int  # the tensors that a tile of whole rows comes from, in a piece each; else 0

    @property
    def element_bytes(self) -> float:
        return self.element_bits / 8


class PlaneLayout(NamedTuple):
    """Only the last four fields differ between ops that have the same miniature."""

    kernel: VectorKernel  # in miniature
    row_axes: Shape
    col_axes: Shape
    reduced: Literal["rows", "cols"] | None
    loads: tuple[Stream, ...]
    stores: tuple[Stream, ...]
    aligned_cols: int  # the elements that fill one UB block in every tensor
    is_row_wise: bool  # whether a reduction's result is needed along the reduced axis again
    sizes: Shape = ()  # what those of the miniature stand for
    space: Shape = ()
    rows: int = 0
    cols: int = 0

    @property
    def is_empty(self) -> bool:
        return 0 in (self.rows, self.cols)

    @property
    def is_flat(self) -> bool:
        """One long row. Tiles of several rows may still be pinned: they cut the last axis."""
        return self.rows == 1 and self.reduced is None

    @property
    def may_spread(self) -> bool:
        return self.reduced is not None and not self.is_row_wise

    def extent(self, shape: Shape) -> Extent:
        return _extent(shape, self.kernel.space, self.row_axes, self.col_axes)

    def size_bytes(self, stream: Stream) -> int:
        return ceil_div(_product(self.sizes, stream.shape) * stream.element_bits, 8)

    def run(self, stream: Stream) -> int:
        """Count the neighbouring elements of a row that are neighbours in memory too."""
        return _product(self.sizes, stream.run_shape) // stream.run_parts or 1

    def pitch(self, stream: Stream) -> int | None:
        """Count the elements from one run to the next; None if there is no gap."""
        return None if stream.pitch_shape is None else _product(self.sizes, stream.pitch_shape)


def lay_out(miniature: Miniature) -> PlaneLayout:
    shared, space = shared_layout(miniature.kernel), miniature.space
    rows, cols = _product(space, shared.row_axes), _product(space, shared.col_axes)
    return shared._replace(sizes=miniature.sizes, space=space, rows=rows, cols=cols)


@lru_cache(maxsize=4096)
def shared_layout(kernel: VectorKernel) -> PlaneLayout:
    """Lay a miniature out, and leave the fields that need real sizes empty."""
    space, axes = kernel.space, range(len(kernel.space))
    reduced: Literal["rows", "cols"] | None = None
    if kernel.reduced_axes:
        innermost = max((axis for axis in axes if space[axis] != 1), default=axes[-1])
        reduced = "cols" if innermost in kernel.reduced_axes else "rows"
        col_axes = tuple(a for a in axes if (a in kernel.reduced_axes) == (reduced == "cols"))
    else:
        starts = [_plain_from(each, kernel.inputs, space) for _, each in kernel.loads]
        starts += [_plain_from(each, kernel.outputs, space) for _, each in kernel.stores]
        col_axes = tuple(axes[max(starts) :])
    row_axes = tuple(axis for axis in axes if axis not in col_axes)

    def stream(name: str, access: Access, tensors: tuple[Tensor, ...], passes: int) -> Stream:
        start = _contiguous_from(access, tensors)
        start_of_run = max([start, *(axis + 1 for axis in row_axes if space[axis] != 1)])
        # A value that is broadcast along part of a row is stretched in UB, not moved in pieces.
        run_shape = (access.shape if access.window else space)[start_of_run:]
        has_gaps = access.window and start
        transposed = bool(access.window and start == len(space) > 0)
        whole = tensors[access.tensors[0]].shape
        return Stream(
            f"{name} {access.tensors[0]}",
            access.dtype,
            access.element_bits,
            _extent(access.shape, space, row_axes, col_axes),
            access.shape,
            run_shape,
            len(access.tensors) if has_gaps else 1,
            whole[start - len(space) :] if has_gaps and not transposed else None,
            transposed,
            passes,
            len(access.tensors) * (not start or len(access.tensors) > 1),
        )

    loads = tuple(
        stream("input", each, kernel.inputs, kernel.passes_through(i)) for i, each in kernel.loads
    )
    stores = tuple(stream("output", each, kernel.outputs, 1) for _, each in kernel.stores)
    widths = [each.element_bits for each in (*loads, *stores) if each.extent == FULL]
    aligned_cols = 8 * BLOCK_BYTES // min(widths, default=32)
    is_row_wise = len(kernel.passes) > 1
    return PlaneLayout(
        kernel, row_axes, col_axes, reduced, loads, stores, aligned_cols, is_row_wise
    )


def _product(sizes: Shape, places: Shape) -> int:
    product = 1
    for place in places:
        product *= sizes[place]
    return product


def _extent(shape: Shape, space: Shape, row_axes: Shape, col_axes: Shape) -> Extent:
    def spans(axes: Shape) -> bool:
        return any(shape[axis] != 1 for axis in axes) or all(space[axis] == 1 for axis in axes)

    if prod(shape) == 1 and prod(space) != 1:
        return SCALAR
    return Extent(spans(row_axes), spans(col_axes))


def _contiguous_from(access: Access, tensors: tuple[Tensor, ...]) -> int:
    """The first axis of the tail that is one piece of memory."""
    window, axes = access.window, range(len(access.shape))
    if window is None or window.form == "bits":
        return 0
    if window.form == "concat":
        return window.numbers[0]
    if window.form == "transpose":
        return max((axis + 1 for axis in axes if window.numbers[axis] != axis), default=0)
    whole = tensors[access.tensors[0]].shape
    whole = (1,) * (len(axes) - len(whole)) + whole
    return max((axis for axis in axes if access.shape[axis] != whole[axis]), default=0)


def _plain_from(access: Access, tensors: tuple[Tensor, ...], space: Shape) -> int:
    """The first axis of the tail that is contiguous, and broadcast either wholly or not at all."""
    sized = [axis for axis, size in enumerate(space) if size != 1]
    differs = [a for a in sized if (access.shape[a] == 1) != (access.shape[sized[-1]] == 1)]
    contiguous = min(_contiguous_from(access, tensors), max(len(space) - 1, 0))
    return max(contiguous, max(differs, default=-1) + 1)
