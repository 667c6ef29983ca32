"""A tune, from the pending work to the report."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilefwk.advice.ranking import advice_for
from tilefwk.kinds.record import Op
from tilefwk.plans.composite import Plan
from tilefwk.plans.results import DeviceUse, FlagStudy, Report, result_of
from tilefwk.serving.replay import report_of, served_plans
from tilefwk.storage.database import Database
from tilefwk.storage.runs import recorded_run, save_results
from tilefwk.storage.searches import read_searches
from tilefwk.tuning.pending import PendingWork
from tilefwk.tuning.run_record import input_record, report_record
from tilefwk.tuning.searching import search_and_store
from tilefwk.tuning.workers import Runner, run_here
from tilefwk.tuning.wrong_entries import retire_wrong_winners

Progress: TypeAlias = Callable[[int, int], None]
"""Told the kernels searched so far, and how many there are to search."""


def run_tune(
    pending: PendingWork,
    database: Database,
    runner: Runner = run_here,
    progress: Progress | None = None,
) -> Report:
    """Record the run, search against the model, measure, and report from what is stored."""
    workload, target, total = pending.workload, pending.target, pending.kernels_to_search
    if pending.is_cached and database.read_only:
        from tilefwk.tuning.measuring import device_use

        device = device_use(pending.measuring, database) if pending.measuring else None
        return _report(pending, _plans(pending, database), database, 0, device)

    def tell(already: int, kernels: int) -> None:
        if progress:
            progress(already + kernels, total)

    settings = pending.search.record | target.changed_settings()
    with recorded_run(database, "tune", workload.path, target.chip.name, settings, total) as run_id:
        evaluations = search_and_store(pending, database, runner, run_id, partial(tell, 0))
        device = None
        if pending.measuring:  # after all searches, so that none competes with it for the host
            from tilefwk.tuning.measuring import measure_kernels

            on_measured = partial(tell, len(pending.jobs))
            device = measure_kernels(pending.measuring, database, run_id, on_measured)
            retire_wrong_winners(database, pending.hashes, target)
        plans = _plans(pending, database)
        report = _report(pending, plans, database, evaluations, device)
        record = report_record(report, plans) | input_record(workload, target)
        with database.writing() as connection:
            save_results(connection, run_id, record)
    return report


def _plans(pending: PendingWork, database: Database) -> list[tuple[Op, Plan]]:
    """From the stored blobs, by the path that a replay takes, so that both give one answer."""
    entries = pending.entries if pending.is_cached and not pending.measuring else None
    return list(served_plans(pending.workload, pending.target, database, entries))


def _report(
    pending: PendingWork,
    plans: list[tuple[Op, Plan]],
    database: Database,
    evaluations: int,
    device: DeviceUse | None,
) -> Report:
    workload, tuned = pending.workload, {job.key.hash for job in pending.jobs}
    if device:
        tuned |= set(device.searched)
        evaluations += device.runs
    report = report_of(workload, plans, partial(result_of, tuned=tuned))
    timed = {index: plan for index, (_, plan) in enumerate(plans) if plan.is_timed}
    served = dict(zip(timed, zip(timed.values(), report.kernels, strict=True), strict=True))
    report = replace(report, advice=advice_for(workload, pending.target, served))
    study = None
    if job := pending.thresholds:
        records = {each.search_key: each for each in read_searches(database, job.hash)}
        study = FlagStudy(**records[job.search_key].summary)
    warnings = report.warnings + (device.warnings if device else ())
    return replace(
        report, evaluations=evaluations, flag_study=study, device=device, warnings=warnings
    )
