"""Searching on the device itself, with one run for each tiling, where no model can choose."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from tilefwk.kinds.pinning import tiling_of
from tilefwk.kinds.template import Template
from tilefwk.search.discrete import search_space
from tilefwk.space import Tiling
from tilefwk.tuning.device.budget import MeasureJob
from tilefwk.tuning.device.loop import MOST_FINALISTS, Finalists
from tilefwk.tuning.device.other_shapes import (
    OtherShape,
    always_fails,
    noise_reach,
    screenings_needed,
)
from tilefwk.tuning.device.runs import OutOfRunsError, Runs
from tilefwk.tuning.device.warm_start import WarmStart

_SMALL_SPACE = 12  # tilings; a warm start would run as many
_USUAL_TILINGS = 14  # with the baseline; past that, only a step that has just paid leads to more
_LAST_STEPS = 5  # runs that a misled search keeps for steps from its best


def searched_finalists(
    job: MeasureJob,
    template: Template[Any],
    runs: Runs,
    baseline: Tiling,
    shapes: Sequence[OtherShape],
    may_stop_early: bool,
) -> Finalists:
    """Returns the best of a search with one run for each point. Earlier runs are reused free."""
    search = _Search(job, template, runs, baseline)
    is_warm = bool(shapes) and math.prod(len(p.values) for p in template.parameters) > _SMALL_SPACE
    with suppress(OutOfRunsError):
        search.retry()
        if is_warm:
            search.from_other_shapes(shapes, may_stop_early)
        else:
            search.by_sampler(search.runs_left)
    working = [each for each, time_us in search.times_us.items() if time_us and each != baseline]
    working.sort(key=lambda tiling: (search.times_us[tiling], tiling))
    # Free, unless a point was measured before there was a check: that runs now.
    right = (tiling for tiling in working if runs.run_once(tiling) is not None)
    tilings = list(islice(right, min(job.candidates, MOST_FINALISTS)))
    screenings = screenings_needed(shapes if is_warm else (), job.measuring.repeats)
    if is_warm and tilings and screenings > 1:
        first_us = [search.times_us[each] or math.inf for each in tilings]
        near = sum(each <= first_us[0] * (1 + noise_reach(shapes)) for each in first_us)
        tilings, screenings = (tilings, 1) if near == 1 else (tilings[:near], screenings)
    return Finalists(tilings, screenings, search.rejections)


class _Search:
    def __init__(
        self, job: MeasureJob, template: Template[Any], runs: Runs, baseline: Tiling
    ) -> None:
        self._settings, self._template, self._runs = job.kernel.search, template, runs
        self._deadline = time.monotonic() + self._settings.seconds
        stored = [t for m in runs.measurements if (t := tiling_of(template, m.tiling))]
        self._to_retry = [each for each in stored if not runs.measurement(each).has_run]
        self.times_us = {t: runs.first_run_us(t) for t in stored if t not in self._to_retry}
        spent = sum(runs.is_ours(each) for each in self.times_us if each != baseline)
        self.runs_left = job.candidates - spent
        self._job, self._baseline = job, baseline
        self.rejections: dict[str, int] = {}

    def from_other_shapes(self, shapes: Sequence[OtherShape], may_stop_early: bool) -> None:
        """Searches around their winners. The sampler gets the whole budget only if they mislead."""
        warm = WarmStart(self._template, shapes, self._run, self.times_us)
        warm.search()
        while True:
            leader = warm.best
            if warm.is_misled or not may_stop_early:
                if self._job.extra_candidates:
                    self.runs_left += self._job.extra_candidates
                    self._as_if_cold(shapes)
                self.by_sampler(self.runs_left - _LAST_STEPS, shapes)
                warm.start_afresh()
                self.by_sampler(self.runs_left, shapes)
                return
            for tiling in warm.trades()[: max(0, _USUAL_TILINGS - len(self.times_us))]:
                self._run(tiling)
            if warm.best == leader:
                self.by_sampler(_USUAL_TILINGS - 1 - len(self.times_us), shapes)
            if warm.best == leader:
                return
            warm.start_afresh()

    def by_sampler(self, runs: int, shapes: Sequence[OtherShape] = ()) -> None:
        if runs > 0 and self.runs_left > 0:
            self.rejections = search_space(
                self._template,
                partial(self._run_unless_hopeless, shapes),
                evaluations=min(runs, self.runs_left),
                seed=self._settings.seed,
                known=list(self.times_us.items()),
                sampler=self._settings.new_sampler(),
            ).rejections

    def retry(self) -> None:
        """Runs pardoned failures again, and tilings whose runs were another device's."""
        for tiling in self._to_retry[: self._job.candidates]:
            self.runs_left -= 1
            self.times_us[tiling] = self._runs.run_once(tiling)

    def _as_if_cold(self, shapes: Sequence[OtherShape]) -> None:
        """Makes the very search that a first shape gets, so that a misled one ends no worse."""
        search_space(
            self._template,
            partial(self._run_unless_hopeless, shapes),
            evaluations=self._job.candidates,
            seed=self._settings.seed,
            known=[(self._baseline, self.times_us[self._baseline])],
            sampler=self._settings.new_sampler(),
        )

    def _run_unless_hopeless(self, shapes: Sequence[OtherShape], tiling: Tiling) -> float | None:
        return None if always_fails(tiling, shapes) else self._run(tiling)

    def _run(self, tiling: Tiling) -> float | None:
        if tiling not in self.times_us:
            is_late = len(self.times_us) > 1 and time.monotonic() > self._deadline
            if self.runs_left <= 0 or is_late:
                raise OutOfRunsError
            self.runs_left -= 1
            self.times_us[tiling] = self._runs.run_once(tiling)
        return self.times_us[tiling]
