"""The search for one kernel's tiling: PGO candidates, an Optuna study, then local refinement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.search.grid import Grid, thin
from tilefwk.search.ledger import BatchCost, Ledger, rank
from tilefwk.search.pgo import core_select, pruning
from tilefwk.search.proposals import scattered
from tilefwk.search.refine import refine
from tilefwk.search.settings import SearchSettings
from tilefwk.search.surrogate import Surrogate
from tilefwk.space import (
    Candidates,
    Space,
    Tiling,
    TilingFields,
    TilingSpace,
    as_candidates,
    as_tiling,
)

STUDY_BREADTH = 128  # a trial is dearer than a thousand candidates, so its sampler stays narrow


class TrialRecord(TypedDict):
    number: int  # evaluations up to and including this one
    tiling: TilingFields
    time_us: float | None  # None: it failed a late check
    origin: str  # start, pgo, optuna or refine


@dataclass(frozen=True, eq=False)
class SearchResult:
    evaluations: int
    trials: list[TrialRecord]  # the starts, the Optuna trials and every improving step
    rejections: dict[str, int]  # distinct candidates that broke each constraint
    tilings: Candidates  # all that were timed
    times_us: Floats

    def best(self, count: int) -> list[Tiling]:
        """The fastest tilings first; among equal times, the smaller tuple."""
        return [as_tiling(self.tilings[row]) for row in rank(self.tilings, self.times_us, count)]


def search_tilings(
    space: Space, cost: BatchCost, settings: SearchSettings, starts: Sequence[Tiling]
) -> SearchResult:
    """Search from `starts`, the default and any warm starts. `cost` only sees legal rows.

    Raises InputError, with the rejections and the closest miss, if no tiling is legal.
    """
    budget = settings.evaluations or space.evaluation_budget
    ledger, grid = Ledger(space, cost, budget, settings.seconds), Grid(space)
    random = np.random.default_rng(settings.seed)
    if starts:
        ledger.spend(ledger.fresh(as_candidates(starts)), "start", keep_all=True)
    if isinstance(space, TilingSpace):
        _run_pgo(ledger, space, settings)
    if settings.trials:
        from tilefwk.search.study import run_study

        # As text, a choice by name has no order for the surrogate to read.
        axes = zip(space.parameters, grid.axes, strict=True)
        surrogate = Surrogate([axis.astype(str) if each.labels else axis for each, axis in axes])
        run_study(ledger, grid, surrogate, settings.trials, STUDY_BREADTH, random)
        refine(ledger, grid, random)
    elif ledger.best_cost == math.inf:
        ledger.spend(scattered(ledger, grid, ledger.remaining, random), "refine")
    if ledger.best_cost == math.inf:
        raise ledger.empty_space_error()
    trials = [
        TrialRecord(
            number=step.number,
            tiling=space.describe(step.point),
            time_us=step.cost if step.cost < math.inf else None,
            origin=step.origin,
        )
        for step in ledger.steps
    ]
    rejections = dict(ledger.rejections.most_common())
    return SearchResult(ledger.evaluations, trials, rejections, ledger.points, ledger.costs)


def _run_pgo(ledger: Ledger, space: TilingSpace, settings: SearchSettings) -> None:
    share = ledger.remaining // 2 if settings.trials else ledger.remaining
    if not share:
        return
    if settings.algo == "pruning":
        candidates = pruning(space, settings.step_max, share)
    else:
        candidates = core_select(space)
    ledger.spend(thin(ledger.fresh(candidates), share), "pgo")
