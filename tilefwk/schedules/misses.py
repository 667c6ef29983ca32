"""The scheduled job that tunes what lookups missed, then what a new cost model made stale."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tilefwk.base.errors import DamagedEntryError, InputError, StoreError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kind_named, kind_names, parse_op
from tilefwk.kinds.target import Target
from tilefwk.schedules.definitions import MissesJob
from tilefwk.schedules.kernel_modules import NEEDS_MODULE, tune_in_modules
from tilefwk.schedules.measured_misses import device_jobs, measure_misses, priority
from tilefwk.schedules.summary import FAILED, INVALID, TUNED, JobSummary
from tilefwk.serving.plans.keys import problem_of
from tilefwk.serving.targets import Setup
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.storage.usage import MAX_QUEUED_BUCKETS, Miss, costliest_misses, remove_misses
from tilefwk.tuning.device.budget import why_left_alone
from tilefwk.tuning.kernel import KernelJob
from tilefwk.tuning.pending import find_pending_work
from tilefwk.tuning.run import search_and_store
from tilefwk.tuning.workers import Runner
from tilefwk.upkeep.states import STALE, EntryStates
from tilefwk.workload import Workload
from tilefwk.workload.fields import choose_chip

_MOST_ROWS = 200
_NEEDS_DEVICE, _LATER = "needs a device", "later"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Wanted:
    name: str
    reason: str  # miss or stale
    read_problem: Callable[[], tuple[Op, Target]]
    miss: Miss | None = None


def tune_backlog(
    job: MissesJob, setup: Setup, database: Database, runner: Runner, run_id: int
) -> JobSummary:
    """No search starts once the budget is spent, but each run tunes at least one kernel."""
    deadline = time.monotonic() + job.budget_seconds
    backlog = [*_misses(database), *_stale_entries(database, setup.calibration)]
    rows: list[dict[str, Any]] = []
    outcomes, remarks = _measure(job, setup, backlog, deadline, database, run_id)
    if job.modules:
        own = [each.miss for each in backlog if each.miss and _needs_its_module(each.miss)]
        outcomes |= {miss.bucket: (_LATER, "") for miss in own}
        outcomes |= tune_in_modules(own, job.modules, job.folder, deadline)
    is_late = False
    for wanted in backlog:
        outcome, problem = outcomes.get(wanted.miss.bucket if wanted.miss else "", ("", ""))
        if outcome == _LATER or (is_late and not outcome):
            continue
        if outcome in ("", TUNED):  # a measured kernel gets its simulated entry too
            attempt = partial(_tune, wanted, bool(outcome), job, database, runner, run_id)
            outcome, problem = _attempt(wanted, attempt)
        if wanted.miss and outcome in (TUNED, INVALID):
            with database.writing() as connection:
                remove_misses(connection, [wanted.miss.bucket])
        rows.append(
            {"kernel": wanted.name, "reason": wanted.reason, "outcome": outcome, "problem": problem}
            | {"hash": wanted.miss.hash if wanted.miss else ""}
        )
        is_late |= outcome == TUNED and time.monotonic() > deadline
    tuned = Counter(row["reason"] for row in rows if row["outcome"] == TUNED)
    headline = (
        f"Misses tuned: {tuned['miss']}. Stale entries tuned again: {tuned['stale']}. "
        f"Not tuned: {len(rows) - tuned.total()}. Left for later: {len(backlog) - len(rows)}."
    )
    rows.sort(key=lambda row: not row["problem"])
    return JobSummary(
        " ".join([headline, *remarks]),
        rows[:_MOST_ROWS],
        any(row["outcome"] == FAILED for row in rows),
    )


def _measure(
    job: MissesJob,
    setup: Setup,
    backlog: Sequence[_Wanted],
    deadline: float,
    database: Database,
    run_id: int,
) -> tuple[dict[str, tuple[str, str]], list[str]]:
    """The outcome of each bucket that is the device's to tune, and remarks for the headline."""
    if not (settings := job.measuring()):
        return {}, []
    chip = job.soc and choose_chip(job.soc, None, Path(), "--soc")[0]
    found: list[tuple[tuple[float, ...], str, list[KernelJob]]] = []

    def note(miss: Miss) -> str:
        op, target = _requested(miss)
        if not op.measured_by_command:
            return ""
        if chip and chip.name != target.chip.name:
            return f"needs the chip {target.chip.name}"
        if setup.toolchain not in ("", target.toolchain):
            return f"needs the toolchain {target.toolchain!r}"
        kernels = device_jobs(op, target, job)
        if installation := settings.installation:
            if not (kernels := [each for each in kernels if not why_left_alone(each, settings)]):
                return ""
            if not installation.has_chip(target.chip):
                return f"needs the chip {target.chip.name}"
            if target.toolchain not in ("", setup.toolchain or installation.toolchain):
                return f"needs the toolchain {target.toolchain!r}"
        found.append((priority(miss, op), miss.bucket, kernels))
        return _LATER

    outcomes = {
        each.miss.bucket: _attempt(each, partial(note, each.miss)) for each in backlog if each.miss
    }
    wanted = {bucket: kernels for _, bucket, kernels in sorted(found)}
    measured = measure_misses(wanted, settings, deadline, database, run_id)
    outcomes |= dict.fromkeys(measured.done, (TUNED, ""))
    outcomes |= {bucket: (FAILED, reason) for bucket, reason in measured.failed.items()}
    warnings = measured.warnings + (settings.installation.warnings if settings.installation else [])
    return outcomes, [f"Device runs: {measured.runs:,} of {settings.budget:,}.", *warnings]


