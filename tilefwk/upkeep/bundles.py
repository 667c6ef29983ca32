"""Moving entries between stores, with their device runs and all that is known to be wrong."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.base.grouping import Steps, in_step, pages
from tilefwk.cache.blobs import decode_function
from tilefwk.cache.bundle import read_bundle, read_notes, write_bundle
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED, canonical_json, timing_of
from tilefwk.serving.device_findings import DeviceFindings
from tilefwk.serving.plans.keys import entry_runs_hash
from tilefwk.storage.database import Database
from tilefwk.storage.entries import decode_row, keep_better, read_entries, remove_entries
from tilefwk.storage.inventory import Selection, hashes_with_tilings, walk_entries
from tilefwk.storage.measurements import (
    Measurement,
    merge_measurement,
    read_measurements,
    read_wrong_measurements,
)
from tilefwk.storage.time_sources import read_time_sources, save_time_sources
from tilefwk.upkeep.composites import rebuild_parents
from tilefwk.upkeep.states import CURRENT, UNKNOWN, EntryStates
from tilefwk.upkeep.verification import checks_of
from tilefwk.upkeep.wrong_entries import retire_wrong_entries, runner_up, why_wrong

log = logging.getLogger(__name__)

_MOST_HELD_ENTRIES = 4000  # about 14 MB; a larger bundle is read once to check and once to store


class _Note(BaseModel):
    """What a bundle holds beside its entries."""

    model_config = ConfigDict(allow_inf_nan=False)

    time_sources: list[str] = []  # toolchains, and the fingerprints of calibrations in use
    kernel_hash: str = Field("", pattern="^[0-9a-f]{16}$")
    runs: list[Measurement] = []


def export_bundle(database: Database, selection: Selection, path: Path) -> int:
    """Write the selected entries, with the kernels that the graphs among them call.

    With none, it raises an InputError and leaves the file as it was.
    """
    states, measured = EntryStates(database), set()
    sources = {each for each in read_time_sources(database) if timing_of(each) == MEASURED}

    def noted_entries() -> Iterator[Entry]:
        entry = None
        for entry in _sound_entries(database, selection):
            if entry.key.timing == MEASURED:
                measured.add(entry_runs_hash(entry))
                sources.add(entry.key.time_source)
            elif states.of_entry(entry) == CURRENT and (
                states.calibration_of(entry) or not states.can_simulate(entry)
            ):
                sources.add(entry.key.time_source)
            yield entry
        if entry is None:
            problem = f"the store {database.name} has no such entries, so nothing was written"
            fix = "check TILEFWK_HOME or TILEFWK_DB, and what you select"
            raise InputError(problem, fix, file=str(path))

    def notes() -> Iterator[str]:
        yield canonical_json({"time_sources": sorted(sources)})
        for name in sorted(measured):
            yield _runs_note(name, read_measurements(database, name))
        for name, run in read_wrong_measurements(database):
            if name not in measured:
                yield _runs_note(name, [run])

    return write_bundle(path, noted_entries(), notes())


def import_bundle(database: Database, path: Path) -> Counter[str]:
    """Merge, keeping the better of two entries. Nothing is stored unless all of it is sound.

    Counts the entries that were `added`, `improved` and `kept`. Where there are any, it also counts
    those left out as `wrong`, and those taken unchecked since their kind is `unknown`.
    """
    states = EntryStates(database)
    counts = Counter({"added": 0, "improved": 0, "kept": 0})
    first = list(islice(read_bundle(path), _MOST_HELD_ENTRIES))
    entries = first.copy if len(first) < _MOST_HELD_ENTRIES else partial(read_bundle, path)
    _check_bundle(path, entries(), states)
    wrong = _merge_notes(database, path, states)
    changed: list[str] = []
    for some in pages(_right_entries(database, entries(), wrong, states, counts)):
        changed += (hashes := [each.key.hash for each in some])
        stored = read_entries(database, hashes)
        damaged = [name for name, each in stored.items() if not isinstance(each, Entry)]
        with database.writing() as connection:
            remove_entries(connection, damaged)
            keep_better(connection, some)
    for calibration in states.calibrations:
        rebuild_parents(database, changed, calibration)
    return counts


def _check_bundle(path: Path, entries: Iterable[Entry], states: EntryStates) -> None:
    def fault_of(entry: Entry) -> Steps[str]:
        try:
            yield from checks_of(entry, states)
        except DamagedEntryError as damage:
            return str(damage)
        return ""

    # Each kind has a time source of its own.
    checked = (in_step(fault_of, page, attrgetter("key.time_source")) for page in pages(entries))
    for number, fault in enumerate(chain.from_iterable(checked), 1):
        if fault:
            fix = "run `tilefwk cache verify` where it was made; nothing was imported"
            raise InputError(fault, fix, f"entry {number}", str(path))


def _sound_entries(database: Database, selection: Selection) -> Iterator[Entry]:
    seen: set[str] = set()
    callees: set[str] = set()
    for row in walk_entries(database, selection):
        entry = decode_row(row["hash"], row["blob"])
        if isinstance(entry, Entry):
            seen.add(row["hash"])
            callees.update(decode_function(entry.value).callees())
            yield entry
        else:
            log.warning("entry %s is damaged, and is left out: %s", row["hash"], entry)
    yield from _stored(database, sorted(callees - seen))


def _stored(database: Database, hashes: Sequence[str]) -> list[Entry]:
    return [each for each in read_entries(database, hashes).values() if isinstance(each, Entry)]


def _runs_note(kernel_hash: str, runs: Sequence[Measurement]) -> str:
    return canonical_json({"kernel_hash": kernel_hash, "runs": list(map(asdict, runs))})


def _merge_notes(database: Database, path: Path, states: EntryStates) -> DeviceFindings:
    """Store a bundle's notes before any entry, so that no wrong one is served for a moment."""
    try:
        notes = [_Note.model_validate_json(each) for each in read_notes(path)]
    except ValidationError:
        raise InputError("its runs cannot be read", "export it again", file=str(path)) from None
    with database.writing() as connection:
        for note in notes:
            save_time_sources(connection, note.time_sources)
            for run in note.runs:
                merge_measurement(connection, note.kernel_hash, run)
    tilings = {canonical_json(run.tiling) for note in notes for run in note.runs if run.is_wrong}
    wrong = DeviceFindings(database)
    suspects = _stored(database, hashes_with_tilings(database, sorted(tilings)))
    retire_wrong_entries(database, suspects, wrong, states.calibrations)
    return wrong


def _right_entries(
    database: Database,
    entries: Iterable[Entry],
    wrong: DeviceFindings,
    states: EntryStates,
    counts: Counter[str],
) -> Iterator[Entry]:
    for page in pages(entries):
        some = {each.key.hash: each for each in page}
        stored = {each.key.hash: each for each in _stored(database, list(some))}
        for name, entry in some.items():
            if reason := why_wrong(entry, wrong):
                message = "the entry of %s is left out: its tiling %s gave a %s"
                log.warning(message, entry.name, canonical_json(entry.tiling), reason)
                counts["wrong"] += 1
                with suppress(InputError):
                    yield from filter(
                        None, [runner_up(database, entry, wrong, states.calibrations)]
                    )
                continue
            is_better = name in stored and entry.time_us < stored[name].time_us
            counts["improved" if is_better else "kept" if name in stored else "added"] += 1
            if states.of_entry(entry) == UNKNOWN:
                counts[UNKNOWN] += 1
            yield entry
