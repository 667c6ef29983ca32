"""A tune, from the pending work to the report."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilefwk.report.advice.ranking import advice_for
from tilefwk.report.run_record import input_record, report_record
from tilefwk.serving.plans.composite import Plan
from tilefwk.serving.plans.results import DeviceUse, FlagStudy, Report
from tilefwk.serving.replay import served_plans
from tilefwk.serving.reporting import report_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_miscopied, remove_entries
from tilefwk.storage.runs import add_progress, recorded_run, save_results
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import read_searches, save_searches
from tilefwk.tuning.kernel import KernelJob, Outcome, tune_batch
from tilefwk.tuning.pending import PendingWork
from tilefwk.tuning.thresholds import study_thresholds
from tilefwk.tuning.workers import Runner, Work, run_here
from tilefwk.upkeep.composites import store_graphs
from tilefwk.upkeep.states import record_time_sources
from tilefwk.upkeep.wrong_entries import retire_wrong_winners

# A Prefect task costs about as much as a small search, and Ctrl-C loses the batches under way.
_LARGEST_BATCH = 24
_LEAST_BATCHES = 16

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
        from tilefwk.tuning.device.dispatch import device_use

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
            from tilefwk.tuning.device.dispatch import measure_kernels

            on_measured = partial(tell, len(pending.jobs))
            device = measure_kernels(pending.measuring, database, run_id, on_measured)
            retire_wrong_winners(database, pending.hashes, target)
        plans = _plans(pending, database)
        report = _report(pending, plans, database, evaluations, device)
        record = report_record(report) | input_record(workload, target)
        with database.writing() as connection:
            save_results(connection, run_id, record)
    return report


def search_and_store(
    pending: PendingWork,
    database: Database,
    runner: Runner,
    run_id: int,
    on_searched: Callable[[int], None] = lambda kernels: None,
) -> int:
    """Run the searches in batches, store each result as it arrives, and count the evaluations."""
    record_time_sources(database, pending.target, measures=bool(pending.measuring))
    _clear_damage(pending, database)
    searched = evaluations = 0
    for result in runner(list(_pieces(pending))):
        is_study = isinstance(result, SearchRecord)
        outcomes: Sequence[Outcome] = () if is_study else result
        records = [result] if is_study else [outcome.search for outcome in outcomes]
        spent = sum(record.evaluations for record in records)
        with database.writing() as connection:
            keep_better(connection, [outcome.entry for outcome in outcomes])
            save_searches(connection, records)
            add_progress(connection, run_id, len(outcomes), spent)
        searched, evaluations = searched + len(outcomes), evaluations + spent
        on_searched(searched)
    retire_wrong_winners(database, pending.hashes, pending.target)
    # All kernels, since a run that was killed may have stored some and not their callers.
    store_graphs(database, pending.workload.ops, pending.target, pending.hashes)
    return evaluations


def _clear_damage(pending: PendingWork, database: Database) -> None:
    miscopied = read_miscopied(database, pending.hashes)
    if pending.damaged or miscopied:
        with database.writing() as connection:
            keep_better(connection, miscopied)
            remove_entries(connection, pending.damaged)


def _pieces(pending: PendingWork) -> Iterator[tuple[str, Work]]:
    """The threshold study goes second: it is long, and the first results should come quickly."""
    later_kinds = Counter(job.op.kind for job in pending.jobs)
    for index, batch in enumerate(list(_batches(pending.jobs)) or [()]):
        if batch:
            more = f" and {len(batch) - 1} more" if batch[1:] else ""
            later_kinds = later_kinds - Counter(job.op.kind for job in batch)
            yield batch[0].op.label + more, partial(tune_batch, batch, later_kinds)
        if index == 0 and pending.thresholds and not pending.thresholds_are_cached:
            yield "AutoFuse thresholds", partial(study_thresholds, pending.thresholds)


def _batches(jobs: Sequence[KernelJob]) -> Iterator[Sequence[KernelJob]]:
    size = max(1, min(_LARGEST_BATCH, len(jobs) // _LEAST_BATCHES))
    return (jobs[start : start + size] for start in range(0, len(jobs), size))


def _plans(pending: PendingWork, database: Database) -> list[Plan]:
    """Read the plans by the path that a replay takes, so that both give one answer."""
    entries = pending.entries if pending.is_cached and not pending.measuring else None
    return served_plans(pending.workload, pending.target, database, entries)


def _report(
    pending: PendingWork,
    plans: list[Plan],
    database: Database,
    evaluations: int,
    device: DeviceUse | None,
) -> Report:
    workload, tuned = pending.workload, {job.key.hash for job in pending.jobs}
    if device:
        tuned |= set(device.searched)
        evaluations += device.runs
    report = report_of(workload, plans, tuned)
    timed = {index: plan for index, plan in enumerate(plans) if plan.is_timed}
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
