"""Storing graphs as functions that call their kernels, and keeping them up to date."""

from collections.abc import Iterable, Sequence

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.entry import Entry
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.keys import function_key, problem_of
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries, read_parents


def composite_ops(ops: Iterable[Op]) -> list[Op]:
    return [op for op in ops if kind_named(op.kind).compose]


def store_graphs(
    database: Database, ops: Iterable[Op], target: Target, retuned: Sequence[str]
) -> None:
    """Store the graphs among `ops`, and rebuild every stored graph that calls a retuned kernel."""
    _store(database, [(op, target) for op in composite_ops(ops)])
    rebuild_parents(database, retuned, target.calibration)


def rebuild_parents(
    database: Database, children: Sequence[str], calibration: Calibration | None
) -> None:
    _store(database, _parents(database, children, calibration))


def _store(database: Database, graphs: Sequence[tuple[Op, Target]]) -> None:
    entries = EntryReader(database, measured=False)  # a graph's entry is a simulated one
    changed = {}
    for graph, target in graphs:
        plan = serve(graph, target, entries)
        if plan.composition is not None and plan.to_entry() != entries.entry(graph, plan.key):
            changed[plan.hash] = plan.to_entry()
    if changed and not database.read_only:
        with database.writing() as connection:
            keep_better(connection, list(changed.values()), replace=True)


def _parents(
    database: Database, children: Sequence[str], calibration: Calibration | None
) -> list[tuple[Op, Target]]:
    found = []
    for entry in read_entries(database, read_parents(database, children)).values():
        if not isinstance(entry, Entry):
            continue
        try:
            problem = problem_of(entry, calibration)
        except DamagedEntryError:
            continue
        if function_key(*problem) == entry.key:  # else it is of another model or calibration
            found.append(problem)
    return found
