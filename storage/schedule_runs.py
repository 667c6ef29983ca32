"""The runs of schedules, and dropping old history."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, Text, cast, delete, func, select, update

from tilefwk.storage.database import Database
from tilefwk.storage.recordings import drop_recordings
from tilefwk.storage.runs import FAILED, FINISHED, RunRecord, read_runs
from tilefwk.storage.tables import lookups, results, runs, searches

_MOST_TUNES = 200


def command_of(schedule_name: str) -> str:
    return f"schedule {schedule_name}"


def last_run(
    database: Database, schedule_name: str, added_at: float, *conditions: ColumnElement[bool]
) -> RunRecord | None:
    """Return its newest run. Those from before it was added were another schedule's."""
    own = (runs.c.command == command_of(schedule_name), runs.c.started_at >= added_at)
    return next(iter(read_runs(database, *own, *conditions, most=1)), None)


def drop_alarm_history(connection: Connection, run: RunRecord) -> None:
    """Remove a run's copy of the profiles' times, which is large, once a newer run has one."""
    summary = {key: value for key, value in run.summary.items() if key != "history"}
    connection.execute(update(runs).where(runs.c.id == run.id).values(summary=summary))


def last_finished_run(database: Database, schedule_name: str, added_at: float) -> RunRecord | None:
    return last_run(database, schedule_name, added_at, runs.c.summary.is_not(None))


def tunes_within(database: Database, run: RunRecord) -> Sequence[RunRecord]:
    """Read the tunes of a schedule's run: in its process, of its input, and before it ended."""
    within = [runs.c.id > run.id, runs.c.host == run.host, runs.c.process_id == run.process_id]
    within.append(runs.c.input.startswith(run.input, autoescape=True))
    if run.status in (*FINISHED, FAILED):
        within.append(runs.c.started_at <= run.updated_at)
    return read_runs(database, runs.c.command == "tune", *within, most=_MOST_TUNES)


def is_of_a_schedule(database: Database, tune: RunRecord) -> bool:
    """Tell whether a schedule's run started this tune."""
    before = runs.c.id < tune.id, runs.c.host == tune.host, runs.c.process_id == tune.process_id
    last = read_runs(database, runs.c.command.startswith(command_of("")), *before, most=1)
    return any(each.id == tune.id for run in last for each in tunes_within(database, run))


def tunes_before(database: Database, run_id: int, inputs: Sequence[str]) -> Sequence[RunRecord]:
    """The last of each input that completed."""
    newest = select(func.max(runs.c.id)).group_by(runs.c.input)
    newest = newest.where(runs.c.command == "tune", runs.c.status.in_(FINISHED), runs.c.id < run_id)
    newest = newest.where(runs.c.input.in_(inputs[:_MOST_TUNES]))
    return read_runs(database, runs.c.id.in_(newest), most=_MOST_TUNES)


def drop_history(database: Database, before: float) -> dict[str, int]:
    """Counts what went. A search keeps its row without its trials, so a repeat is still free."""
    # A schedule's newest run with a summary is what its next one is compared with.
    newest = (
        select(func.max(runs.c.id))
        .where(runs.c.command.startswith(command_of("")), runs.c.summary.is_not(None))
        .group_by(runs.c.command)
    )
    is_old = (runs.c.updated_at < before) & runs.c.id.not_in(newest)
    has_old_trials = (searches.c.created_at < before) & (cast(searches.c.trials, Text) != "[]")
    statements = {
        "runs": delete(runs).where(is_old),
        "searches' trials": update(searches).where(has_old_trials).values(trials=[]),
        "lookup counters": delete(lookups).where(lookups.c.minute < before // 60),
    }
    with database.writing() as connection:
        connection.execute(
            delete(results).where(results.c.run_id.in_(select(runs.c.id).where(is_old)))
        )
        removed = {what: connection.execute(each).rowcount for what, each in statements.items()}
        if periods := drop_recordings(connection, before):
            removed["periods of recorded steps"] = periods
        return removed
