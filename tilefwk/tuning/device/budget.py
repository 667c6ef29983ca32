"""Sharing a budget of device runs among a workload's kernels, the costliest first.

A kernel is promised the most that it could need, and what it leaves goes to the next. A finished
kernel is charged what it once took, so the same command always means the same work.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.cache.key import FunctionKey, canonical_json, digest
from tilefwk.kinds.protocols import BankForm
from tilefwk.kinds.registry import template_for
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.keys import baseline_key, measured_key, measurements_hash
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import read_searches
from tilefwk.tuning.device.harness import harness_candidates, why_unreached
from tilefwk.tuning.device.loop import MOST_FINALISTS
from tilefwk.tuning.device.runs import counted_runs
from tilefwk.tuning.device.settings import MeasureSettings
from tilefwk.tuning.device.verdict import confirmation_runs
from tilefwk.tuning.kernel import KernelJob

_CHOSEN = ("seed", "sampler", "algo", "calibration", "repeats", "command", "check")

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
        """Holds all that makes this search on the device differ from another of the same kernel."""
        kernel, search = self.kernel, self.kernel.search
        proposer: dict[str, Any] = {"seed": search.seed, "seconds": search.seconds}
        if kernel.op.has_model:
            calibration = kernel.target.calibration
            constants = digest(canonical_json(calibration.values)) if calibration else ""
            proposer = kernel.settings | {"calibration": constants}
        return proposer | {
            "sampler": search.sampler_name,
            "candidates": self.candidates,
            "most_runs": self.most_runs,
            "repeats": self.measuring.repeats,
            "command": self.measuring.measure_digest,
            "check": self.measuring.check_digest,
        }

    @property
    def extra_candidates(self) -> int:
        """Counts those that make up for a misled start, as far as a confirmation still fits."""
        spare = self.most_runs - 1 - self.candidates - 2 * confirmation_runs(self.measuring.repeats)
        return max(0, min(self.measuring.extra_candidates, spare))

    @property
    def search_key(self) -> str:
        return digest(canonical_json(self.settings))

    def stored_runs(self, database: Database) -> list[Measurement]:
        return read_measurements(database, measurements_hash(self.kernel.op, self.kernel.target))


@dataclass(frozen=True)
class MeasurePlan:
    settings: MeasureSettings
    jobs: tuple[MeasureJob, ...]
    left_out: tuple[KernelJob, ...]  # in order; the budget does not reach them, or not yet
    runs_left: int  # that no job has been promised
    deadline: float = math.inf  # of time.monotonic; no kernel but the first starts after it
    unreached: dict[str, str] = field(default_factory=dict)  # kernel: why the harness leaves it

    @property
    def waiting(self) -> list[MeasureJob]:
        return list(filter(self.needs_device, self.jobs))

    def needs_device(self, job: MeasureJob) -> bool:
        """Tells whether it must run. A finished search's winner still has to pass the check."""
        return not job.is_done or self.settings.check is not None


def plan_measurements(
    kernels: Sequence[tuple[KernelJob, int]],
    settings: MeasureSettings,
    database: Database,
    entries: EntryReader,
) -> MeasurePlan:
    """Plans these kernels, which come with their counts, the costliest first."""
    if not kernels:
        log.warning("there is nothing to measure: pinned kernels are not tuned")
    ordered = [kernel for kernel, _ in sorted(kernels, key=lambda each: -_cost_us(*each))]
    return plan_in_order(ordered, settings, database, entries)


def plan_in_order(
    kernels: Sequence[KernelJob],
    settings: MeasureSettings,
    database: Database,
    entries: EntryReader,
) -> MeasurePlan:
    require_budget(settings)
    reasons = [
        (kernel, why_left_alone(kernel, settings) or _why_kept(kernel, settings, entries))
        for kernel in kernels
    ]
    reached = tuple(kernel for kernel, reason in reasons if not reason)
    unreached = {kernel.op.label: reason for kernel, reason in reasons if reason}
    plan = MeasurePlan(settings, (), reached, settings.budget, unreached=unreached)
    return extended(plan, database, entries, is_idle=True)


def why_left_alone(kernel: KernelJob, settings: MeasureSettings) -> str:
    """Says why the harness cannot run a kernel. A user's command is taken to run any."""
    return why_unreached(template_for(kernel.op, kernel.target)) if settings.installation else ""


