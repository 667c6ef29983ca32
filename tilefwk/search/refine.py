"""Local refinement in batches, for costs that are cheap to work out many at a time."""

import numpy as np

from tilefwk.search.grid import Grid, thin
from tilefwk.search.ledger import Ledger


def refine(ledger: Ledger, grid: Grid, random: np.random.Generator) -> None:
    """Time the rest of a small grid; in a large one, sweep around the best point."""
    if grid.size <= 2 * ledger.remaining:
        rest = ledger.fresh(grid.every_point())
        if len(rest) <= ledger.remaining:
            ledger.spend(rest, "refine")
            return
    ledger.evaluate(grid.sample(ledger.remaining // 8, random), "refine")
    for width in (1, 2, 1, 2, 1):
        for point in ledger.points[ledger.best_rows(1)]:
            share = ledger.remaining // 3
            ledger.spend(thin(ledger.fresh(grid.sweeps(point, width, share)), share), "refine")
