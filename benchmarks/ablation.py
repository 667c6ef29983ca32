"""What PGO, Optuna and refinement each add, and how Optuna's own samplers compare with ours."""

import time
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.comparing import Row, duration
from benchmarks.recorded_spaces import EVALUATIONS, RecordedSpace, our_ratios, spaces_in
from benchmarks.search_quality import exhaustive, search, varied_templates
from tilefwk.base.arithmetic import Floats
from tilefwk.search.kernel import search_tilings
from tilefwk.search.settings import SearchSettings
from tilefwk.search.values import ValueSpace
from tilefwk.space import Candidates, as_tiling

SEEDS = range(5)
SCARCE = {"evaluations": 60}
STUDY_ALONE = SCARCE | {"trials": 60, "refine": False}
SEARCHES: dict[str, dict[str, Any]] = {
    "the baseline alone": {"trials": 0, "evaluations": 1},
    "PGO": {"trials": 0},
    "PGO and 8 trials": {"trials": 8, "refine": False},
    "PGO and refinement": {"trials": 0, "refine": True},
    "PGO, 8 trials and refinement": {"trials": 8},
    "the default search": {},
    "60 evaluations, PGO and refinement": SCARCE | {"trials": 0, "refine": True},
    "60 evaluations, PGO and our sampler": STUDY_ALONE,
    "60 evaluations, PGO and TPE": STUDY_ALONE | {"sampler": "tpe"},
    "60 evaluations, PGO and random sampling": STUDY_ALONE | {"sampler": "random"},
}


def simulated() -> Iterator[Row]:
    """Templates are made anew for each search, so that none finds another's plans."""
    optima_us = [exhaustive(template)[0] for _, template in list(varied_templates(1))[::5]]
    for name, options in SEARCHES.items():
        templates = [template for _, template in varied_templates(1)][::5]
        started = time.process_time()
        found = [search(template, SearchSettings(**options)) for template in templates]
        seconds = (time.process_time() - started) / len(found)
        ratios = [each.times_us.min() / best for each, best in zip(found, optima_us, strict=True)]
        figure, count = geometric_mean(ratios), np.mean([each.evaluations for each in found])
        measured = f"{figure:.4f}; {count:,.0f} evaluations and {duration(seconds)} a kernel"
        yield Row(f"Simulated kernels, best found / exhaustive: {name}", measured, figure)


def recorded() -> Iterator[Row]:
    spaces = spaces_in()
    for name in ("surrogate", "tpe", "random", "refinement"):
        figure = geometric_mean(ratio for space in spaces for ratio in _ratios(space, name))
        yield Row(f"Recorded spaces, best found / optimum: {name}", f"{figure:.3f}", figure)


def _ratios(recorded: RecordedSpace, name: str) -> list[float]:
    if name != "refinement":
        return our_ratios(recorded, SEEDS, name)
    space = ValueSpace(recorded.values, [recorded.is_legal])

    def cost(rows: Candidates) -> Floats:
        return np.array([recorded.cost(space.describe(as_tiling(row))) for row in rows], np.float64)

    settings = (
        SearchSettings(trials=0, refine=True, evaluations=EVALUATIONS, seed=n) for n in SEEDS
    )
    found = (search_tilings(space, cost, each, []) for each in settings)
    return [each.times_us.min() / recorded.optimum_ms for each in found]
