"""The step of a tune that runs on the device. It stays in the process that owns the store."""

import logging
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

from tilefwk.base.errors import located
from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.custom import CustomTemplate
from tilefwk.kinds.registry import require_model, template_for
from tilefwk.kinds.template import Template
from tilefwk.measure.confirmation import Verdict, confirm_winner
from tilefwk.measure.device import Device
from tilefwk.measure.runner import SCREENING, KernelRunner, NoBaselineError, OutOfRunsError
from tilefwk.plans.kernel import KernelPlan, check_launch, plan_of
from tilefwk.plans.keys import measurements_hash
from tilefwk.plans.results import DeviceUse, Failure
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.space import Tiling
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better
from tilefwk.storage.measurements import read_measurements
from tilefwk.storage.runs import add_progress
from tilefwk.storage.searches import SearchRecord, save_searches
from tilefwk.tuning.finalists import modelled_finalists, searched_finalists, tiling_of
from tilefwk.tuning.kernel import Outcome
from tilefwk.tuning.measure_plan import MeasureJob, MeasurePlan

_OVER_BUDGET = "the budget of device runs does not reach this far; raise --measure-budget"

log = logging.getLogger(__name__)


def measure_kernels(
    plan: MeasurePlan, database: Database, run_id: int, on_done: Callable[[int], None]
) -> DeviceUse:
    device, unmeasured = Device(plan.settings), {}
    for done, job in enumerate(plan.waiting, 1):
        label, runs_before, outcomes = job.kernel.op.label, device.runs, []
        try:
            with located(place=label):
                outcomes.append(_measure_kernel(job, device, database))
        except OutOfRunsError:
            unmeasured[label] = _OVER_BUDGET
        except NoBaselineError as failure:
            unmeasured[label] = f"its baseline failed ({failure}); tune again to retry it"
            log.warning("%s is not measured: %s", label, unmeasured[label])
        with database.writing() as connection:
            # The contest has included the stored winner; times of different days do not compare.
            keep_better(connection, [each.entry for each in outcomes], replace=True)
            save_searches(connection, [each.search for each in outcomes])
            add_progress(connection, run_id, 1, device.runs - runs_before)
        on_done(done)
    return device_use(plan, database, device.runs, unmeasured)


def device_use(
    plan: MeasurePlan, database: Database, runs: int = 0, unmeasured: dict[str, str] | None = None
) -> DeviceUse:
    """Failures of earlier runs are listed too: a tiling never vanishes without its reason."""
    kernels = {measurements_hash(j.kernel.op, j.kernel.target): j.kernel.op for j in plan.jobs}
    failures = tuple(
        Failure(op.label, each.tiling, each.failure)
        for stored_under, op in kernels.items()
        for each in read_measurements(database, stored_under)
        if each.failure
    )
    reasons = (unmeasured or {}) | dict.fromkeys(plan.left_out, _OVER_BUDGET)
    return DeviceUse(runs, plan.settings.budget, failures, reasons)


def _measure_kernel(job: MeasureJob, device: Device, database: Database) -> Outcome:
    op, target, runs_before = job.kernel.op, job.kernel.target, device.runs
    template, entries = template_for(op, target), EntryReader(database)
    runner = KernelRunner(
        template,
        device,
        database,
        stored_under=measurements_hash(op, target),
        asked_by=digest(canonical_json([job.key.hash, job.kernel.search.seed])),
        most_runs=job.most_runs,
    )
    if isinstance(template, CustomTemplate):
        baseline = runner.start_with(template.baselines)
        finalists, rejections = searched_finalists(job, template, runner, baseline)
    else:
        baseline = runner.start_with([template.default_tiling()])
        favourite = _tiling(template, entries.stored(op, target, job.kernel.key))
        finalists, rejections = modelled_finalists(job, require_model(template), runner, favourite)
    holder = _tiling(template, entries.stored(op, target, job.key))
    verdict = confirm_winner(runner, baseline, finalists, holder, job.measuring.repeats)
    winner = plan_of(template, job.key, verdict.winner, "tuned")
    check_launch(template, winner.launch)
    summary = {"rejections": rejections} | _summary(runner, finalists, verdict)
    runs = device.runs - runs_before
    entry = winner.to_entry(target, verdict.time_us, verdict.baseline_us)
    if baseline != template.default_tiling():
        entry = replace(entry, stand_in=template.describe(baseline))
    return Outcome(
        entry,
        SearchRecord(job.key.hash, job.search_key, job.settings, runs, summary, _trials(runner)),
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
