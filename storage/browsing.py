"""What the dashboard reads: sorted and searched pages of rows, and totals."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from sqlalchemy import ColumnElement, Double, Table, and_, case, cast, func, select

from tilefwk.storage import matching
from tilefwk.storage.database import Database, in_batches
from tilefwk.storage.runs import COMPLETED, FINISHED, INTERRUPTED, RUNNING, RunRecord, read_runs
from tilefwk.storage.schedule_runs import command_of
from tilefwk.storage.tables import entries, lookups, misses, results, runs, searches

Fields: TypeAlias = dict[str, Any]
_Orders: TypeAlias = Mapping[str, ColumnElement[Any]]
RowT = TypeVar("RowT")
_MOST_RUNNING = 1000  # runs whose processes are looked at in one go


@dataclass(frozen=True)
class Listing:
    """Which rows of a table are wanted. `sort` names an order; a leading `-` reverses it."""

    search: str = ""
    sort: str = ""
    skip: int = 0
    most: int = 50


@dataclass(frozen=True)
class Page(Generic[RowT]):
    rows: list[RowT]
    total: int  # of all the rows that match


def _shared_orders(table: Table) -> _Orders:
    gain = func.coalesce(table.c.default_us / func.nullif(table.c.time_us, 0), 1)
    plain = {name: table.c[name] for name in ("kind", "default_us", "time_us")}
    return {**plain, "name": func.lower(table.c.name), "gain": gain}


def _saved_in_newest_run() -> ColumnElement[Any]:
    other = results.alias()
    newest = select(func.max(other.c.run_id)).where(other.c.hash == entries.c.hash)
    is_newest = results.c.run_id == newest.correlate(entries).scalar_subquery()
    saved = select(func.sum(results.c.saved_us)).where(results.c.hash == entries.c.hash, is_newest)
    return func.coalesce(saved.correlate(entries).scalar_subquery(), 0)


ENTRY_ORDERS: _Orders = {
    "saved_us": _saved_in_newest_run(),
    **_shared_orders(entries),
    "soc": entries.c.soc,
    "updated_at": entries.c.updated_at,
}
RESULT_ORDERS: _Orders = {
    **_shared_orders(results),
    **{name: results.c[name] for name in ("position", "count", "source", "saved_us")},
    "apply": results.c.route,
    "measured_us": func.coalesce(results.c.measured_us, 0),
    "total_us": results.c["count"] * results.c.default_us,
    "roofline": func.coalesce(results.c.time_us / func.nullif(results.c.bound_us, 0), 0),
}
# SQLite lets a damaged row hold text where a number belongs, which must not spoil a whole page.
_ENTRY_COLUMNS = [
    *(entries.c[name] for name in ("hash", "name", "kind", "soc", "timer")),
    *(
        cast(entries.c[name], Double).label(name)
        for name in ("default_us", "time_us", "bound_us", "updated_at")
    ),
]


def entry_page(database: Database, listing: Listing) -> Page[Fields]:
    """Read a page of entries. Only hashes are sorted and skipped, since whole rows hold blobs."""
    conditions = matching.entry_conditions(listing.search)
    order = _order(ENTRY_ORDERS, listing.sort or "-updated_at")
    query = select(entries.c.hash).where(*conditions).order_by(order, entries.c.hash)
    hashes = [row.hash for row in database.rows(query.offset(listing.skip).limit(listing.most))]
    return Page(entry_columns(database, hashes), _count(database, entries, conditions))


def entry_columns(database: Database, hashes: Sequence[str]) -> list[Fields]:
    """Read the columns of those entries that are stored, in the order given."""
    found = {
        row.hash: row._asdict()
        for some in in_batches(hashes)
        for row in database.rows(select(*_ENTRY_COLUMNS).where(entries.c.hash.in_(some)))
    }
    return [found[each] for each in hashes if each in found]


def same_problem(database: Database, hashes: Sequence[str]) -> dict[str, list[str]]:
    """List the entries of each one's problem under any model or toolchain, the newest first."""
    other = entries.alias()
    query = (
        select(entries.c.hash, other.c.hash.label("other"))
        .join_from(entries, other, other.c.problem_hash == entries.c.problem_hash)
        .order_by(other.c.updated_at.desc())
    )
    found: dict[str, list[str]] = {}
    for some in in_batches(hashes):
        for row in database.rows(query.where(entries.c.hash.in_(some))):
            found.setdefault(row.hash, []).append(row.other)
    return found