def _attempt(wanted: _Wanted, attempt: Callable[[], str]) -> tuple[str, str]:
    """The outcome, and the problem if there was one. No one kernel may stop the rest."""
    try:
        return attempt(), ""
    except StoreError:
        raise
    except Exception as error:  # noqa: BLE001
        log.warning("%s is not tuned: %s", wanted.name, error)
        is_invalid = isinstance(error, InputError | DamagedEntryError)
        return (INVALID, str(error)) if is_invalid else (FAILED, repr(error))


def _tune(
    wanted: _Wanted,
    is_measured: bool,
    job: MissesJob,
    database: Database,
    runner: Runner,
    run_id: int,
) -> str:
    op, target = wanted.read_problem()
    if not op.has_model:
        return TUNED if is_measured else _NEEDS_DEVICE if op.measured_by_command else NEEDS_MODULE
    search = job.search(target.config)
    pending = find_pending_work(
        Workload(target.chip, (op,), places=("",)), target, search, database
    )
    alone = replace(pending, thresholds=None, thresholds_are_cached=True)  # those are a workload's
    search_and_store(alone, database, runner, run_id)
    return TUNED


def _needs_its_module(miss: Miss) -> bool:
    return miss.kind in kind_names() and not kind_named(miss.kind).record.measured_by_command


def _misses(database: Database) -> list[_Wanted]:
    return [
        _Wanted(miss.name, "miss", partial(_requested, miss), miss)
        for miss in costliest_misses(database, MAX_QUEUED_BUCKETS)
    ]


def _requested(miss: Miss) -> tuple[Op, Target]:
    """The settings and calibration are those of the lookup, so that its next one hits."""
    try:
        return parse_op(miss.request["op"]), Target.from_json(miss.request["target"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedEntryError(f"the queued request cannot be read ({error})") from error


def _stale_entries(database: Database, calibration: Calibration | None) -> Sequence[_Wanted]:
    """One entry of each problem that has only outdated ones, the slowest first."""
    rows = [
        row
        for row in list_entries(database, Selection(), None)
        if row["timer"].startswith(SIMULATED)
    ]
    states = EntryStates(database, only=calibration)
    done = {row["problem_hash"] for row in rows if states.of_row(row) != STALE}
    left = {row["problem_hash"]: row for row in reversed(rows) if row["problem_hash"] not in done}
    return [
        _Wanted(row["name"], "stale", partial(_stored, database, row["hash"], calibration))
        for row in sorted(left.values(), key=lambda row: -row["default_us"])
    ]


def _stored(
    database: Database, function_hash: str, calibration: Calibration | None
) -> tuple[Op, Target]:
    entry = read_entries(database, [function_hash]).get(function_hash)
    if not isinstance(entry, Entry):
        raise entry or DamagedEntryError("the entry has been removed")
    op, target = problem_of(entry)
    return op, _calibrated(target, calibration)


def _calibrated(target: Target, calibration: Calibration | None) -> Target:
    """A calibration is for one chip family."""
    fits = calibration and calibration.npu_arch == target.chip.npu_arch
    return replace(target, calibration=calibration) if fits else target
