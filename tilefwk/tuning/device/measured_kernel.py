"""One kernel's turn on one device: its baseline, its finalists, and a confirmed, checked winner."""

from dataclasses import replace
from statistics import median
from typing import Any

from tilefwk.cache.key import FunctionKey, canonical_json, digest
from tilefwk.kinds.pinning import tiling_of
from tilefwk.kinds.protocols import BankForm, Modelled, UserSpace
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Template
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.kernel import KernelPlan, check_launch, plan_of
from tilefwk.serving.plans.keys import measured_key, measurements_hash
from tilefwk.space import Tiling
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, remove_entries
from tilefwk.storage.searches import SearchRecord, read_searches, save_searches
from tilefwk.tuning.device.canary import bank_is_unread
from tilefwk.tuning.device.confirmation import Verdict, confirm_winner
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.finalists import Finalists, modelled_finalists
from tilefwk.tuning.device.installation import STAND_IN_NOTE
from tilefwk.tuning.device.measure_plan import MeasureJob
from tilefwk.tuning.device.measured_search import searched_finalists
from tilefwk.tuning.device.other_shapes import other_shapes
from tilefwk.tuning.device.replies import WRONG_RESULT
from tilefwk.tuning.device.runner import SCREENING, KernelRunner, OutOfRunsError
from tilefwk.tuning.kernel import KernelJob

_AS_IT_IS = "The stock operator was timed as it is: torch cannot set its tiling."


def measure_kernel(job: MeasureJob, device: Device, database: Database, most_runs: int) -> bool:
    """Stores its winner. False if a finished search's winner only had to pass the check again.

    Raises OutOfRunsError or NoBaselineError if there is no winner to store.
    """
    op, target, runs_before = job.kernel.op, job.kernel.target, device.runs
    entries = EntryReader(database)
    held = entries.stored(op, target, job.key)
    if held and job.is_done:
        runner = _runner(job.kernel, held.template, device, database, most_runs)
        runner.start_with(_baselines(held.template))
        if _keeps_its_entry(job.kernel, held.values, runner, database):
            return False
        held = None
    template = template_for(op, target)
    runner = _runner(job.kernel, template, device, database, most_runs - device.runs + runs_before)
    runner.leave_other_devices()
    baseline, holder = runner.start_with(_baselines(template)), _tiling(template, held)
    if holder is not None:
        _keeps_its_entry(job.kernel, holder, runner, database)
    shapes, installation = other_shapes(job, template, database), job.measuring.installation
    is_unread = installation and isinstance(template, BankForm) and bank_is_unread(runner, template)
    while True:
        overturned = runner.overturned
        if is_unread or not job.candidates:
            found, holder = Finalists([], {}, 1 if is_unread else job.measuring.repeats), None
        elif isinstance(template, Modelled):
            favourite = _tiling(template, entries.stored(op, target, job.kernel.key))
            found = modelled_finalists(job, template, runner, favourite, shapes)
        else:
            may_stop_early = not _asks_for_more(job, database)
            found = searched_finalists(job, template, runner, baseline, shapes, may_stop_early)
        repeats = job.measuring.repeats
        verdict = confirm_winner(runner, baseline, found.tilings, holder, repeats, found.screenings)
        if runner.passes_check(verdict.winner) and runner.overturned == overturned:
            break
    runs, summary = device.runs - runs_before, {"rejections": found.rejections}
    search = SearchRecord(job.key.hash, job.search_key, job.settings, runs, summary)
    notes = [_AS_IT_IS] * (not job.candidates)
    notes += [STAND_IN_NOTE] * bool(installation and not installation.is_npu)
    store_winner(database, job.key, target, runner, found.tilings, verdict, search, " ".join(notes))
    return True


