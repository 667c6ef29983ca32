"""Carrying out an agenda: search, store each result as it arrives, and report."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TypeAlias

from tilefwk.serving.replay import report_of, result_of, served_plans
from tilefwk.serving.results import DeviceUse, FlagStudy, Report
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_miscopied, remove_entries
from tilefwk.storage.runs import add_progress, recorded_run, save_results
from tilefwk.storage.searches import SearchRecord, read_searches, save_searches
from tilefwk.tuning.agenda import Agenda
from tilefwk.tuning.graphs import store_graphs
from tilefwk.tuning.kernel import KernelJob, Outcome, tune_batch
from tilefwk.tuning.thresholds import study_thresholds
from tilefwk.tuning.workers import Runner, Work, run_here

Progress: TypeAlias = Callable[[int, int], None]
"""Told the kernels searched so far, and how many there are to search."""

# A Prefect task costs about as much as a small search, and Ctrl-C loses the batches under way.
_LARGEST_BATCH = 12
_LEAST_BATCHES = 16


def carry_out(
    agenda: Agenda,
    database: Database,
    runner: Runner = run_here,
    progress: Progress | None = None,
) -> Report:
    if agenda.is_cached and database.read_only:
        from tilefwk.tuning.measuring import device_use

        device = device_use(agenda.measuring, database) if agenda.measuring else None
        return _report(agenda, database, 0, device)
    progress = progress or _tell_nobody
    workload, target = agenda.workload, agenda.target
    settings = asdict(agenda.search) | target.changed_settings()
    with recorded_run(
        database, "tune", workload.path, target.chip.name, settings, agenda.kernels_to_search
    ) as run_id:
        evaluations = search_and_store(agenda, database, runner, run_id, progress)
        device = _measure(agenda, database, progress, run_id)
        report = _report(agenda, database, evaluations, device)
        with database.writing() as connection:
            save_results(connection, run_id, report.to_json())
    return report


def search_and_store(
    agenda: Agenda,
    database: Database,
    runner: Runner,
    run_id: int,
    progress: Progress | None = None,
) -> int:
    """The work of a run that is already recorded. Gives the evaluations made."""
    evaluations = _search(agenda, database, runner, progress or _tell_nobody, run_id)
    # All kernels, since a run that was killed may have stored some and not their callers.
    store_graphs(database, agenda.workload.ops, agenda.target, agenda.hashes)
    return evaluations


def _tell_nobody(done: int, total: int) -> None:
    pass


def _search(
    agenda: Agenda, database: Database, runner: Runner, progress: Progress, run_id: int
) -> int:
    miscopied = read_miscopied(database, agenda.hashes)
    if agenda.damaged or miscopied:
        with database.writing() as connection:
            keep_better(connection, miscopied)
            remove_entries(connection, agenda.damaged)
    searched = evaluations = 0
    for result in runner(list(_pieces(agenda))):
        is_study = isinstance(result, SearchRecord)
        outcomes: Sequence[Outcome] = () if is_study else result
        records = [result] if is_study else [outcome.search for outcome in outcomes]
        spent = sum(record.evaluations for record in records)
        with database.writing() as connection:
            keep_better(connection, [outcome.entry for outcome in outcomes])
            save_searches(connection, records)
            add_progress(connection, run_id, len(outcomes), spent)
        searched, evaluations = searched + len(outcomes), evaluations + spent
        progress(searched, agenda.kernels_to_search)
    return evaluations


def _measure(
    agenda: Agenda, database: Database, progress: Progress, run_id: int
) -> DeviceUse | None:
    """After all searches, so that none of them competes with a measurement for the host."""

    def on_done(kernels: int) -> None:
        progress(len(agenda.jobs) + kernels, agenda.kernels_to_search)

    if not agenda.measuring:
        return None
    from tilefwk.tuning.measuring import measure_kernels

    return measure_kernels(agenda.measuring, database, run_id, on_done)


def _pieces(agenda: Agenda) -> Iterator[tuple[str, Work]]:
    """The threshold study goes second: it is long, and the first results should come quickly."""
    for index, batch in enumerate(list(_batches(agenda.jobs)) or [()]):
        if batch:
            more = f" and {len(batch) - 1} more" if batch[1:] else ""
            yield batch[0].op.label + more, partial(tune_batch, batch)
        if index == 0 and agenda.thresholds and not agenda.thresholds_are_cached:
            yield "AutoFuse thresholds", partial(study_thresholds, agenda.thresholds)


def _batches(jobs: Sequence[KernelJob]) -> Iterator[Sequence[KernelJob]]:
    size = max(1, min(_LARGEST_BATCH, len(jobs) // _LEAST_BATCHES))
    return (jobs[start : start + size] for start in range(0, len(jobs), size))


def _report(
    agenda: Agenda, database: Database, evaluations: int, device: DeviceUse | None
) -> Report:
    """From the stored blobs, by the path that a replay takes, so that both give one answer."""
    workload, tuned = agenda.workload, {job.key.hash for job in agenda.jobs}
    if agenda.measuring and device:
        tuned |= {job.key.hash for job in agenda.measuring.waiting if device.runs}
        evaluations += device.runs
    is_unchanged = agenda.is_cached and not agenda.measuring
    plans = served_plans(workload, agenda.target, database, agenda.shelf if is_unchanged else None)
    report = report_of(workload, plans, partial(result_of, tuned=tuned))
    study = None
    if job := agenda.thresholds:
        records = {each.search_key: each for each in read_searches(database, job.hash)}
        study = FlagStudy(**records[job.search_key].summary)
    return replace(report, evaluations=evaluations, flag_study=study, device=device)
