"""One kernel of a tune on one device: its stored winner, its candidates, and its new winner."""

from typing import Any

from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.pinning import tiling_of
from tilefwk.kinds.protocols import BankForm, Modelled, UserSpace
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.template import Template
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.keys import measured_key, measurements_hash
from tilefwk.space import Tiling
from tilefwk.storage.database import Database
from tilefwk.storage.entries import remove_entries
from tilefwk.storage.measurements import WRONG_RESULT
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import read_searches
from tilefwk.tuning.device.budget import MeasureJob
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.harness import HarnessRunner, bank_is_unread
from tilefwk.tuning.device.installation import STAND_IN_NOTE
from tilefwk.tuning.device.loop import Finalists, find_winner, store_winner
from tilefwk.tuning.device.model_candidates import modelled_finalists
from tilefwk.tuning.device.other_shapes import other_shapes
from tilefwk.tuning.device.program import ProgramRunner
from tilefwk.tuning.device.runs import OutOfRunsError, Runs
from tilefwk.tuning.device.searched_candidates import searched_finalists
from tilefwk.tuning.device.settings import MeasureSettings
from tilefwk.tuning.kernel import KernelJob

_AS_IT_IS = "The stock operator was timed as it is: torch cannot set its tiling."


def measure_kernel(job: MeasureJob, device: Device, database: Database, most_runs: int) -> bool:
    """Stores its winner. Gives False if a finished search's winner only had to pass the check.

    Raises OutOfRunsError or NoBaselineError if there is no winner to store.
    """
    kernel, settings, runs_before = job.kernel, job.measuring, device.runs
    op, target, installation = kernel.op, kernel.target, settings.installation
    template, entries = template_for(op, target), EntryReader(database)
    holder = _tiling(template, entries.stored(op, target, job.key))
    runs = _runs_of(kernel, settings, device, database, most_runs)
    if holder is not None and job.is_done:
        runs.start_with(_baselines(template))
        if _keeps_its_entry(kernel, holder, runs, database):
            return False
        most_runs -= device.runs - runs_before
        holder, runs = None, _runs_of(kernel, settings, device, database, most_runs)
    runs.leave_other_devices()
    runs.start_with(_baselines(template))
    if holder is not None:
        _keeps_its_entry(kernel, holder, runs, database)
    shapes = other_shapes(job, template, database)
    is_unread = installation and isinstance(template, BankForm) and bank_is_unread(runs, template)
    has_rivals = job.candidates and not is_unread

    def candidates(baseline: Tiling) -> Finalists:
        if not has_rivals:
            return Finalists([], 1 if is_unread else None)
        if isinstance(template, Modelled):
            favourite = _tiling(template, entries.stored(op, target, kernel.key))
            return modelled_finalists(job, template, runs, favourite, shapes)
        may_stop_early = not _asks_for_more(job, database)
        return searched_finalists(job, template, runs, baseline, shapes, may_stop_early)

    holder = holder if has_rivals else None
    while True:
        outcome = find_winner(
            runs, _baselines(template), candidates, holder=holder, repeats=settings.repeats
        )
        tiling = outcome.winner.tiling
        if not outcome.winner.is_faster or runs.measurement(tiling).checked_by:
            break
        fields, launch = template.describe(tiling), template.launch(tiling)
        if not (reason := DeviceFindings(database).reason(op, target, fields, launch, False)):
            break
        runs.condemn(tiling, f"{reason} under another tag or state of L2, and no check ran here")
    search = SearchRecord(job.key.hash, job.search_key, job.settings, device.runs - runs_before, {})
    notes = [_AS_IT_IS] * (not job.candidates)
    notes += [STAND_IN_NOTE] * bool(installation and not installation.is_npu)
    store_winner(database, job.key, target, runs, outcome, search, " ".join(notes))
    return True


def check_served(
    kernel: KernelJob, settings: MeasureSettings, device: Device, database: Database, most_runs: int
) -> str:
    """Checks the tiling that a kernel without a winner is served, and says what is amiss."""
    runs, rejected = _runs_of(kernel, settings, device, database, most_runs), set()
    while True:
        plan = serve(kernel.op, kernel.target, EntryReader(database), kernel.key)
        assert isinstance(plan, KernelPlan)
        tiling = plan.values
        if plan.is_default or tiling in rejected:
            return f"gave a {WRONG_RESULT}" if runs.is_wrong(tiling) else ""
        try:
            if runs.passes_check(tiling):
                return ""
        except OutOfRunsError:
            return "is not checked, as the budget is spent; raise --measure-budget"
        if not runs.is_wrong(tiling):  # and no baseline tells whether the tiling is to blame
            reason = runs.measurement(tiling).failure
            runs.clear_failure(tiling)
            return f"is not checked, as its run failed ({reason})"
        rejected.add(tiling)
        _remove_measured_entry(kernel, database)


def _baselines(template: Template[Any]) -> list[Tiling]:
    return template.baselines if isinstance(template, UserSpace) else [template.default_tiling()]


def _asks_for_more(job: MeasureJob, database: Database) -> bool:
    """Tells whether the user names a sampler, or more candidates than the last search had."""
    had = [each.settings.get("candidates", 0) for each in read_searches(database, job.key.hash)]
    return bool(job.kernel.search.sampler_name) or job.candidates > max(had, default=job.candidates)


def _keeps_its_entry(kernel: KernelJob, holder: Tiling, runs: Runs, database: Database) -> bool:
    """Checks the stored winner. A wrong one goes at once, as the tune may end without another."""
    try:
        return runs.passes_check(holder)
    finally:
        if runs.is_wrong(holder):
            _remove_measured_entry(kernel, database)


def _remove_measured_entry(kernel: KernelJob, database: Database) -> None:
    with database.writing() as connection:
        remove_entries(connection, [measured_key(kernel.key, kernel.target).hash])


def _runs_of(
    kernel: KernelJob, settings: MeasureSettings, device: Device, database: Database, most_runs: int
) -> Runs:
    search = [measured_key(kernel.key, kernel.target).hash, kernel.search.seed]
    if sampler := kernel.search.sampler_name:  # another's runs are free, and spend none of its own
        search.append(sampler)
    runner_type = HarnessRunner if settings.installation else ProgramRunner
    return Runs(
        runner_type(template_for(kernel.op, kernel.target), settings),
        device,
        database,
        stored_under=measurements_hash(kernel.op, kernel.target),
        asked_by=digest(canonical_json(search)),
        most_runs=most_runs,
        seed=kernel.search.seed,
        retry_failed=settings.retry_failed,
    )


def _tiling(template: Template[Any], plan: KernelPlan | None) -> Tiling | None:
    return tiling_of(template, plan.tiling) if plan else None
