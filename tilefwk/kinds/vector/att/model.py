"""One tiling case as the three algorithms see it: its variables, constraints and cost."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple, TypeAlias

from tilefwk.base.arithmetic import Numbers, ceil_div
from tilefwk.base.caching import cached_property
from tilefwk.base.dtypes import dtype_bits
from tilefwk.base.hardware import Chip
from tilefwk.base.hardware.chip import ARCH_A2
from tilefwk.kinds.vector.att.cases import Case, Cut
from tilefwk.kinds.vector.att.cost import CaseCost, TileCost
from tilefwk.kinds.vector.att.problem import RESERVED_UB_BYTES, SolverProblem
from tilefwk.kinds.vector.buffers import most_fitting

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


class SmoothCycles(dict[int, float]):
    """A tile's cycles for each number of tiles per core, worked out when first read.

    They are priced as AxesReorder does: no ceilings, and a fractional block dim.
    """

    def __init__(self, cost: TileCost, smooth_count: float) -> None:
        self._cost, self.smooth_count = cost, smooth_count

    def __missing__(self, tiles_per_core: int) -> float:
        cycles: float = self._cost.cycles(tiles_per_core, self.smooth_count / tiles_per_core)
        self[tiles_per_core] = cycles
        return cycles


class Sweep:
    """The tiles that differ only in the size of one variable."""

    def __init__(self, model: "CaseModel", tile: Tile, variable: Variable) -> None:
        self.model, self.tile, self.variable = model, tile, variable
        self._length, self._is_square = variable.length, variable.cut == "both"
        self._fewest_tiles: int = model.tile_count(self.at(variable.length))
        self._largest: dict[int, int] = {}

    def at(self, size: int) -> Tile:
        return self.model.resized(self.tile, self.variable, size)

    def tile_count(self, size: int) -> int:
        """Count the tiles that are dealt out, for a variable that affects the cores."""
        if self._is_square:
            return int(self.model.tile_count(self.at(size)))
        return self._fewest_tiles * -(-self._length // size)

    def largest_giving(self, count: int) -> int:
        """Return the largest size that gives at least `count` tiles; 0 if none does."""
        if self._is_square:
            sizes = range(1, self._length + 1)
            return bisect_left(sizes, True, key=lambda size: self.tile_count(size) < count)
        pieces = ceil_div(count, self._fewest_tiles)
        return self._length if pieces <= 1 else (self._length - 1) // (pieces - 1)

    def largest_within(self, ub_bytes: int) -> int:
        """Return the largest size that uses at most `ub_bytes`; 0 if none does."""
        if ub_bytes not in self._largest:
            use, on_rows = self.model.problem.ub_use, self.variable.cut == "rows"
            if self._is_square:
                sizes = range(1, self._length + 1)
                most = bisect_right(sizes, ub_bytes, key=lambda size: use(*self.at(size)))
            else:
                most = most_fitting(use, on_rows, self.tile[on_rows], ub_bytes)
            longest = min(most, 8 * ub_bytes // self.model.element_bits)
            self._largest[ub_bytes] = self._length if most >= self._length else longest
        return self._largest[ub_bytes]


class CaseModel:
    """Sweeps and costs of tiles are remembered: thresholds share most of them."""

    def __init__(self, problem: SolverProblem, case: Case, chip: Chip) -> None:
        self.problem, self.case = problem, case
        self.v2 = chip.npu_arch != ARCH_A2
        self.core_count = chip.vector_cores
        self.ub_limit = chip.ub_bytes - RESERVED_UB_BYTES
        self.smallest: Tile = (case.fixed_rows or 1, case.fixed_cols or 1)
        self._looped_axis = None if case.spreads else problem.reduced_axis
        self.variables = tuple(map(self._variable, case.cuts))
        bits = [dtype_bits(transfer.dtype) for transfer in (*problem.loads, *problem.stores)]
        self.element_bits = min(bits, default=32)
        self._sweeps: dict[tuple[Cut, int], Sweep] = {}
        self._smooth_cycles: dict[Tile, SmoothCycles] = {}

    @cached_property
    def cost(self) -> CaseCost:
        return CaseCost(self.problem, self.case, self.v2)

    @property
    def feasible(self) -> bool:
        return self.ub_bytes(self.smallest) <= self.ub_limit

    def ub_bytes(self, tile: Tile) -> int:
        return int(self.problem.ub_use(*tile))

    def sweep(self, tile: Tile, variable: Variable) -> Sweep:
        key = variable.cut, tile[variable.cut == "rows"]
        if key not in self._sweeps:
            self._sweeps[key] = Sweep(self, tile, variable)
        return self._sweeps[key]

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

    def smooth_cycles(self, tile: Tile) -> SmoothCycles:
        if tile not in self._smooth_cycles:
            problem = self.problem
            rows = 1 if self._looped_axis == "rows" else problem.rows / tile[0]
            cols = 1 if self._looped_axis == "cols" else problem.cols / tile[1]
            cost = self.cost.of_tile(*tile, ceilings=False)
            self._smooth_cycles[tile] = SmoothCycles(cost, problem.batch * rows * cols)
        return self._smooth_cycles[tile]

    def smooth_point(self, tile: Tile, tiles_per_core: int) -> Point:
        cycles = self.smooth_cycles(tile)[tiles_per_core]
        return Point(cycles, tile, tiles_per_core, ceil_div(self.tile_count(tile), tiles_per_core))

    def exact_point(self, tile: Tile, cores: int) -> Point:
        """Priced with whole loop trips and whole blocks, on at most `cores` cores."""
        count = self.tile_count(tile)
        tiles_per_core = ceil_div(count, cores)
        blocks = ceil_div(count, tiles_per_core)
        cycles = self.cost.of_tile(*tile, ceilings=True).cycles(tiles_per_core, blocks)
        return Point(cycles, tile, tiles_per_core, blocks)

    def _variable(self, cut: Cut) -> Variable:
        rows, cols = self.problem.rows, self.problem.cols
        length = rows if cut == "rows" else cols if cut == "cols" else max(rows, cols)
        affects_cores = cut != self._looped_axis and length > 1
        return Variable(cut, length, affects_cores, innermost=cut != "rows" or cols == 1)
