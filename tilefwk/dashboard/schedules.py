"""This home's schedules: their runs, the regressions that they found, and their damaged files."""

from tilefwk.base.errors import InputError
from tilefwk.dashboard.commands import schedule_command
from tilefwk.dashboard.recordings import server_regressions
from tilefwk.dashboard.runs import run_fields
from tilefwk.flows.schedule_status import schedule_statuses
from tilefwk.schedules.definitions import MissesJob, added_at, read_schedule, schedule_names
from tilefwk.storage.browsing import Fields
from tilefwk.storage.database import Database
from tilefwk.storage.schedule_runs import last_finished_run, last_run


def read_schedule_rows(database: Database) -> tuple[list[Fields], list[Fields]]:
    """List the schedules that can be read, and those that cannot."""
    schedules, unreadable = [], []
    for name in schedule_names():
        try:
            schedules.append(read_schedule(name))
        except InputError as error:
            command = schedule_command(name, "remove")
            unreadable.append({"name": name, "error": str(error), "command": command})
    rows = []
    jobs = {each.name: each.job for each in schedules}
    for status in schedule_statuses(schedules):
        run = last_run(database, status.name, added_at(status.name))
        job = jobs[status.name]
        # One that measures leaves the misses of other chips and toolchains alone.
        tunes_all = isinstance(job, MissesJob) and not (job.measure or job.on_device)
        rows.append(
            vars(status) | {"last_run": run and run_fields(run), "tunes_all_misses": tunes_all}
        )
    return rows, unreadable


def read_regressions(database: Database) -> list[Fields]:
    """List what the alarm has found. A profile's stands until its schedule meets another."""
    runs = ((name, last_finished_run(database, name, added_at(name))) for name in schedule_names())
    return server_regressions(database) + [
        each | {"schedule": name, "run_id": run.id}
        for name, run in runs
        if run
        for each in run.summary.get("regressions", ())
        if "server" not in each  # a server's is known sooner from its own steps
    ]
