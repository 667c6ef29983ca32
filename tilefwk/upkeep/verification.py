"""Checking stored entries: their bytes, their legality, and that they replay to the stored time."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.base.grouping import Steps, in_step, pages
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED, FunctionKey
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.pinning import pinned_tiling, tiling_of
from tilefwk.kinds.registry import kind_named
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.planner import serve
from tilefwk.serving.plans.kernel import KernelPlan, stored_plan
from tilefwk.serving.plans.keys import function_key, problem_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import decode_row, wrong_columns
from tilefwk.storage.inventory import Selection, walk_entries
from tilefwk.upkeep.states import STALE, UNKNOWN, EntryStates
from tilefwk.upkeep.wrong_entries import why_wrong

_TIME_TOLERANCE = 1e-6  # floating point differs a little between machines


@dataclass(frozen=True)
class EntryFault:
    hash: str
    name: str
    what: str


@dataclass(frozen=True)
class Verification:
    checked: int
    stale: int  # sound, but of a model or calibration that is gone, so their time is unchecked
    problems: tuple[EntryFault, ...]
    unknown: int = 0  # of a kind that this version lacks, so only their bytes are checked


def verify_store(database: Database) -> Verification:
    states, wrong = EntryStates(database), DeviceFindings(database)
    problems: list[EntryFault] = []
    counts: Counter[str] = Counter()

    def fault_of(row: dict[str, Any]) -> Steps[EntryFault | None]:
        try:
            entry = _whole_entry(row)
            state = states.of_entry(entry)
            is_graph = states.can_simulate(entry) and kind_named(entry.kind).compose
            yield from checks_of(entry, states)
            if is_graph:
                _check_children(entry, states, database)
            if reason := why_wrong(entry, wrong):
                raise DamagedEntryError(f"its tiling is never served, as it gave a {reason}")
        except DamagedEntryError as damage:
            return EntryFault(row["hash"], str(row["name"]), str(damage))
        counts[state] += 1
        return None

    for rows in pages(walk_entries(database, Selection())):
        problems += filter(None, in_step(fault_of, rows, itemgetter("kind")))
    checked = counts.total() + len(problems)
    if fault := database.file_damage():
        fix = "run `tilefwk cache export`, move the file away, then run `tilefwk cache import`"
        problems.append(EntryFault("", database.name, f"the file is damaged ({fault}); {fix}"))
    return Verification(checked, counts[STALE], tuple(problems), counts[UNKNOWN])


def checks_of(entry: Entry, states: EntryStates) -> Steps[None]:
    """Check all that can be checked of one entry alone. Raises DamagedEntryError."""
    function, state = decode_function(entry.value), states.of_entry(entry)
    if state == UNKNOWN:
        return
    op, target = problem_of(entry, states.calibration_of(entry))
    is_outdated = entry.key.timing == SIMULATED and not states.can_simulate(entry)
    if kind_named(op.kind).compose or is_outdated:  # an older template may have made its bytes
        return
    try:
        key = function_key(op, target)
        yield
        plan = stored_plan(op, target, entry, function)
    except InputError as error:
        raise DamagedEntryError(f"its op can no longer be tiled ({error})") from error
    if entry.key.timing != SIMULATED:
        return
    yield
    plan = replace(plan, entry=None)  # which takes no figure from the entry
    default = plan if plan.launch == plan.default.launch else plan.default
    yield
    _check_time(entry, plan.time_us, default.time_us)
    yield
    _check_description(entry, plan, key)


def _check_description(entry: Entry, plan: KernelPlan, key: FunctionKey) -> None:
    """Reports, exports and neighbours go by the manifest, so it must tell the truth."""
    if _described_launch(entry, plan) != plan.launch:
        raise DamagedEntryError("its tiling is not the one in its launch record")
    if entry.has_outline and not (
        entry.outline == list(plan.outline) and _agree(entry.references_us, plan.references_us)
    ):
        raise DamagedEntryError("its bottleneck, cores or yardsticks are not the simulated ones")
    if (key, key.family_hash) != (entry.key, entry.key.family_hash):
        raise DamagedEntryError("its key is not that of its op")


def _described_launch(entry: Entry, plan: KernelPlan) -> LaunchRecord:
    template = plan.template
    if entry.tiling == plan.default.tiling:
        return plan.default.launch
    try:
        tiling = tiling_of(template, entry.tiling) or pinned_tiling(template, entry.tiling)
    except InputError as error:
        raise DamagedEntryError(f"its tiling is not valid ({error.problem})") from error
    return template.launch(tiling)


def _agree(stored_us: dict[str, float], now_us: dict[str, float]) -> bool:
    return stored_us.keys() == now_us.keys() and all(
        math.isclose(now_us[name], stored_us[name], rel_tol=_TIME_TOLERANCE) for name in now_us
    )


def _whole_entry(row: dict[str, Any]) -> Entry:
    entry = decode_row(row["hash"], row["blob"])
    if isinstance(entry, DamagedEntryError):
        raise entry
    if wrong := wrong_columns(row, entry):
        raise DamagedEntryError(f"these columns differ from the entry's bytes: {', '.join(wrong)}")
    return entry


def _check_children(entry: Entry, states: EntryStates, database: Database) -> None:
    op, target = problem_of(entry, states.calibration_of(entry))
    if function_key(op, target) == entry.key:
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
