"""Runs, their progress and their results."""

import os
import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, case, insert, select, update

from tilefwk.base.errors import StoreError
from tilefwk.storage.database import SHORT_WAIT_SECONDS, Database
from tilefwk.storage.tables import results, runs

RUNNING, COMPLETED, FAILED, INTERRUPTED = "running", "completed", "failed", "interrupted"
WITH_FAILURES = "completed with failures"
FINISHED = (COMPLETED, WITH_FAILURES)
STATUSES = (RUNNING, *FINISHED, FAILED, INTERRUPTED)
_MOST_NAMES = 3
_SILENT_SECONDS = 3600  # after which a run on another host is taken for dead
_INTERRUPTED_WAIT_SECONDS = 0.1
_CLOCK_SLACK_SECONDS = 2  # process start times are rounded


@dataclass(frozen=True)
class RunRecord:
    id: int
    command: str
    input: str
    soc: str
    settings: dict[str, Any]
    status: str
    error: str | None
    host: str
    process_id: int
    started_at: float
    updated_at: float
    kernels_to_search: int
    kernels_searched: int
    evaluations: int
    default_us: float | None
    time_us: float | None
    summary: dict[str, Any]  # empty until it has completed


@contextmanager
def recorded_run(
    database: Database,
    command: str,
    input_name: str,
    soc: str,
    settings: Mapping[str, Any],
    kernels_to_search: int = 0,
) -> Iterator[int]:
    """Give the run's id, and record how it ended. A killed run is found out when it is read."""
    now = time.time()
    statement = insert(runs).values(
        command=command,
        input=input_name,
        soc=soc,
        settings=settings,
        status=RUNNING,
        host=socket.gethostname(),
        process_id=os.getpid(),
        started_at=now,
        updated_at=now,
        kernels_to_search=kernels_to_search,
        kernels_searched=0,
        evaluations=0,
    )
    with database.writing() as connection:
        run_id: int = connection.execute(statement.returning(runs.c.id)).scalar_one()
    try:
        yield run_id
    except BaseException as error:
        ending = FAILED if isinstance(error, Exception) else INTERRUPTED
        # The store may be the cause. Ctrl-C waits least: a dead run shows as interrupted anyway.
        wait_seconds = SHORT_WAIT_SECONDS if ending == FAILED else _INTERRUPTED_WAIT_SECONDS
        with suppress(StoreError), database.writing(wait_seconds) as connection:
            _update(connection, run_id, status=ending, error=str(error) or None)
        raise
    with database.writing() as connection:
        status = case((runs.c.error.is_(None), COMPLETED), else_=WITH_FAILURES)
        _update(connection, run_id, status=status)


def add_progress(connection: Connection, run_id: int, kernels: int, evaluations: int) -> None:
    _update(
        connection,
        run_id,
        kernels_searched=runs.c.kernels_searched + kernels,
        evaluations=runs.c.evaluations + evaluations,
    )


def save_results(connection: Connection, run_id: int, report: Mapping[str, Any]) -> None:
    """Store the report's `kernels` as rows, and the rest as the run's summary."""
    summary = {key: value for key, value in report.items() if key != "kernels"}
    totals = {key: report.get(key) for key in ("default_us", "time_us")}
    error = next(iter(problems_of(summary)), None)
    _update(connection, run_id, summary=summary, error=error, **totals)
    columns = set(results.c.keys())
    rows = [
        {name: value for name, value in kernel.items() if name in columns}
        | {"details": {name: value for name, value in kernel.items() if name not in columns}}
        | {"run_id": run_id, "position": position}
        for position, kernel in enumerate(report.get("kernels", ()))
    ]
    if rows:
        connection.execute(insert(results), rows)


def problems_of(summary: Mapping[str, Any]) -> list[str]:
    """List what failed within a run, whether or not it went on. Each reason stands once."""
    subjects = defaultdict(list)
    for row in summary.get("rows", ()):
        if row.get("problem"):
            subjects[row["problem"]].append(row.get("file") or row.get("kernel") or row.get("name"))
    device = summary.get("device") or {}
    failed = {each["kernel"] for each in device.get("failures", ())}
    for kernel, reason in device.get("unmeasured", {}).items():
        if kernel in failed:  # the others lay beyond the budget
            subjects[f"not measured, as {reason}"].append(kernel)
    for name, reason in device.get("set_aside", {}).items():
        subjects[f"set aside ({reason})"].append(f"device {name}")
    problems = []
    for reason, names in subjects.items():
        more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
        subject = ", ".join(map(str, names[:_MOST_NAMES])) + more
        _, is_named, rest = reason.partition(f"/{subject}")  # a reader's error starts with the path
        problems.append(subject + (rest if is_named and reason.startswith("/") else f": {reason}"))
    return [*problems, *summary.get("problems_of_tunes", ())]


def read_runs(
    database: Database, *conditions: Any, most: int, skip: int = 0
) -> Sequence[RunRecord]:
    """Read the newest runs that meet the conditions on the `runs` table."""
    query = select(runs).where(*conditions).order_by(runs.c.id.desc()).limit(most).offset(skip)
    found = [row._asdict() for row in database.rows(query)]
    return [RunRecord(**run | {"status": INTERRUPTED} if _is_dead(run) else run) for run in found]


def _is_dead(run: Mapping[str, Any]) -> bool:
    if run["status"] != RUNNING:
        return False
    if run["host"] != socket.gethostname():
        return bool(time.time() - run["updated_at"] > _SILENT_SECONDS)
    import psutil

    try:
        process = psutil.Process(run["process_id"])
        id_was_reused = process.create_time() > run["started_at"] + _CLOCK_SLACK_SECONDS
        return bool(id_was_reused or process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:  # another user's, so at least it exists
        return False


def _update(connection: Connection, run_id: int, **values: Any) -> None:
    connection.execute(
        update(runs).where(runs.c.id == run_id).values(updated_at=time.time(), **values)
    )
