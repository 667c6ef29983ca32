"""A bundle: entries in one file, to carry to a machine with no access to the store.

After the magic and the version come the entries, then the notes. Each is a list of records, every
one after its length, and ends with a length of zero. A note is JSON text after its digest.
"""

import json
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.base.files import output_file, starts_with
from tilefwk.cache import format_2
from tilefwk.cache.entry import Entry
from tilefwk.cache.format_1 import UNSOUND, upgrade_entry, was_calibrated
from tilefwk.cache.key import MEASURED, canonical_json, digest, timing_of

_MAGIC = b"TFWKBNDL"
_VERSION = 3
_WORD = struct.Struct("<I")
_MAX_ENTRY_BYTES = 64 * 2**20
_FIX = "copy it again, or make it again with `tilefwk cache export`"


def write_bundle(path: Path, entries: Iterable[Entry], notes: Iterable[str] = ()) -> int:
    """Write a bundle, in the place of nothing but a bundle, and return its count of entries."""
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 (Path.exists may raise)
        raise InputError("this is not a file", "choose another name", file=str(path))
    written = 0
    with output_file(path) as file:
        if path.exists() and path.stat().st_size and not starts_with(path, _MAGIC):
            problem = "this is not a bundle, and a bundle replaces only a bundle"
            raise InputError(problem, "choose another name, or remove the file", file=str(path))
        file.write(_MAGIC + _WORD.pack(_VERSION))
        for entry in entries:
            data = entry.to_bytes()
            file.write(_WORD.pack(len(data)) + data)
            written += 1
        file.write(_WORD.pack(0))
        for note in notes:
            data = f"{digest(note)} {note}".encode()
            file.write(_WORD.pack(len(data)) + data)
        file.write(_WORD.pack(0))
    return written


def read_bundle(path: Path) -> Iterator[Entry]:
    records = (each for each in _contents(path) if isinstance(each, bytes))
    for number, record in enumerate(records, 1):
        try:
            yield Entry.from_bytes(record)
        except DamagedEntryError as damage:
            raise InputError(str(damage), _FIX, f"entry {number}", str(path)) from None


def read_notes(path: Path) -> Iterator[str]:
    return (each for each in _contents(path) if isinstance(each, str))


def _contents(path: Path) -> Iterator[bytes | str]:
    """Yield the bytes of each entry in today's format, and then the notes."""
    try:
        if path.exists() and not path.is_file():  # a pipe would hang the second reading
            raise InputError("this is not a file", "save the bundle, and give its path")
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC:
                raise InputError("this is not a bundle", "make one with `tilefwk cache export`")
            if (version := _read_word(file)) not in _READERS:
                raise InputError(f"its format is {version}", "upgrade tilefwk, or " + _FIX)
            yield from _READERS[version](file)
            if file.read(1):
                raise InputError("there are bytes after its end", _FIX)
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
        raise InputError(problem, "check the path", file=str(path)) from error
    except InputError as error:
        raise InputError(error.problem, error.fix, error.place, str(path)) from None


def _notes(file: BinaryIO) -> Iterator[str]:
    for number, record in enumerate(_records(file), 1):
        checksum, _, note = record.decode(errors="replace").partition(" ")
        if checksum != digest(note):
            raise InputError("the stored bytes fail their checksum", _FIX, f"note {number}")
        yield note


def _in_format_3(file: BinaryIO) -> Iterator[bytes | str]:
    yield from _records(file)
    yield from _notes(file)


def _in_format_2(file: BinaryIO) -> Iterator[bytes | str]:
    """Read it twice, since the notes say which entries had their output checked."""
    start, checked = file.tell(), set()
    for _ in _records(file):
        pass
    for note in _notes(file):
        with suppress(*UNSOUND):  # the importer says what is amiss
            fields = json.loads(note)
            runs = (run | {"hash": fields["kernel_hash"]} for run in fields["runs"])
            checked |= format_2.checked_tilings(runs)
    file.seek(start)
    yield from (_from_format_2(record, checked) for record in _records(file))
    yield from _notes(file)


def _from_format_2(record: bytes, checked: set[tuple[str, str]]) -> bytes:
    return old.to_bytes({}) if (old := format_2.upgrade_entry(record, checked)) else record


def _in_format_1(file: BinaryIO) -> Iterator[bytes | str]:
    """Read it twice, since a graph may come before the kernels that it calls."""
    start, new_hashes, sources = file.tell(), {}, set()
    for entry in map(upgrade_entry, _records(file)):
        if entry is None:  # the second reading says what is amiss
            break
        new_hashes[entry.old_hash] = entry.hashes["hash"]
        sources.add(entry.key["time_source"])
    file.seek(start)
    yield from (
        _from_format_2(old.to_bytes(new_hashes), set())
        if (old := upgrade_entry(record))
        else record
        for record in _records(file)
    )
    noted = [each for each in sources if timing_of(each) == MEASURED or was_calibrated(each)]
    yield canonical_json({"time_sources": sorted(noted)})


_READERS = {1: _in_format_1, 2: _in_format_2, 3: _in_format_3}


def _records(file: BinaryIO) -> Iterator[bytes]:
    while length := _read_word(file):
        yield file.read(min(length, _MAX_ENTRY_BYTES))


def _read_word(file: BinaryIO) -> int:
    data = file.read(_WORD.size)
    if len(data) < _WORD.size:
        raise InputError("the bundle is cut short", _FIX)
    return int(_WORD.unpack(data)[0])
