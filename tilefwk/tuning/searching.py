"""A tune's simulated searches: dealt out in batches, with each result stored as it arrives."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_miscopied, remove_entries
from tilefwk.storage.runs import add_progress
from tilefwk.storage.searches import SearchRecord, save_searches
from tilefwk.tuning.composites import store_graphs
from tilefwk.tuning.kernel import KernelJob, Outcome, tune_batch
from tilefwk.tuning.pending import PendingWork
from tilefwk.tuning.recording import record_time_sources
from tilefwk.tuning.thresholds import study_thresholds
from tilefwk.tuning.workers import Runner, Work
from tilefwk.tuning.wrong_entries import retire_wrong_winners

# A Prefect task costs about as much as a small search, and Ctrl-C loses the batches under way.
_LARGEST_BATCH = 12
_LEAST_BATCHES = 16


def search_and_store(
    pending: PendingWork,
    database: Database,
    runner: Runner,
    run_id: int,
    on_searched: Callable[[int], None] = lambda kernels: None,
) -> int:
    """Gives the evaluations made."""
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
    for index, batch in enumerate(list(_batches(pending.jobs)) or [()]):
        if batch:
            more = f" and {len(batch) - 1} more" if batch[1:] else ""
            yield batch[0].op.label + more, partial(tune_batch, batch)
        if index == 0 and pending.thresholds and not pending.thresholds_are_cached:
            yield "AutoFuse thresholds", partial(study_thresholds, pending.thresholds)


def _batches(jobs: Sequence[KernelJob]) -> Iterator[Sequence[KernelJob]]:
    size = max(1, min(_LARGEST_BATCH, len(jobs) // _LEAST_BATCHES))
    return (jobs[start : start + size] for start in range(0, len(jobs), size))