def _why_kept(kernel: KernelJob, settings: MeasureSettings, entries: EntryReader) -> str:
    """Says why a winner stays: the harness cannot run it, and would store the default."""
    op, target = kernel.op, kernel.target
    held = settings.installation and entries.stored(op, target, measured_key(kernel.key, target))
    is_kept = held and held.apply not in ("none", "bank", "order")
    return "it keeps the winner that --measure found under this toolchain tag" if is_kept else ""


def require_budget(settings: MeasureSettings) -> None:
    canary = bool(settings.installation)
    least = 2 * settings.repeats + confirmation_runs(settings.repeats) + canary
    if settings.budget < least:
        problem = f"{settings.budget} runs cannot confirm any gain"
        raise InputError(problem, f"give at least {least}", "measure_budget")


def extended(
    plan: MeasurePlan, database: Database, entries: EntryReader | None = None, *, is_idle: bool
) -> MeasurePlan:
    """Adds the next kernels that fit. A share is cut only when no other job can give runs back."""
    jobs, runs_left, settings = [], plan.runs_left, plan.settings
    entries = entries or EntryReader(database)
    for kernel in plan.left_out:
        job = _share(kernel, settings, runs_left if is_idle else settings.budget)
        if job is None or job.most_runs > runs_left:
            break
        job = replace(job, is_done=_is_done(job, database, entries))
        is_idle &= not plan.needs_device(job)
        runs_left -= job.most_runs if plan.needs_device(job) else charged_runs(job, database)
        jobs.append(job)
    left_out = plan.left_out[len(jobs) :]
    return replace(plan, jobs=(*plan.jobs, *jobs), left_out=left_out, runs_left=runs_left)


def charged_runs(job: MeasureJob, database: Database) -> int:
    return min(job.most_runs, counted_runs(job.stored_runs(database)))


def _cost_us(kernel: KernelJob, count: int) -> float:
    """Returns its time in all. An unknown one is infinite: only the device can tune that kernel."""
    if kernel.op.measured_us:
        return count * kernel.op.measured_us
    plan = untuned_plan(kernel.op, kernel.target, kernel.key)
    return count * plan.default_us if plan.is_timed else math.inf


def _share(kernel: KernelJob, settings: MeasureSettings, runs_left: int) -> MeasureJob | None:
    wanted = settings.candidates if kernel.op.has_model else settings.custom_candidates
    canary, repeats = 0, settings.repeats
    if settings.installation:
        template = template_for(kernel.op, kernel.target)
        wanted, canary = harness_candidates(template, wanted), isinstance(template, BankForm)
        if not wanted:  # it is timed as it is
            return MeasureJob(kernel, settings, 0, repeats) if repeats <= runs_left else None
    room = runs_left - canary
    if wanted > room or _needed_runs(kernel, settings, wanted) > room:
        fewer = range(min(wanted, room), 0, -1)
        wanted = next((n for n in fewer if _needed_runs(kernel, settings, n) <= room), 0)
    if not wanted:
        return None
    # Room for a longer confirmation, and for runs of the baseline after failures.
    spare = confirmation_runs(repeats) + 1 + wanted // 3 + canary
    most_runs = min(runs_left, _needed_runs(kernel, settings, wanted) + spare)
    return MeasureJob(kernel, settings, wanted, most_runs)


def _needed_runs(kernel: KernelJob, settings: MeasureSettings, candidates: int) -> int:
    """Counts a run of each candidate, the repeats of the best and the baseline, a comparison."""
    finalists = candidates if kernel.op.has_model else min(candidates, MOST_FINALISTS)
    repeats = settings.repeats
    return candidates + finalists * (repeats - 1) + repeats + confirmation_runs(repeats)


def _is_done(job: MeasureJob, database: Database, entries: EntryReader) -> bool:
    op, target = job.kernel.op, job.kernel.target
    plan = None if job.measuring.retry_failed else entries.stored(op, target, job.key)
    if not (plan and plan.entry and plan.entry.baseline_key == baseline_key(op, target)):
        return False
    return any(_covers(each, job.settings) for each in read_searches(database, job.key.hash))


def _covers(made: SearchRecord, wanted: dict[str, Any]) -> bool:
    """Tells whether an earlier search did all that is wanted.

    Only the user's own choices are compared, so a release with another default costs no run.
    """
    had, most_runs = made.settings, made.settings.get("most_runs", 0)
    return bool(
        all(had.get(name) == wanted.get(name) for name in _CHOSEN)
        and had.get("candidates", 0) >= wanted["candidates"]
        and (most_runs >= wanted["most_runs"] or made.evaluations < most_runs)
    )
