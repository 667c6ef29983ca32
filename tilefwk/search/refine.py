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
IDLE_SMALL_ROUNDS = 4
MOST_PARENTS = 32


def refine(evaluator: Evaluator, grid: Grid, random: np.random.Generator) -> None:
    """Time the rest of a small grid. In a large one, work in rounds until they gain nothing."""
    if grid.size <= min(LISTED_POINTS, 2 * evaluator.remaining):
        rest = evaluator.untimed(grid.every_point())
        if len(rest) <= evaluator.remaining:
            evaluator.evaluate(rest, "refine")
            return
    size = min(max(evaluator.remaining // ROUNDS_IN_BUDGET, 4), LARGEST_ROUND)
    patience = IDLE_ROUNDS if size == LARGEST_ROUND else IDLE_SMALL_ROUNDS
    evaluator.evaluate(evaluator.untimed(grid.sample(size, random)), "refine")
    idle = 0
    while evaluator.remaining and idle < patience and evaluator.best_cost < math.inf:
        before = evaluator.best_cost
        (best,) = evaluator.points[rank(evaluator.points, evaluator.costs, 1)]
        batches = [grid.sweeps(best[None], 2 * size), _offspring(evaluator, grid, size, random)]
        if idle:
            batches.append(grid.pair_sweeps(best, 3 * size))
        evaluator.evaluate(evaluator.untimed(np.concatenate(batches)), "refine")
        idle = 0 if evaluator.best_cost < before * (1 - LEAST_GAIN) else idle + 1


def _offspring(
    evaluator: Evaluator, grid: Grid, count: int, random: np.random.Generator
) -> Candidates:
    """Crossings and mutants of points that are each the best with some value of some parameter.

    The best points overall would all come from one valley.
    """
    points = evaluator.points[np.argsort(evaluator.costs, kind="stable")]
    firsts = [np.unique(column, return_index=True)[1] for column in points.T]
    parents = points[np.unique(np.concatenate(firsts))[: min(MOST_PARENTS, count // 4)]]
    first, second = random.choice(parents, (2, count // 2))
    return np.concatenate([cross(first, second, random), grid.mutate(first, random)])
