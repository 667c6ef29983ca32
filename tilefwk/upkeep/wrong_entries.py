"""Taking tilings that a device has proved wrong out of the stored entries."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import SIMULATED
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.target import Target
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.plans.kernel import plan_of, untuned_plan
from tilefwk.serving.plans.keys import function_key, problem_of
from tilefwk.sim.constants import Calibration
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better, read_entries, read_same_problems, remove_entries
from tilefwk.storage.searches import read_searches
from tilefwk.upkeep.composites import rebuild_parents


def why_wrong(entry: Entry, wrong: DeviceFindings) -> str | None:
    if not (wrong and entry.recommends):
        return None
    with suppress(DamagedEntryError, IndexError):  # `cache verify` reports those
        launch = LaunchRecord.from_bytes(decode_function(entry.value).programs[0])
        is_vouched = entry.key.timing != SIMULATED and not entry.is_unchecked
        return wrong.reason(*problem_of(entry), entry.tiling, launch, is_vouched)
    return None


def retire_wrong_winners(database: Database, hashes: Sequence[str], target: Target) -> None:
    """Retire the winners of these kernels that gave a wrong result.

    That holds under any model or toolchain, since a search knows no device.
    """
    if wrong := DeviceFindings(database):
        own = (each for each in read_entries(database, hashes).values() if isinstance(each, Entry))
        related = read_same_problems(database, [each.key.problem_hash for each in own])
        retire_wrong_entries(database, related, wrong, [None, target.calibration])


def retire_wrong_entries(
    database: Database,
    entries: Iterable[Entry],
    wrong: DeviceFindings,
    calibrations: Sequence[Calibration | None],
) -> None:
    """Each wrong one among these gives way to its runner-up, or else is removed."""
    found = {each.key.hash: each for each in entries if why_wrong(each, wrong)}
    if not found:
        return
    offers = (runner_up(database, each, wrong, calibrations) for each in found.values())
    successors = {each.key.hash: each for each in offers if each}
    with database.writing() as connection:
        remove_entries(connection, sorted(found.keys() - successors.keys()))
        keep_better(connection, list(successors.values()), replace=True)
    for calibration in calibrations:
        rebuild_parents(database, list(found), calibration)


def runner_up(
    database: Database,
    entry: Entry,
    wrong: DeviceFindings,
    calibrations: Sequence[Calibration | None],
) -> Entry | None:
    """The best of a simulated entry's finalists and its default, since a graph may call it."""
    for calibration in calibrations if entry.key.timing == SIMULATED else ():
        op, target = problem_of(entry, calibration)
        if function_key(op, target) != entry.key:
            continue
        plans = [default := untuned_plan(op, target)]
        for search in read_searches(database, entry.key.hash):
            for finalist in search.summary.get("finalists", ()):
                with suppress(InputError):
                    tiling = pinned_tiling(default.template, finalist["tiling"])
                    plans.append(plan_of(default.template, default.key, tiling, "tuned"))
        right = (each for each in plans if each is default or not wrong.of_plan(each, target))
        best = min(right, key=lambda plan: plan.time_us)
        return best.to_entry(target, best.time_us, default.time_us)
    return None
