"""One tiling case as the three algorithms see it: its variables, constraints and cost."""

from bisect import bisect_left, bisect_right
from functools import cache
from typing import NamedTuple, TypeAlias

from tilefwk.base.arithmetic import Numbers, ceil_div
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.chip import ARCH_A2
from tilefwk.kinds.vector.att.cases import Case, Cut
from tilefwk.kinds.vector.att.cost import CaseCost, TileCost
from tilefwk.kinds.vector.att.problem import RESERVED_UB_BYTES, SolverProblem

Tile: TypeAlias = tuple[int, int]


class Point(NamedTuple):
    cycles: float
    tile: Tile
    tiles_per_core: int
    block_dim: int


class Variable(NamedTuple):
    cut: Cut
    length: int
    affects_cores: bool
    innermost: bool


class CaseModel:
    """Probes of the UB and costs of tiles are remembered: thresholds share most of them."""

    def __init__(self, problem: SolverProblem, case: Case, chip: Chip) -> None:
        self.problem, self.case = problem, case
        self.v2 = chip.npu_arch != ARCH_A2
        self.core_count = chip.vector_cores
        self.ub_limit = chip.ub_bytes - RESERVED_UB_BYTES
        self.cost = CaseCost(problem, case, self.v2)
        self.smallest: Tile = (case.fixed_rows or 1, case.fixed_cols or 1)
        self._looped_axis = None if case.spreads else problem.reduced_axis
        self.variables = tuple(self._variable(cut) for cut in case.cuts)
        bits = [dtype_bits(transfer.dtype) for transfer in (*problem.loads, *problem.stores)]
        self.element_bits = min(bits, default=32)
        self.ub_bytes = cache(self._ub_bytes)
        self.largest_within = cache(self._largest_within)
        self.smooth_cost = cache(self._smooth_cost)

    @property
    def feasible(self) -> bool:
        return self.ub_bytes(self.smallest) <= self.ub_limit

    def resized(self, tile: Tile, variable: Variable, size: int) -> Tile:
        if variable.cut == "rows":
            return size, tile[1]
        if variable.cut == "cols":
            return tile[0], size
        return min(size, self.problem.rows), min(size, self.problem.cols)

    def size(self, tile: Tile, variable: Variable) -> int:
        return max(tile) if variable.cut == "both" else tile[variable.cut == "cols"]

    def tile_count(self, tile: tuple[Numbers, Numbers]) -> Numbers:
        """The tiles that are dealt out to cores."""
        problem = self.problem
        rows = 1 if self._looped_axis == "rows" else -(-problem.rows // tile[0])
        cols = 1 if self._looped_axis == "cols" else -(-problem.cols // tile[1])
        return problem.batch * rows * cols

    def smooth_count(self, tile: Tile) -> float:
        """The tile count with no ceilings."""
        problem = self.problem
        rows = 1 if self._looped_axis == "rows" else problem.rows / tile[0]
        cols = 1 if self._looped_axis == "cols" else problem.cols / tile[1]
        return problem.batch * rows * cols

    def block_dim(self, tile: Tile, cores: int) -> int:
        """The cores in use when each takes as few tiles as `cores` allows."""
        count: int = self.tile_count(tile)
        return ceil_div(count, ceil_div(count, cores))

    def largest_giving(self, tile: Tile, variable: Variable, count: int) -> int:
        """The largest size of a variable that gives at least `count` tiles; 0 if none does."""
        if variable.cut == "both":
            return bisect_left(
                range(1, variable.length + 1),
                True,
                key=lambda size: self.tile_count(self.resized(tile, variable, size)) < count,
            )
        others: int = self.tile_count(self.resized(tile, variable, variable.length))
        pieces = ceil_div(count, others)
        return variable.length if pieces <= 1 else (variable.length - 1) // (pieces - 1)

    def smooth_point(self, tile: Tile, tiles_per_core: int) -> Point:
        """Priced as AxesReorder does: no ceilings, and a fractional block dim."""
        blocks = self.smooth_count(tile) / tiles_per_core
        cycles = self.smooth_cost(tile).cycles(tiles_per_core, blocks)
        return Point(cycles, tile, tiles_per_core, ceil_div(self.tile_count(tile), tiles_per_core))

    def exact_point(self, tile: Tile, cores: int) -> Point:
        """Priced with whole loop trips and whole blocks, on at most `cores` cores."""
        count = self.tile_count(tile)
        tiles_per_core = ceil_div(count, cores)
        blocks = ceil_div(count, tiles_per_core)
        cycles = self.cost.of_tile(*tile, ceilings=True).cycles(tiles_per_core, blocks)
        return Point(cycles, tile, tiles_per_core, blocks)

    def _ub_bytes(self, tile: Tile) -> int:
        return int(self.problem.ub_use(*tile))

    def _largest_within(self, tile: Tile, variable: Variable, ub_bytes: int) -> int:
        """The largest size of a variable that uses at most `ub_bytes`; 0 if none does."""

        def use(size: int) -> int:
            return self.ub_bytes(self.resized(tile, variable, size))

        if use(variable.length) <= ub_bytes:
            return variable.length
        longest = min(variable.length, 8 * ub_bytes // self.element_bits)
        return bisect_right(range(1, longest + 1), ub_bytes, key=use)

    def _smooth_cost(self, tile: Tile) -> TileCost:
        return self.cost.of_tile(*tile, ceilings=False)

    def _variable(self, cut: Cut) -> Variable:
        rows, cols = self.problem.rows, self.problem.cols
        length = {"rows": rows, "cols": cols, "both": max(rows, cols)}[cut]
        affects_cores = cut != self._looped_axis and length > 1
        return Variable(cut, length, affects_cores, innermost=cut != "rows" or cols == 1)
