"""Schedules: what to do and when, each in a file of the home folder.

The files are the only record. `tilefwk serve` makes Prefect's deployments follow them.
"""

import logging
import re
import time
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.base.errors import InputError, TilefwkError, suggest
from tilefwk.base.files import replacing
from tilefwk.base.home import held_alone, home_folder, home_write_errors
from tilefwk.schedules.triggers import Cron, Interval
from tilefwk.search.settings import SearchSettings
from tilefwk.tuning.device.settings import MeasureSettings, measure_settings

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")

log = logging.getLogger(__name__)


class SearchingJob(BaseModel, frozen=True, extra="forbid"):
    """For the misses, `soc` and `toolchain` say which of them the device can measure."""

    soc: str | None = None
    trials: int | None = None
    sampler: str | None = None
    refine: bool | None = None
    calibration: str | None = None
    toolchain: str | None = None
    on_device: bool = False
    measure: str | None = None
    measure_options: dict[str, str | int | float] = {}  # as `measure_settings` takes them

    def search(self, config: AutoFuseConfig) -> SearchSettings:
        from tilefwk.tuning.pending import search_settings

        return search_settings(config, trials=self.trials, sampler=self.sampler, refine=self.refine)

    def measuring(self) -> MeasureSettings | None:
        return measure_settings(self.measure, self.trials, self.on_device, **self.measure_options)


class TuneJob(SearchingJob, frozen=True):
    kind: Literal["tune"] = "tune"
    path: str  # absolute
    kv_lens: str | None = None
    inputs: dict[str, str | int] = {}  # the other options of `load`, for a serve script
    settings: dict[str, object] = {}

    @property
    def input_options(self) -> dict[str, Any]:
        return {"kv_lens": self.kv_lens, **self.inputs}


class MissesJob(SearchingJob, frozen=True):
    kind: Literal["misses"] = "misses"
    budget_seconds: int
    modules: tuple[str, ...] = ()  # that hold Triton kernels: dotted names, or absolute paths
    folder: str | None = None  # where they are imported from


class ServerJob(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["server"] = "server"
    path: str  # absolute
    budget_seconds: int
    soc: str | None = None
    toolchain: str | None = None
    options: dict[str, Any] = {}  # of `tune-server`


class VerifyJob(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["verify"] = "verify"


class RetentionJob(BaseModel, frozen=True, extra="forbid"):
    kind: Literal["retention"] = "retention"
    keep_seconds: int


Job: TypeAlias = TuneJob | MissesJob | ServerJob | VerifyJob | RetentionJob


class Schedule(BaseModel, frozen=True, extra="forbid"):
    name: str
    job: Annotated[Job, Field(discriminator="kind")]
    trigger: Cron | Interval


class AlreadyRunningError(TilefwkError):
    """Another run of the same schedule has not ended."""


def save_schedule(schedule: Schedule, *, replace: bool = False) -> None:
    path = _file(schedule.name)
    with home_write_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.parent / ".edit.lock"):
            if path.exists() and not replace:
                fix = "add --replace, or choose another name"
                raise InputError(f"the schedule {schedule.name} exists", fix)
            if not path.exists():
                with replacing(path.with_suffix(".added")) as file:
                    file.write(repr(time.time()).encode())
            with replacing(path) as file:
                file.write(schedule.model_dump_json(indent=2).encode())


def added_at(name: str) -> float:
    """Return when the schedule was added. Earlier runs under its name were another's."""
    try:
        return float(_file(name).with_suffix(".added").read_text())
    except (OSError, ValueError):  # it was written by hand, or by an older release
        return 0.0


def remove_schedule(name: str) -> None:
    with home_write_errors():
        _existing_file(name).unlink()
        _file(name).with_suffix(".added").unlink(missing_ok=True)


def read_schedule(name: str) -> Schedule:
    path = _existing_file(name)
    try:
        schedule = Schedule.model_validate_json(path.read_bytes())
        schedule.trigger.next_after(0)
    except Exception as error:  # whatever a hand's edit has done to the file or its trigger
        reason = error.errors()[0]["msg"] if isinstance(error, ValidationError) else error
        fix = "remove the schedule and add it again"
        raise InputError(f"it cannot be read ({reason})", fix, file=str(path)) from error
    return schedule.model_copy(update={"name": name})


def read_schedules() -> list[Schedule]:
    """Read the schedules, sorted by name.

    A damaged file gets a warning, and does not hide the others.
    """
    schedules = []
    for name in schedule_names():
        try:
            schedules.append(read_schedule(name))
        except InputError as error:
            log.warning("%s", error)
    return schedules


def file_versions() -> dict[str, bytes]:
    """Differs whenever a schedule has been added, changed or removed."""
    versions = {}
    for path in _folder().glob("*.json"):
        with suppress(OSError):
            versions[path.name] = path.read_bytes()
    return versions


def only_run_of(schedule: Schedule) -> AbstractContextManager[None]:
    problem = f"the schedule {schedule.name} is already running; wait for that run to end"
    return held_alone(_file(schedule.name).with_suffix(".lock"), AlreadyRunningError(problem))


def _folder() -> Path:
    return home_folder() / "schedules"


def schedule_names() -> list[str]:
    return sorted(path.stem for path in _folder().glob("*.json"))


def _file(name: str) -> Path:
    if not _NAME.fullmatch(name):
        fix = "use up to 64 letters, digits, dots, dashes and underscores"
        raise InputError(f"{name[:80]!r} cannot name a schedule", fix)
    return _folder() / f"{name}.json"


def _existing_file(name: str) -> Path:
    path, names = _file(name), schedule_names()
    if name not in names:
        fix = suggest(name, names) if names else "add one with `tilefwk schedule add`"
        raise InputError(f"there is no schedule {name}", fix)
    return path
