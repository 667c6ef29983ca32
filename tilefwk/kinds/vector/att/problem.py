"""What the auto-tiler is told about a kernel, and what it answers."""

from typing import Literal, NamedTuple, TypeAlias

from tilefwk.kinds.vector.buffers import UbUse

Axis: TypeAlias = Literal["rows", "cols"]

RESERVED_UB_BYTES = 256  # the vendor's entry points keep this much of the UB back
SPREAD_RESULT = 1  # the schedule result in which cores share a reduced axis


class Transfer(NamedTuple):
    """A load or a store. A broadcast input, or a reduced output, does not span that axis."""

    dtype: str
    spans_rows: bool = True
    spans_cols: bool = True
    row_pitch: int | None = None  # elements from row to row in global memory; None: dense


class Instruction(NamedTuple):
    """One vector instruction on a tile, or on its reduced result if it lacks an axis.

    `name` is one of `figures.INSTRUCTIONS`, such as Add, Muls, Exp, Cast or ReduceSum. `Max` and
    `Min` are elementwise. Broadcasts are not listed: they follow from the loads.
    """

    name: str
    dtype: str
    spans_rows: bool = True
    spans_cols: bool = True
    to_dtype: str | None = None  # of a Cast


class SolverProblem(NamedTuple):
    """`batch` planes of `rows` x `cols` elements; `cols` is the innermost axis."""

    rows: int
    cols: int
    loads: tuple[Transfer, ...]
    stores: tuple[Transfer, ...]
    instructions: tuple[Instruction, ...]
    ub_use: UbUse
    batch: int = 1
    reduced_axis: Axis | None = None
    may_spread: bool = False  # several cores may share the reduced axis; a merge then follows
    stays_whole: bool = False  # every tile holds the whole reduced axis
    transposed: bool = False  # both axes are innermost somewhere, so their tiles grow together

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.rows, self.cols)

    @property
    def reduced_elements(self) -> int:
        """How many values are left after the reduction."""
        return self.batch * (self.cols if self.reduced_axis == "rows" else self.rows)


class Solution(NamedTuple):
    """Cores take `tiles_per_core` tiles each, in order, and the last core takes the rest.

    A reduced axis that is not spread is looped over inside a tile: only the other axis counts.
    """

    tile_rows: int
    tile_cols: int
    tiles_per_core: int
    block_dim: int
    tiling_case: int
    r_variant: bool
    schedule_result: int
    cycles: float  # by the vendor's cost model, which only ranks: never a time

    @property
    def spreads_reduction(self) -> bool:
        return self.schedule_result == SPREAD_RESULT