def store_winner(
    database: Database,
    key: FunctionKey,
    target: Target,
    runner: KernelRunner,
    finalists: list[Tiling],
    verdict: Verdict,
    search: SearchRecord,
    note: str = "",
) -> None:
    """The measured entry, and the record of its search, to which the runner's results are added."""
    template = runner.template
    winner = plan_of(template, key, verdict.winner, "tuned")
    check_launch(template, winner.launch)
    entry = replace(winner.to_entry(target, verdict.time_us, verdict.baseline_us), note=note)
    if verdict.baseline != template.default_tiling():
        entry = replace(entry, stand_in=template.describe(verdict.baseline))
    summary = search.summary | _summary(runner, finalists, verdict)
    with database.writing() as connection:
        # The confirmation has included the stored winner; times of different days do not compare.
        keep_better(connection, [entry], replace=True)
        save_searches(connection, [replace(search, summary=summary, trials=_trials(runner))])


def check_served(kernel: KernelJob, device: Device, database: Database, most_runs: int) -> str:
    """For a kernel that this tune has no winner for. Gives what is amiss with its served tiling."""
    template = template_for(kernel.op, kernel.target)
    runner, rejected = _runner(kernel, template, device, database, most_runs), set()
    while True:
        plan = serve(kernel.op, kernel.target, EntryReader(database), kernel.key)
        assert isinstance(plan, KernelPlan)
        tiling = plan.values
        if plan.is_default or tiling in rejected:
            return f"gave a {WRONG_RESULT}" if runner.is_wrong(tiling) else ""
        try:
            if runner.passes_check(tiling):
                return ""
        except OutOfRunsError:
            return "is not checked, as the budget is spent; raise --measure-budget"
        if not runner.is_wrong(tiling):  # and no baseline tells whether the tiling is to blame
            reason = runner.measurement(tiling).failure
            runner.clear_failure(tiling)
            return f"is not checked, as its run failed ({reason})"
        rejected.add(tiling)
        _remove_measured_entry(kernel, database)


def _baselines(template: Template[Any]) -> list[Tiling]:
    return template.baselines if isinstance(template, UserSpace) else [template.default_tiling()]


def _asks_for_more(job: MeasureJob, database: Database) -> bool:
    """The user names a sampler, or more candidates than this kernel's last search had."""
    had = [each.settings.get("candidates", 0) for each in read_searches(database, job.key.hash)]
    return bool(job.kernel.search.sampler_name) or job.candidates > max(had, default=job.candidates)


def _keeps_its_entry(
    kernel: KernelJob, holder: Tiling, runner: KernelRunner, database: Database
) -> bool:
    """A wrong winner goes at once, since the tune may end before it has found another."""
    try:
        return runner.passes_check(holder)
    finally:
        if runner.is_wrong(holder):
            _remove_measured_entry(kernel, database)


def _remove_measured_entry(kernel: KernelJob, database: Database) -> None:
    with database.writing() as connection:
        remove_entries(connection, [measured_key(kernel.key, kernel.target).hash])


def _runner(
    kernel: KernelJob, template: Template[Any], device: Device, database: Database, most_runs: int
) -> KernelRunner:
    search = [measured_key(kernel.key, kernel.target).hash, kernel.search.seed]
    if sampler := kernel.search.sampler_name:  # another's runs are free, and spend none of its own
        search.append(sampler)
    return KernelRunner(
        template,
        device,
        database,
        stored_under=measurements_hash(kernel.op, kernel.target),
        asked_by=digest(canonical_json(search)),
        most_runs=most_runs,
        seed=kernel.search.seed,
    )


def _tiling(template: Template[Any], plan: KernelPlan | None) -> Tiling | None:
    return tiling_of(template, plan.tiling) if plan else None


def _summary(runner: KernelRunner, finalists: list[Tiling], verdict: Verdict) -> dict[str, Any]:
    screened = [
        {"tiling": runner.measurement(tiling).tiling, "time_us": median(samples_us)}
        for tiling in finalists
        if (samples_us := runner.samples_us(tiling, SCREENING)) and not runner.has_failed(tiling)
    ]
    return {"finalists": screened, "noise": verdict.noise}


def _trials(runner: KernelRunner) -> list[dict[str, Any]]:
    return [
        {
            "number": number,
            "tiling": each.tiling,
            "time_us": None if each.failure else median(each.samples_us),
            "origin": "device",
        }
        for number, each in enumerate((m for m in runner.measurements if m.has_run), 1)
    ]
