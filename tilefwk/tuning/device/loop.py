"""The one loop for device runs: from a baseline, candidates and a runner to a stored winner.

runs = Runs(runner, device, database, stored_under=..., most_runs=...)
outcome = find_winner(runs, baselines, lambda baseline: best_of(runs, baseline, tilings))
store_winner(database, key, target, runs, outcome, search)
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import median
from typing import Any

from tilefwk.base.significance import noise_of
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.kernel import check_launch, plan_of
from tilefwk.space import Tiling
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better
from tilefwk.storage.measurements import announce_findings
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import save_searches
from tilefwk.tuning.device.runs import SCREENING, OutOfRunsError, Runs
from tilefwk.tuning.device.verdict import DeviceComparison, compare

MOST_FINALISTS = 5  # of candidates that have each run once


@dataclass(frozen=True)
class Finalists:
    tilings: list[Tiling]
    screenings: int | None = None  # runs of each before the leader is chosen; None: the repeats
    rejections: dict[str, int] = field(default_factory=dict)  # of their search, by constraint


@dataclass(frozen=True)
class DeviceOutcome:
    winner: DeviceComparison  # of the baseline with itself, if nothing has beaten it
    finalists: Finalists
    comparisons: list[DeviceComparison]  # of the holder and of the leader, as far as they ran


def find_winner(
    runs: Runs,
    baselines: Sequence[Tiling],
    candidates: Callable[[Tiling], Finalists],
    *,
    holder: Tiling | None = None,
    repeats: int = 3,
    is_dear: bool = False,
) -> DeviceOutcome:
    """Screens the candidates, compares the leader with the baseline, and checks the winner.

    The baseline is the first of `baselines` that runs. `candidates` is given it, and may make runs
    of its own. `holder` is the winner so far, which stays unless the leader gains more.
    `is_dear` says that a run takes so long that a clear gain should end its comparison early.
    Raises NoBaselineError, or OutOfRunsError if the budget ends before anything is known.
    """
    baseline = runs.start_with(baselines)
    while True:
        overturned = runs.overturned
        outcome = _contest(runs, baseline, candidates(baseline), holder, repeats, is_dear)
        # A check that rejects what it had passed has changed, so all is judged again.
        if runs.passes_check(outcome.winner.tiling) and runs.overturned == overturned:
            return outcome


def best_of(runs: Runs, baseline: Tiling, tilings: Iterable[Tiling]) -> Finalists:
    """Runs each tiling once, in this order and as far as the budget goes, and keeps the fastest."""
    timed: list[tuple[float, int, Tiling]] = []
    with suppress(OutOfRunsError):
        for tiling in tilings:
            if tiling != baseline and (time_us := runs.run_once(tiling)):
                timed.append((time_us, len(timed), tiling))
    return Finalists([tiling for *_, tiling in sorted(timed)[:MOST_FINALISTS]])


def _contest(
    runs: Runs,
    baseline: Tiling,
    finalists: Finalists,
    holder: Tiling | None,
    repeats: int,
    is_dear: bool,
) -> DeviceOutcome:
    with suppress(OutOfRunsError):
        rounds = [1] * (finalists.screenings or repeats)
        runs.take_turns([baseline, *finalists.tilings], SCREENING, rounds)

    def screened_us(tiling: Tiling) -> float:
        return median(runs.samples_us(tiling, SCREENING) or [math.inf])

    baseline_us, noise = screened_us(baseline), noise_of(runs.samples_us(baseline, SCREENING))
    leaders = [
        t for t in sorted(finalists.tilings, key=screened_us) if screened_us(t) < baseline_us
    ]
    comparisons: list[DeviceComparison] = []
    with suppress(OutOfRunsError):
        for rivals in ([] if holder is None or holder == baseline else [holder], leaders):
            # A leader that fails gives way to the next.
            working = (t for t in rivals if not runs.has_failed(t))
            made = (compare(runs, baseline, t, repeats, is_dear=is_dear) for t in working)
            comparisons += islice(filter(None, made), 1)
    unbeaten = DeviceComparison(baseline, baseline, baseline_us, baseline_us, noise)
    faster = (each for each in comparisons if each.is_faster)
    return DeviceOutcome(
        max(faster, key=lambda each: each.gain, default=unbeaten), finalists, comparisons
    )


def store_winner(
    database: Database,
    key: FunctionKey,
    target: Target,
    runs: Runs,
    outcome: DeviceOutcome,
    search: SearchRecord,
    note: str = "",
) -> None:
    """Stores the measured entry, and the record of its search with the runs' results added."""
    template, winner = runs.runner.template, outcome.winner
    plan = plan_of(template, key, winner.tiling, "tuned")
    check_launch(template, plan.launch)
    entry = replace(
        plan.to_entry(target, winner.time_us, winner.baseline_us),
        note=note,
        is_unchecked=winner.is_faster and not runs.measurement(winner.tiling).checked_by,
    )
    if winner.baseline != template.default_tiling():
        entry = replace(entry, stand_in=template.describe(winner.baseline))
    summary = search.summary | _summary(runs, outcome)
    with database.writing() as connection:
        # The confirmation has included the stored winner; times of different days do not compare.
        keep_better(connection, [entry], replace=True)
        save_searches(connection, [replace(search, summary=summary, trials=_trials(runs))])
        if template.op.has_model and outcome.finalists.tilings:  # they may refute a simulated gain
            announce_findings(connection)


def _summary(runs: Runs, outcome: DeviceOutcome) -> dict[str, Any]:
    screened = [
        {"tiling": runs.measurement(tiling).tiling, "time_us": median(samples_us)}
        for tiling in outcome.finalists.tilings
        if (samples_us := runs.samples_us(tiling, SCREENING)) and not runs.has_failed(tiling)
    ]
    rejections = outcome.finalists.rejections
    return {"rejections": rejections, "finalists": screened, "noise": outcome.winner.noise}


def _trials(runs: Runs) -> list[dict[str, Any]]:
    return [
        {
            "number": number,
            "tiling": each.tiling,
            "time_us": None if each.failure else median(each.samples_us),
            "origin": "device",
        }
        for number, each in enumerate((m for m in runs.measurements if m.has_run), 1)
    ]
