"""The runs of schedules, and dropping old history."""

from typing import Any

from sqlalchemy import Text, cast, delete, func, select, update

from tilefwk.storage.database import Database
from tilefwk.storage.runs import RunRecord, read_runs
from tilefwk.storage.tables import lookups, results, runs, searches


def command_of(schedule_name: str) -> str:
    return f"schedule {schedule_name}"


def last_run(database: Database, schedule_name: str) -> RunRecord | None:
    found = read_runs(database, runs.c.command == command_of(schedule_name), most=1)
    return found[0] if found else None


def last_summary(database: Database, schedule_name: str, input_name: str) -> dict[str, Any]:
    same = (runs.c.command == command_of(schedule_name), runs.c.input == input_name)
    found = read_runs(database, *same, runs.c.summary.is_not(None), most=1)
    return found[0].summary if found else {}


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
        return {what: connection.execute(each).rowcount for what, each in statements.items()}
