"""Sharing a budget of device runs among a workload's kernels, the costliest first.

Shares do not depend on what is already stored, so the same command always means the same work.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.cache.key import FunctionKey, canonical_json, digest
from tilefwk.measure.confirmation import confirmation_runs
from tilefwk.measure.settings import MeasureSettings, program_digest
from tilefwk.plans.kernel import untuned_plan
from tilefwk.plans.keys import baseline_key, measured_key
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.storage.database import Database
from tilefwk.storage.searches import searches_made
from tilefwk.tuning.kernel import KernelJob

CUSTOM_FINALISTS = 5  # of a custom kernel's search, which are screened with repeats

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MeasureJob:
    kernel: KernelJob
    measuring: MeasureSettings
    candidates: int
    most_runs: int
    is_done: bool = False

    @property
    def key(self) -> FunctionKey:
        return measured_key(self.kernel.key, self.kernel.target)

    @property
    def settings(self) -> dict[str, Any]:
        """All that makes this search on the device differ from another of the same kernel."""
        kernel, search = self.kernel, self.kernel.search
        proposer: dict[str, Any] = {"seed": search.seed, "seconds": search.seconds}
        if kernel.op.has_model:
            proposer = kernel.settings | {"model": kernel.key.time_source}
        return proposer | {
            "candidates": self.candidates,
            "most_runs": self.most_runs,
            "repeats": self.measuring.repeats,
            "command": program_digest(self.measuring.measure),
            "check": self.measuring.check_digest,
        }

    @property
    def search_key(self) -> str:
        return digest(canonical_json(self.settings))


@dataclass(frozen=True)
class MeasurePlan:
    settings: MeasureSettings
    jobs: tuple[MeasureJob, ...]
    left_out: tuple[KernelJob, ...]  # the kernels that the budget does not reach

    @property
    def waiting(self) -> list[MeasureJob]:
        """A finished search's winner still has to pass the check as it is now."""
        return [job for job in self.jobs if not job.is_done or self.settings.check is not None]


def plan_measurements(
    kernels: Sequence[tuple[KernelJob, int]],
    settings: MeasureSettings,
    database: Database,
    entries: EntryReader,
) -> MeasurePlan:
    """`kernels` come with their counts."""
    jobs, left_out, runs_left = [], [], settings.budget
    ordered = [kernel for kernel, _ in sorted(kernels, key=lambda each: -_cost_us(*each))]
    for kernel in ordered:
        if job := _share(kernel, settings, runs_left):
            jobs.append(job)
            runs_left -= job.most_runs
        else:
            left_out.append(kernel)
    if left_out and not jobs:
        fix = f"give at least {_needed_runs(ordered[0], settings, 1)}"
        raise InputError(f"{settings.budget} runs cannot confirm any gain", fix, "measure_budget")
    if not kernels:
        log.warning("there is nothing to measure: pinned kernels are not tuned")
    made = set() if settings.retry_failed else searches_made(database, [j.key.hash for j in jobs])
    jobs = [replace(job, is_done=_is_done(job, made, entries)) for job in jobs]
    return MeasurePlan(settings, tuple(jobs), tuple(left_out))


def _cost_us(kernel: KernelJob, count: int) -> float:
    """A custom kernel of unknown cost goes first: without the device it gets nothing at all."""
    if kernel.op.measured_us:
        return count * kernel.op.measured_us
    plan = untuned_plan(kernel.op, kernel.target, kernel.key)
    return count * plan.default_us if plan.is_timed else math.inf


def _share(kernel: KernelJob, settings: MeasureSettings, runs_left: int) -> MeasureJob | None:
    wanted = settings.candidates if kernel.op.has_model else settings.custom_candidates
    if wanted > runs_left or _needed_runs(kernel, settings, wanted) > runs_left:
        fewer = range(min(wanted, runs_left), 0, -1)
        wanted = next((n for n in fewer if _needed_runs(kernel, settings, n) <= runs_left), 0)
    if not wanted:
        return None
    # Room for a longer confirmation, and for runs of the baseline after failures.
    spare = confirmation_runs(settings.repeats) + 1 + wanted // 3
    most_runs = min(runs_left, _needed_runs(kernel, settings, wanted) + spare)
    return MeasureJob(kernel, settings, wanted, most_runs)


def _needed_runs(kernel: KernelJob, settings: MeasureSettings, candidates: int) -> int:
    """One run of each candidate, the repeats of the finalists and the baseline, a confirmation."""
    finalists = candidates if kernel.op.has_model else min(candidates, CUSTOM_FINALISTS)
    repeats = settings.repeats
    return candidates + finalists * (repeats - 1) + repeats + confirmation_runs(repeats)


def _is_done(job: MeasureJob, made: set[tuple[str, str]], entries: EntryReader) -> bool:
    op, target = job.kernel.op, job.kernel.target
    plan = entries.stored(op, target, job.key)
    is_current = plan and plan.entry and plan.entry.baseline_key == baseline_key(op, target)
    return bool(is_current) and (job.key.hash, job.search_key) in made
