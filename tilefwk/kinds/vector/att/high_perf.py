"""HighPerf: a local search on the vendor's cost, which ignores thresholds and accuracy level."""

from collections.abc import Iterator
from functools import cache, lru_cache
from heapq import nsmallest
from itertools import product
from typing import TypeAlias

from tilefwk.kinds.vector.att.model import CaseModel, Point, Tile, Variable

_KEPT_POINTS = 5

Position: TypeAlias = tuple[Tile, int]
"""A tile and a limit on cores. Tiles per core follow from them, so no move needs too many cores."""


@lru_cache(maxsize=512)  # no threshold changes the answer, and a study tries many
def high_perf(model: CaseModel, max_iterations: int) -> Point:
    """Each iteration changes one variable of one of the best points so far."""
    point_at = cache(model.exact_point)
    kept: list[Position] = [(model.smallest, model.core_count)]
    tried: set[tuple[Position, Variable | None]] = set()
    for _ in range(max_iterations):
        moves = product(kept, (*reversed(model.variables), None))
        move = next((move for move in moves if move not in tried), None)
        if move is None:
            break
        tried.add(move)
        positions = [*kept, *_neighbours(model, *move)]
        by_point = {point_at(*position): position for position in reversed(positions)}
        kept = [by_point[point] for point in nsmallest(_KEPT_POINTS, by_point)]
    return point_at(*kept[0])


def _neighbours(
    model: CaseModel, position: Position, variable: Variable | None
) -> Iterator[Position]:
    """Yield the positions next to this one.

    With no variable, it is the limit on cores that changes.
    """
    tile, cores = position
    if variable is None:
        return ((tile, limit) for limit in _doubling_steps(cores, model.core_count))
    largest = model.sweep(tile, variable).largest_within(model.ub_limit)
    sizes = _doubling_steps(model.size(tile, variable), largest)
    return ((model.resized(tile, variable, size), cores) for size in sizes)


def _doubling_steps(value: int, largest: int) -> list[int]:
    steps = (sign * 2**power for power in range(largest.bit_length() + 1) for sign in (1, -1))
    return sorted({min(max(value + step, 1), largest) for step in steps} - {value})
