"""Carrying out an pending: search, store each result as it arrives, and report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilefwk.plans.results import DeviceUse, FlagStudy, Report, result_of
from tilefwk.serving.replay import report_of, served_plans
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_miscopied, remove_entries
from tilefwk.storage.runs import add_progress, recorded_run, save_results
from tilefwk.storage.searches import SearchRecord, read_searches, save_searches
from tilefwk.tuning.composites import store_graphs
from tilefwk.tuning.kernel import KernelJob, Outcome, tune_batch
from tilefwk.tuning.pending import PendingWork
from tilefwk.tuning.recording import record_time_sources
from tilefwk.tuning.thresholds import study_thresholds
from tilefwk.tuning.workers import Runner, Work, run_here
from tilefwk.tuning.wrong_entries import retire_wrong_winners

Progress: TypeAlias = Callable[[int, int], None]
"""Told the kernels searched so far, and how many there are to search."""

# A Prefect task costs about as much as a small search, and Ctrl-C loses the batches under way.
_LARGEST_BATCH = 12
_LEAST_BATCHES = 16


def run_tune(
    pending: PendingWork,
    database: Database,
    runner: Runner = run_here,
    progress: Progress | None = None,
) -> Report:
    if pending.is_cached and database.read_only:
        from tilefwk.tuning.measuring import device_use

        device = device_use(pending.measuring, database) if pending.measuring else None
        return _report(pending, database, 0, device)
    progress = progress or _tell_nobody
    workload, target = pending.workload, pending.target
    settings = pending.search.record | target.changed_settings()
    with recorded_run(
        database, "tune", workload.path, target.chip.name, settings, pending.kernels_to_search
    ) as run_id:
        evaluations = search_and_store(pending, database, runner, run_id, progress)
        device = _measure(pending, database, progress, run_id)
        report = _report(pending, database, evaluations, device)
        with database.writing() as connection:
            save_results(connection, run_id, report.to_json())
    return report


def search_and_store(
    pending: PendingWork,
    database: Database,
    runner: Runner,
    run_id: int,
    progress: Progress | None = None,
) -> int:
    """The work of a run that is already recorded. Gives the evaluations made."""
    record_time_sources(database, pending.target, measures=bool(pending.measuring))
    evaluations = _search(pending, database, runner, progress or _tell_nobody, run_id)
    retire_wrong_winners(database, pending.hashes, pending.target)
    # All kernels, since a run that was killed may have stored some and not their callers.
    store_graphs(database, pending.workload.ops, pending.target, pending.hashes)
    return evaluations


def _tell_nobody(done: int, total: int) -> None:
    pass


def _search(
    pending: PendingWork, database: Database, runner: Runner, progress: Progress, run_id: int
) -> int:
    miscopied = read_miscopied(database, pending.hashes)
    if pending.damaged or miscopied:
        with database.writing() as connection:
            keep_better(connection, miscopied)
            remove_entries(connection, pending.damaged)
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
        progress(searched, pending.kernels_to_search)
    return evaluations


def _measure(
    pending: PendingWork, database: Database, progress: Progress, run_id: int
) -> DeviceUse | None:
    """After all searches, so that none of them competes with a measurement for the host."""

    def on_done(kernels: int) -> None:
        progress(len(pending.jobs) + kernels, pending.kernels_to_search)

    if not pending.measuring:
        return None
    from tilefwk.tuning.measuring import measure_kernels

    device = measure_kernels(pending.measuring, database, run_id, on_done)
    retire_wrong_winners(database, pending.hashes, pending.target)
    return device


def _pieces(pending: PendingWork) -> Iterator[tuple[str, Work]]:
    """The threshold study goes second: it is long, and the first results should come quickly."""
    for index, batch in enumerate(list(_batches(pending.jobs)) or [()]):
        if batch:
            more = f" and {len(batch) - 1} more" if batch[1:] else ""
            yield batch[0].op.label + more, partial(tune_batch, batch)
        if index == 0 and pending.thresholds and not pending.thresholds_are_cached:
            yield "AutoFuse thresholds", partial(study_thresholds, pending.thresholds)


def _batches(jobs: Sequence[KernelJob]) -> Iterator[Sequence[KernelJob]]:
    size = max(1, min(_LARGEST_BATCH, len(jobs) // _LEAST_BATCHES))
    return (jobs[start : start + size] for start in range(0, len(jobs), size))


def _report(
    pending: PendingWork, database: Database, evaluations: int, device: DeviceUse | None
) -> Report:
    """From the stored blobs, by the path that a replay takes, so that both give one answer."""
    workload, tuned = pending.workload, {job.key.hash for job in pending.jobs}
    if device:
        tuned |= set(device.searched)
        evaluations += device.runs
    is_unchanged = pending.is_cached and not pending.measuring
    plans = served_plans(
        workload, pending.target, database, pending.entries if is_unchanged else None
    )
    report = report_of(workload, plans, partial(result_of, tuned=tuned))
    study = None
    if job := pending.thresholds:
        records = {each.search_key: each for each in read_searches(database, job.hash)}
        study = FlagStudy(**records[job.search_key].summary)
    warnings = report.warnings + (device.warnings if device else ())
    return replace(
        report, evaluations=evaluations, flag_study=study, device=device, warnings=warnings
    )