def reported_names(database: Database, hashes: Sequence[str]) -> dict[str, set[str]]:
    """Collect the names that runs have given each kernel."""
    query = select(results.c.hash, results.c.name, results.c.other_names).distinct()
    found: dict[str, set[str]] = {}
    for some in in_batches(hashes):
        for row in database.rows(query.where(results.c.hash.in_(some))):
            found.setdefault(row.hash, set()).update([row.name, *row.other_names.splitlines()])
    return found


def result_page(database: Database, run_ids: Sequence[int], listing: Listing) -> Page[Fields]:
    conditions = [results.c.run_id.in_(run_ids), *matching.result_conditions(listing.search)]
    sort = listing.sort or "-total_us"
    orders = [_order(RESULT_ORDERS, each) for each in (sort, "-total_us")]
    query = select(results).where(*conditions).order_by(*orders, *results.primary_key)
    rows = _fields(database, query.offset(listing.skip).limit(listing.most))
    return Page(rows, _count(database, results, conditions))


def graph_kernels(
    database: Database, graphs: Sequence[Fields]
) -> dict[tuple[int, int], list[Fields]]:
    """Read the rows of these graphs' kernels, by the run and the position of their graph."""
    found: dict[tuple[int, int], list[Fields]] = {}
    for run_id in {row["run_id"] for row in graphs}:
        query = select(results).where(results.c.run_id == run_id).order_by(results.c.position)
        for some in in_batches([row["position"] for row in graphs if row["run_id"] == run_id]):
            for row in _fields(database, query.where(results.c.graph_position.in_(some))):
                found.setdefault((run_id, row["graph_position"]), []).append(row)
    return found


def newest_results(database: Database, hashes: Sequence[str], run_id: int | None) -> list[Fields]:
    """Read each kernel's rows in that run, else in the newest run that has it."""
    newest = select(results.c.hash, func.max(results.c.run_id).label("run_id"))
    newest = newest.where(*[results.c.run_id == run_id] * (run_id is not None))
    found = []
    for some in in_batches(hashes):
        last = newest.where(results.c.hash.in_(some)).group_by(results.c.hash).subquery()
        is_last = and_(results.c.hash == last.c.hash, results.c.run_id == last.c.run_id)
        found += _fields(database, select(results).join(last, is_last).order_by(results.c.position))
    return found


def routes_of_run(database: Database, run_id: int) -> list[str]:
    query = select(results.c.route).where(results.c.run_id == run_id).distinct()
    return [row.route for row in database.rows(query)]


def miss_page(database: Database, listing: Listing) -> Page[Fields]:
    """Read a page of misses, the costliest first."""
    conditions = matching.miss_conditions(listing.search)
    orders = (misses.c.cost_us.desc(), misses.c["count"].desc(), misses.c.bucket)
    query = select(misses).where(*conditions).order_by(*orders)
    rows = _fields(database, query.offset(listing.skip).limit(listing.most))
    return Page(rows, _count(database, misses, conditions))


def run_page(database: Database, listing: Listing) -> tuple[Sequence[RunRecord], int]:
    """Read a page of runs, the newest first, and count all that match."""
    conditions = []
    if listing.search:
        conditions = matching.run_conditions(listing.search, _killed_ids(database))
    found = read_runs(database, *conditions, most=listing.most, skip=listing.skip)
    return found, _count(database, runs, conditions)


def newest_tune(database: Database) -> RunRecord | None:
    is_done = and_(runs.c.command == "tune", runs.c.status.in_(FINISHED))
    return next(iter(read_runs(database, is_done, most=1)), None)


