"""Local refinement in batches, for costs that are cheap to work out many at a time."""

import math

import numpy as np

from tilefwk.search.evaluator import Evaluator, rank
from tilefwk.search.grid import Grid, cross
from tilefwk.space import Candidates

LISTED_POINTS = 12_000  # timing a grid this small costs no more than searching it
LARGEST_ROUND = 1500
ROUNDS_IN_BUDGET = 8
LEAST_GAIN = 0.001  # a round that gains less counts as idle
IDLE_ROUNDS = 2  # in a row, that end the search
IDLE_SMALL_ROUNDS = 3
SMALL_ROUND = 32  # candidates
MOST_PARENTS = 32
PARENTS_AMONG = 512  # of the best points


def refine(evaluator: Evaluator, grid: Grid, random: np.random.Generator) -> None:
    """Time the rest of a small grid. In a large one, work in rounds until they gain nothing."""
    if grid.size <= min(LISTED_POINTS, 2 * evaluator.remaining):
        rest = evaluator.untimed(grid.every_point())
        if len(rest) <= evaluator.remaining:
            evaluator.evaluate(rest, "refine")
            return
    size = min(max(evaluator.remaining // ROUNDS_IN_BUDGET, 4), LARGEST_ROUND)
    patience = IDLE_SMALL_ROUNDS if size <= SMALL_ROUND else IDLE_ROUNDS
    evaluator.evaluate(evaluator.untimed(grid.sample(size, random)), "refine")
    idle = 0
    while evaluator.remaining and idle < patience and evaluator.best_cost < math.inf:
        before = evaluator.best_cost
        (best,) = evaluator.points[rank(evaluator.points, evaluator.costs, 1)]
        batches = [grid.sweeps(best[None], 2 * size), _offspring(evaluator, grid, size, random)]
        if idle:
            batches.append(grid.pair_sweeps(best, 3 * size * idle))
        evaluator.evaluate(evaluator.untimed(np.concatenate(batches)), "refine")
        idle = 0 if evaluator.best_cost < before * (1 - LEAST_GAIN) else idle + 1


def _offspring(
    evaluator: Evaluator, grid: Grid, count: int, random: np.random.Generator
) -> Candidates:
    """Crossings and mutants of points that are each the best with some value of some parameter.

    The best points overall would all come from one valley.
    """
    costs = evaluator.costs
    limit = (
        np.partition(costs, PARENTS_AMONG)[PARENTS_AMONG]
        if len(costs) > PARENTS_AMONG
        else math.inf
    )
    rows = np.flatnonzero(costs <= limit)
    rows = rows[np.argsort(costs[rows], kind="stable")[:PARENTS_AMONG]]
    points = evaluator.points.take(rows, axis=0)  # several times quicker than indexing
    indices = grid.indices(points)
    places = (indices[:, grid.free] + grid.offsets[grid.free]).ravel()
    first_rows = np.full(grid.lengths.sum(), len(points))
    np.minimum.at(first_rows, places, np.arange(len(points)).repeat(len(grid.free)))
    is_parent = np.bincount(np.append(first_rows, [0, len(points)]))[:-1]
    best_rows = np.flatnonzero(is_parent)[: min(MOST_PARENTS, count // 4)]
    parents = best_rows[random.integers(len(best_rows), size=(2, count // 2))]
    first, second = points.take(parents, axis=0)
    crossed = cross(first, second, random)
    return np.concatenate([crossed, grid.mutate(first, random, indices.take(parents[0], axis=0))])
