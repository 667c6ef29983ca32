"""Random legal points, found without listing a large space."""

import numpy as np

from tilefwk.search.grid import Grid
from tilefwk.search.legality import Legality, PointSet
from tilefwk.space import Candidates

LISTED_POINTS = 200_000  # a grid this small is listed whole before it is called exhausted
WALKS = 256
WALK_STEPS = 1000
LONE_STEPS = 200  # walks stay apart this long, so that they end far apart if they can
SELECTION_STEPS = 20  # then, until one is legal, the nearer half replaces the rest this often


def random_legal(
    legality: Legality, grid: Grid, taken: PointSet, count: int, random: np.random.Generator
) -> Candidates:
    """Up to `count` points that are not `taken`; none if the space seems to hold no more."""
    found = legality.select(grid.sample(count, random), taken)
    if len(found):
        return found
    if grid.size <= LISTED_POINTS:
        return random.permutation(legality.select(grid.every_point(), taken))[:count]
    return legality.select(_walk_to_legal(legality, grid, random), taken)[:count]


def _walk_to_legal(legality: Legality, grid: Grid, random: np.random.Generator) -> Candidates:
    """For tight constraints: random walks that take every step which breaks no more rules."""
    points = grid.sample(WALKS, random)
    distances = legality.excess(points)
    for step in range(WALK_STEPS):
        if step >= LONE_STEPS and step % SELECTION_STEPS == 0 and distances.min() > 0:
            leading = np.tile(np.argsort(distances, kind="stable")[: WALKS // 2], 2)
            points, distances = points[leading], distances[leading]
        moved = grid.mutate(points, random)
        moved_distances = legality.excess(moved)
        is_kept = moved_distances <= distances
        points[is_kept], distances[is_kept] = moved[is_kept], moved_distances[is_kept]
        if np.mean(distances == 0) > 0.25:
            break
    return points
