"""The scheduled job that tunes a file, or all that has been dropped into a folder."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, StoreError
from tilefwk.cache.key import MEASURED, canonical_json, digest
from tilefwk.kinds.target import Target
from tilefwk.report.spending import spending_by_row
from tilefwk.schedules.definitions import TuneJob
from tilefwk.schedules.regressions import WatchedProfile, watch
from tilefwk.schedules.summary import JobSummary
from tilefwk.serving.plans.results import Report
from tilefwk.serving.targets import Setup
from tilefwk.storage.database import Database
from tilefwk.tuning.pending import PendingWork, find_pending_work
from tilefwk.tuning.run import run_tune
from tilefwk.tuning.workers import Runner
from tilefwk.workload import Workload, load
from tilefwk.workload.profile.folder import place_of

_SUFFIXES = (".csv", ".db", ".json", ".jsonl", ".ndjson", ".log", ".yaml", ".yml")
_CHANGES = ("new", "changed", "unchanged", "gone", "failed")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileResult:
    file: str
    change: str  # since the last run
    kernels: int = 0
    searched: int = 0
    timing: str = ""
    default_us: float | None = None
    time_us: float | None = None
    previous_us: float | None = None
    problem: str = ""
    contents: str = ""  # a digest of its kernels, their counts and the baseline's settings


def tune_inputs(
    job: TuneJob,
    setup: Setup,
    database: Database,
    runner: Runner,
    last_summary: Mapping[str, Any],
) -> JobSummary:
    """The job fails only if none of its inputs can be tuned."""
    last_rows = last_summary.get("rows", [])
    before = {row["file"]: FileResult(**row) for row in last_rows if row.get("contents")}
    results, profiles, measuring = [], [], job.measuring()
    slowdowns = []
    for path in _inputs(Path(job.path)):
        try:
            # Even an untouched file is read again, since the store or the model may have changed.
            workload, last = load(path, job.soc, **job.input_options), before.get(path.name)
            target = setup.target(workload.chip)
            if measuring and measuring.installation:
                target = measuring.installation.target(target)
            if workload.profile:
                profiles.append((path.stat().st_mtime, _recording(path, workload, target)))
            if workload.recording and (found := workload.recording.regression):
                slowdowns.append(found)
            search = job.search(target.config)
            pending = find_pending_work(workload, target, search, database, measuring)
            results.append(_tune_file(path, pending, database, runner, last))
        except StoreError:
            raise
        except Exception as error:  # noqa: BLE001 (no one file may stop the rest)
            log.warning("%s is not tuned: %s", path.name, error)
            results.append(FileResult(path.name, "failed", problem=str(error) or repr(error)))
    all_failed = bool(results) and all(result.problem for result in results)
    gone = sorted(before.keys() - {result.file for result in results})
    results += [FileResult(name, "gone", previous_us=before[name].time_us) for name in gone]
    results.sort(key=lambda result: result.change == "unchanged")
    present = [recording for _, recording in sorted(profiles, key=lambda each: each[0])]
    regressions, history = watch(present, last_summary)
    regressions += slowdowns
    return JobSummary(
        " ".join([_headline(results), *(each["text"] for each in regressions)]),
        [asdict(result) for result in results],
        all_failed,
        regressions,
        history,
    )


def _recording(path: Path, workload: Workload, target: Target) -> WatchedProfile:
    """Return a profile for the alarm. A server writes each rank beside the others, as a series."""
    assert workload.profile
    spending = replace(spending_by_row(workload, target), path=str(path))
    place = place_of(path)
    series = ",".join(map(str, place)) if any(place) and workload.profiled_ranks == 1 else ""
    moment = workload.profile.recorded_at
    return WatchedProfile(spending, moment or path.stat().st_mtime, series, moment is not None)


def _inputs(path: Path) -> list[Path]:
    """A folder within the folder is a profiler's output. Hidden names are files being copied."""
    if not path.is_dir():
        return [path]
    try:
        visible = sorted(each for each in path.iterdir() if not each.name.startswith("."))
    except OSError as error:
        raise InputError(f"it cannot be listed ({error.strerror})", file=str(path)) from error
    return [each for each in visible if each.is_dir() or each.suffix.lower() in _SUFFIXES]


def _tune_file(
    path: Path, pending: PendingWork, database: Database, runner: Runner, last: FileResult | None
) -> FileResult:
    workload, target = pending.workload, pending.target
    ops = [(op.identity(), op.tiling, op.count) for op in workload.ops]
    contents = digest(canonical_json([pending.hashes, ops, target.changed_settings()]))
    if profile := workload.profile:
        contents += f" measured {profile.total_us}"
    if last and last.contents == contents and pending.is_cached:
        return replace(last, change="unchanged", searched=0, previous_us=last.time_us)
    report = run_tune(pending, database, runner)
    return FileResult(
        path.name,
        "changed" if last else "new",
        len(report.kernels),
        pending.kernels_to_search,
        report.timing,
        report.default_us,
        report.time_us,
        last.time_us if last else None,
        problem=_unmeasured(report),
        contents=contents,
    )


def _unmeasured(report: Report) -> str:
    """Give the first reason, if measuring was asked for and no kernel has a result."""
    if not report.device or MEASURED in report.totals:
        return ""
    return next((f"{name}: {reason}" for name, reason in report.device.unmeasured.items()), "")


def _headline(results: Sequence[FileResult]) -> str:
    counts = Counter(result.change for result in results)
    files = ", ".join(f"{counts[change]} {change}" for change in _CHANGES if counts[change])
    return f"Files: {files or 'none'}. Kernels searched: {sum(each.searched for each in results)}."
