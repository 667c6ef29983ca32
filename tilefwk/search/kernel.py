"""The search for one kernel's tiling: PGO candidates, an Optuna study, then local refinement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.search.evaluator import BatchCost, Evaluator, rank
from tilefwk.search.grid import Grid, thin
from tilefwk.search.legality import BATCH_ROWS
from tilefwk.search.pgo import core_select, pruning
from tilefwk.search.random_points import random_legal
from tilefwk.search.refine import refine
from tilefwk.search.sampler_choice import make_sampler
from tilefwk.search.settings import USUAL_TRIALS, SearchSettings
from tilefwk.space import (
    Candidates,
    Space,
    Tiling,
    TilingFields,
    TilingSpace,
    as_candidates,
    as_tiling,
)

BREADTH = 128  # a trial is dearer than a thousand candidates, so our sampler stays narrow
AMPLE_BUDGET = 1000  # evaluations
TRIALS_BEFORE_REFINING = 2  # at least; four and eight found no better attention tilings
SHORT_SECONDS = 60  # a limit under this is also checked between the starts and PGO
EARLIER_TRIALS = 20  # starts and PGO candidates that enter the study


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
    trials = _trial_count(settings, budget)
    evaluator = Evaluator(space, cost, budget, settings.seconds)
    random = np.random.default_rng(settings.seed)
    shares = 2 if trials or settings.refines else 1
    own, pgo = _starts_and_pgo(evaluator, starts, settings, shares)
    is_short = settings.seconds < SHORT_SECONDS
    (evaluator.evaluate if is_short else evaluator.queue)(own, "start", keep_all=True)
    # Refinement's first batch depends on no result, so these can be timed with it.
    waits = len(own) and settings.refines and not trials and not is_short
    (evaluator.queue if waits else evaluator.evaluate)(pgo, "pgo")
    if trials:
        from tilefwk.search.study import run_study

        sampler = make_sampler(settings.new_sampler(), settings.seed)
        earlier = EARLIER_TRIALS
        run_study(
            evaluator, trials, settings.seed, sampler, breadth=BREADTH, earlier_trials=earlier
        )
    if not waits and evaluator.best_cost == math.inf:
        count = min(evaluator.remaining, BATCH_ROWS)
        found = random_legal(evaluator.legality, Grid(space), evaluator.timed, count, random)
        evaluator.evaluate(found, "refine")
    if settings.refines:
        refine(evaluator, Grid(space), random)
    evaluator.require_result()
    records = [
        TrialRecord(
            number=step.number,
            tiling=space.describe(step.point),
            time_us=step.cost,
            origin=step.origin,
        )
        for step in evaluator.steps
    ]
    return SearchResult(
        evaluator.evaluations, records, evaluator.rejections, evaluator.points, evaluator.costs
    )


def _trial_count(settings: SearchSettings, budget: int) -> int:
    """A trial takes as long as a thousand batched candidates, so it pays where those are scarce."""
    if settings.trials is not None:
        return settings.trials
    least = USUAL_TRIALS
    if settings.sampler is None and settings.refines:
        least = 0 if budget >= AMPLE_BUDGET else TRIALS_BEFORE_REFINING
    return max(least, AMPLE_BUDGET // budget)


def _starts_and_pgo(
    evaluator: Evaluator, starts: Sequence[Tiling], settings: SearchSettings, shares: int
) -> tuple[Candidates, Candidates]:
    """Return the legal starts and PGO's legal candidates, which are checked in one batch.

    PGO gets one of `shares` of the budget that the starts leave.
    """
    space, given = evaluator.space, set(starts)
    batches = [as_candidates(starts) if starts else evaluator.points]
    if isinstance(space, TilingSpace):
        share = max((evaluator.remaining - len(given)) // shares, 1)
        is_pruning = settings.algo == "pruning"
        batches += [pruning(space, settings.step_max, share) if is_pruning else core_select(space)]
    rows = evaluator.untimed(np.concatenate(batches))
    count = sum(as_tiling(row) in given for row in rows[: len(given)])
    return rows[:count], thin(rows[count:], max(evaluator.remaining - count, 0) // shares)
