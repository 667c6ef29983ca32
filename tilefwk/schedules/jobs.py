"""One run of a schedule: alone, recorded in the store, and with a summary."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from tilefwk.schedules.definitions import (
    MissesJob,
    RetentionJob,
    Schedule,
    ServerJob,
    TuneJob,
    VerifyJob,
    added_at,
    only_run_of,
)
from tilefwk.schedules.drop_folder import tune_inputs
from tilefwk.schedules.misses import tune_backlog
from tilefwk.schedules.server_settings import tune_server_job
from tilefwk.schedules.summary import FailedJobError, JobSummary
from tilefwk.serving.targets import Setup, resolve_setup
from tilefwk.storage.browsing import find_run
from tilefwk.storage.database import Database
from tilefwk.storage.runs import problems_of, recorded_run, save_results
from tilefwk.storage.schedule_runs import (
    command_of,
    drop_alarm_history,
    drop_history,
    last_finished_run,
    tunes_within,
)
from tilefwk.tuning.workers import Runner, run_here
from tilefwk.upkeep.verification import verify_store

_MOST_PROBLEM_ROWS = 200


def run_schedule(
    schedule: Schedule,
    runner: Runner = run_here,
    forget_flow_runs: Callable[[float], int] | None = None,
) -> JobSummary:
    """`forget_flow_runs` removes Prefect's runs from before a moment, and counts them."""
    job = schedule.job
    input_name = job.path if isinstance(job, TuneJob | ServerJob) else job.kind
    with (
        only_run_of(schedule),
        Database(upgrades=True) as database,
        suppress(FailedJobError),
        recorded_run(
            database, command_of(schedule.name), input_name, "", job.model_dump()
        ) as run_id,
    ):
        last = last_finished_run(database, schedule.name, added_at(schedule.name))
        match job:
            case TuneJob():
                before = last.summary if last and last.input == input_name else {}
                summary = tune_inputs(job, setup_of(job), database, runner, before)
                summary = _with_problems_of_tunes(summary, database, run_id)
            case MissesJob():
                summary = tune_backlog(job, setup_of(job), database, runner, run_id)
            case ServerJob():
                summary = tune_server_job(job, database)
            case VerifyJob():
                summary = _verify(database)
            case RetentionJob():
                summary = _retain(job, database, forget_flow_runs)
        with database.writing() as connection:
            save_results(connection, run_id, asdict(summary))
            if last:
                drop_alarm_history(connection, last)
        if summary.has_failed:
            raise FailedJobError(summary)
    return summary


def setup_of(job: TuneJob | MissesJob) -> Setup:
    """Raises InputError for a bad setting, so it also checks a job before it is saved."""
    settings = job.settings if isinstance(job, TuneJob) else {}
    setup = resolve_setup(settings | {"autofuse_enable_pgo": True}, job.calibration, job.toolchain)
    job.search(setup.config)
    return setup


def _with_problems_of_tunes(summary: JobSummary, database: Database, run_id: int) -> JobSummary:
    """Add what failed within a file's tune, such as one kernel's baseline."""
    run, told = find_run(database, run_id), {row["file"] for row in summary.rows if row["problem"]}
    problems = [
        f"{name}: {problem}"
        for tune in (tunes_within(database, run) if run else ())
        if (name := Path(tune.input).name) not in told
        for problem in problems_of(tune.summary)
    ]
    remark = f" It completed with failures: {'; '.join(problems[:3])}" * bool(problems)
    return replace(summary, headline=summary.headline + remark, problems_of_tunes=problems)


def _verify(database: Database) -> JobSummary:
    found = verify_store(database)
    headline = (
        f"Entries checked: {found.checked}. Stale: {found.stale}. "
        f"Damaged or regressed: {len(found.problems)}."
    )
    rows = [asdict(problem) for problem in found.problems[:_MOST_PROBLEM_ROWS]]
    return JobSummary(headline, rows, has_failed=bool(found.problems))


def _retain(
    job: RetentionJob, database: Database, forget_flow_runs: Callable[[float], int] | None
) -> JobSummary:
    before = time.time() - job.keep_seconds
    removed = drop_history(database, before)
    if forget_flow_runs:
        removed["Prefect runs"] = forget_flow_runs(before)
    counts = ", ".join(f"{what} {count}" for what, count in removed.items())
    return JobSummary(f"Removed: {counts}.")
