"""The job `server`: `tune-server` within a budget, by default on what the plugin recorded."""

import logging
from itertools import accumulate
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.schedules.definitions import ServerJob
from tilefwk.schedules.summary import JobSummary
from tilefwk.storage.database import Database
from tilefwk.tuning.server.tune import prepare, run_server_tune
from tilefwk.workload.options import RECORDING_PREFIX, is_recording
from tilefwk.workload.server.command import read_command
from tilefwk.workload.server.recorded import read_recording

_BUSY_SHARE = 0.9  # of the decode steps have at most the clients that are replayed

log = logging.getLogger(__name__)


def check_server_job(job: ServerJob) -> None:
    """Raises InputError for what would fail at night. A recording need not exist yet."""
    options: Any = job.options
    if is_recording(options.get("traffic", RECORDING_PREFIX)):
        options = {"clients": 1, **options, "traffic": None}
    prepare(Path(job.path), job.soc, job.toolchain, options)


def tune_server_job(job: ServerJob, database: Database) -> JobSummary:
    command = read_command(Path(job.path))
    name = command.word("served-model-name") or command.word("model")
    options: Any = {"traffic": f"{RECORDING_PREFIX}{name}", **job.options}
    if "clients" not in options:
        options["clients"] = _recorded_clients(options["traffic"], job.soc)
    tune = prepare(command.path, job.soc, job.toolchain, options)
    result = run_server_tune(tune, database, log.info, job.budget_seconds)
    load = f"Clients: {options['clients']}. Starts: {result.starts}."
    return JobSummary(" ".join([*result.notes, load]), result.trials)


def _recorded_clients(text: str, soc: str | None) -> int:
    workload = read_recording(text, soc)
    assert workload.recording
    decodes = [each for each in workload.recording.by_size if each.most_requests]
    decodes.sort(key=lambda each: each.mean_requests)
    if not decodes:
        raise InputError("this server has run no decode step", "give --clients", file=text)
    steps = list(accumulate(each.steps for each in decodes))
    busy = next(
        d for d, so_far in zip(decodes, steps, strict=True) if so_far >= _BUSY_SHARE * steps[-1]
    )
    ranks = workload.server.data_parallel if workload.server else 1
    return max(round(busy.mean_requests), 1) * ranks
