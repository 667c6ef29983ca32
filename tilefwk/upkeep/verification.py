"""Checking stored entries: their bytes, their legality, and that they replay to the stored time."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED
from tilefwk.hardware.chip import known_chips
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.registry import kind_named, kind_names
from tilefwk.kinds.target import Target
from tilefwk.plans.kernel import KernelPlan, stored_plan
from tilefwk.plans.keys import function_key, model_fingerprint, problem_of
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.sim.calibrations import load_calibration, saved_calibration_names
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.entries import decode_row, wrong_columns
from tilefwk.storage.inventory import Selection, walk_entries

Timers: TypeAlias = Mapping[str, Calibration | None]
_TIME_TOLERANCE = 1e-6  # floating point differs a little between machines


@dataclass(frozen=True)
class Problem:
    hash: str
    name: str
    what: str


@dataclass(frozen=True)
class Verification:
    checked: int
    stale: int  # sound, but of a model or calibration that is gone, so their time is unchecked
    problems: tuple[Problem, ...]


def live_timers() -> Timers:
    """The fingerprints of today's model, as shipped and under each saved calibration."""
    calibrations: list[Calibration | None] = []
    for name in saved_calibration_names():
        with suppress(InputError):
            calibrations.append(load_calibration(name))
    return timers_under([*calibrations, None])


def timers_under(calibrations: Sequence[Calibration | None]) -> Timers:
    """Of every kind on every chip family. Where two give one fingerprint, the later is kept."""
    chips = {chip.npu_arch: chip for chip in known_chips().values()}.values()
    return {
        model_fingerprint(kind, Target(chip, calibration=each)): each
        for each in calibrations
        for chip in chips
        for kind in kind_names()
    }


def is_stale(timer: str, timers: Timers) -> bool:
    return timer.startswith(SIMULATED) and timer not in timers


def verify_store(database: Database) -> Verification:
    timers, problems = live_timers(), []
    checked = stale = 0
    for row in walk_entries(database, Selection()):
        checked += 1
        try:
            entry = _whole_entry(row)
            check_entry(entry, timers)
            _check_children(entry, timers, database)
            stale += is_stale(entry.key.time_source, timers)
        except DamagedEntryError as damage:
            problems.append(Problem(row["hash"], str(row["name"]), str(damage)))
    if fault := database.file_damage():
        fix = "run `tilefwk cache export`, move the file away, then run `tilefwk cache import`"
        problems.append(Problem("", database.name, f"the file is damaged ({fault}); {fix}"))
    return Verification(checked, stale, tuple(problems))


def check_entry(entry: Entry, timers: Timers) -> None:
    """All that can be checked of one entry alone. Raises DamagedEntryError."""
    op, target = problem_of(entry, timers.get(entry.key.time_source))
    function = decode_function(entry.value)
    if kind_named(op.kind).compose:
        return
    try:
        plan = stored_plan(op, target, entry, function)
    except InputError as error:
        raise DamagedEntryError(f"its op can no longer be tiled ({error})") from error
    if entry.key.time_source in timers:
        _check_time(entry, plan.time_us, plan.default.time_us)
        _check_description(entry, plan, target)


def _check_description(entry: Entry, plan: KernelPlan, target: Target) -> None:
    """Reports, exports and neighbours go by the manifest, so it must tell the truth."""
    try:
        launch = plan.template.launch(pinned_tiling(plan.template, entry.tiling))
    except InputError as error:
        raise DamagedEntryError(f"its tiling is not valid ({error.problem})") from error
    if launch != plan.launch:
        raise DamagedEntryError("its tiling is not the one in its launch record")
    if function_key(plan.op, target) != entry.key:
        raise DamagedEntryError("its key is not that of its op")


def _whole_entry(row: dict[str, Any]) -> Entry:
    entry = decode_row(row["hash"], row["blob"])
    if isinstance(entry, DamagedEntryError):
        raise entry
    if wrong := wrong_columns(row, entry):
        raise DamagedEntryError(f"these columns differ from the entry's bytes: {', '.join(wrong)}")
    return entry


def _check_children(entry: Entry, timers: Timers, database: Database) -> None:
    op, target = problem_of(entry, timers.get(entry.key.time_source))
    if kind_named(op.kind).compose and function_key(op, target) == entry.key:
        plan = serve(op, target, EntryReader(database, measured=False))
        if plan.source != "cache":
            raise DamagedEntryError("a kernel that this graph calls is missing or damaged")
        _check_time(entry, plan.time_us, plan.default_us)


def _check_time(entry: Entry, time_us: float, default_us: float) -> None:
    for what, now_us, stored_us in (
        ("it", time_us, entry.time_us),
        ("its default", default_us, entry.default_us),
    ):
        if not math.isclose(now_us, stored_us, rel_tol=_TIME_TOLERANCE):
            raise DamagedEntryError(
                f"regression: {what} replays in {now_us:.3f} us, not the stored {stored_us:.3f} us"
            )