def find_run(database: Database, run_id: int) -> RunRecord | None:
    return next(iter(read_runs(database, runs.c.id == run_id, most=1)), None)


def unmended_runs(database: Database) -> list[RunRecord]:
    """Read the last ended run of each schedule or input, where that run went wrong."""
    is_scheduled = runs.c.command.startswith(command_of(""))
    jobs = select(
        runs.c.id, runs.c.command, case((is_scheduled, ""), else_=runs.c.input).label("on")
    )
    ended = jobs.where((runs.c.status != RUNNING) | runs.c.id.in_(_killed_ids(database))).subquery()
    newest = select(func.max(ended.c.id)).group_by(ended.c.command, ended.c.on)
    wrong = (runs.c.id.in_(newest), runs.c.status != COMPLETED)
    return list(read_runs(database, *wrong, most=_MOST_RUNNING))


def _killed_ids(database: Database) -> list[int]:
    running = read_runs(database, runs.c.status == RUNNING, most=_MOST_RUNNING)
    return [run.id for run in running if run.status == INTERRUPTED]


def count_runs(database: Database) -> Counter[str]:
    """Count runs by status. A killed one still says that it runs, so those are read singly."""
    ended = select(runs.c.status, func.count().label("runs")).where(runs.c.status != RUNNING)
    counts = Counter({row.status: row.runs for row in database.rows(ended.group_by(runs.c.status))})
    running = read_runs(database, runs.c.status == RUNNING, most=_MOST_RUNNING)
    return counts + Counter(run.status for run in running)


def entry_counts(database: Database) -> list[Fields]:
    groups = (entries.c.kind, entries.c.timer, entries.c.soc)
    return _fields(database, select(*groups, func.count().label("entries")).group_by(*groups))


def lookup_sums(database: Database, since_minute: int, step_minutes: int) -> list[Fields]:
    """Sum lookups, and the time saved by its timing, by source and in steps from `since_minute`."""
    step = ((lookups.c.minute - since_minute) // step_minutes).label("step")
    measured_us = func.sum(lookups.c.measured_saved_us)
    sums = [
        func.sum(lookups.c["count"]).label("count"),
        (func.sum(lookups.c.saved_us) - measured_us).label("simulated"),
        measured_us.label("measured"),
    ]
    query = select(step, lookups.c.source, *sums).where(lookups.c.minute >= since_minute)
    rows = _fields(database, query.group_by("step", lookups.c.source).order_by("step"))
    return [row | {"count": int(row["count"])} for row in rows]  # PostgreSQL sums to a decimal


def runs_of_kernel(database: Database, function_hash: str, most: int) -> list[int]:
    """List the newest runs that reported it."""
    query = select(results.c.run_id).where(results.c.hash == function_hash).distinct()
    return [
        row.run_id for row in database.rows(query.order_by(results.c.run_id.desc()).limit(most))
    ]


def newest_searches(database: Database, hash_prefix: str, most: int) -> list[Fields]:
    """Read searches with their trials and their kernel's name, which a threshold study lacks."""
    query = (
        select(searches.c.hash, searches.c.search_key, searches.c.trials, entries.c.name)
        .outerjoin(entries, entries.c.hash == searches.c.hash)
        .where(searches.c.hash.startswith(hash_prefix, autoescape=True))
        .order_by(searches.c.created_at.desc(), searches.c.hash)
    )
    return _fields(database, query.limit(most))


def _fields(database: Database, query: Any) -> list[Fields]:
    return [row._asdict() for row in database.rows(query)]


def _count(database: Database, table: Table, conditions: Sequence[Any]) -> int:
    query = select(func.count()).select_from(table).where(*conditions)
    return sum(row[0] for row in database.rows(query))


def _order(orders: _Orders, sort: str) -> ColumnElement[Any]:
    column = orders[sort.removeprefix("-")]
    return column.desc() if sort.startswith("-") else column
