"""Legal points that a search has not timed yet, found without listing a large space."""

import numpy as np

from tilefwk.search.grid import Grid
from tilefwk.search.ledger import Ledger, excess
from tilefwk.space import Candidates

LISTED_POINTS = 200_000  # a grid this small is listed whole before it is called exhausted
WALKERS = 256
WALK_STEPS = 1000
LONE_STEPS = 200  # walks stay apart this long, so that they end far apart if they can
SELECTION_STEPS = 20  # then, until one is legal, the nearer half replaces the rest this often


def scattered(ledger: Ledger, grid: Grid, count: int, random: np.random.Generator) -> Candidates:
    """Up to `count` fresh points from anywhere; none if the space seems to hold no more."""
    found = ledger.fresh(grid.sample(count, random))
    if len(found):
        return found
    if grid.size <= LISTED_POINTS:
        return random.permutation(ledger.fresh(grid.every_point()))[:count]
    return _walk_to_legal(ledger, grid, random)


def _walk_to_legal(ledger: Ledger, grid: Grid, random: np.random.Generator) -> Candidates:
    """For tight constraints: random walks that take every step which breaks no more rules."""
    walkers = grid.sample(WALKERS, random)
    distances = excess(ledger.space, walkers)
    for step in range(WALK_STEPS):
        if step >= LONE_STEPS and step % SELECTION_STEPS == 0 and distances.min() > 0:
            leading = np.tile(np.argsort(distances, kind="stable")[: WALKERS // 2], 2)
            walkers, distances = walkers[leading], distances[leading]
        moved = grid.mutate(walkers, random)
        moved_distances = excess(ledger.space, moved)
        taken = moved_distances <= distances
        walkers[taken], distances[taken] = moved[taken], moved_distances[taken]
        if np.mean(distances == 0) > 0.25 or not ledger.remaining:
            break
    return ledger.fresh(walkers)
