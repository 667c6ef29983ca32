"""Text files as people save them: any usual encoding and line ending."""

import io
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TextIO

from tilefwk.base.errors import InputError
from tilefwk.base.files import note_input
from tilefwk.base.limits import MAX_LINE_CHARACTERS, MAX_PROFILE_BYTES
from tilefwk.base.text import decoded

_HEAD_CHARACTERS = 1000
_NOT_TEXT = {
    b"PK\x03\x04": ("a spreadsheet or a zip archive", "save it as CSV, or unpack it"),
    b"\xd0\xcf\x11\xe0": ("a spreadsheet", "save it as CSV"),
    b"\x1f\x8b": ("compressed", "unpack it"),
    b"SQLite format 3": ("a database", "export the profile as text, with `msprof --export=on`"),
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    utf_8: bytes = field(repr=False)  # a str takes four bytes a letter if any one is rare
    size_bytes: int

    def read(self, characters: int = -1) -> str:
        with self._open() as file:
            return file.read(characters)

    def lines(self) -> Iterator[str]:
        with self._open() as file:
            read_line = partial(file.readline, MAX_LINE_CHARACTERS)
            for number, line in enumerate(iter(read_line, ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    problem = f"the line reaches the limit of {MAX_LINE_CHARACTERS:,} characters"
                    raise InputError(problem, "keep one record on each line", f"line {number}")
                yield line

    def require_at_most(self, limit_bytes: int) -> None:
        _require_at_most(self.size_bytes, limit_bytes)

    def _open(self) -> TextIO:
        return io.TextIOWrapper(io.BytesIO(self.utf_8), "utf-8")


def text_file(path: Path) -> TextFile:
    note_input(path)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("this is not a regular file", "save the input to a file")
        _require_at_most(status.st_size, MAX_PROFILE_BYTES)
        return TextFile(path, _text(path).encode(), status.st_size)
    except OSError as error:
        is_example = path.parts[:1] == ("examples",) and not Path("examples").exists()
        fix = "`tilefwk examples` writes the manual's files" if is_example else "check the path"
        raise InputError(f"cannot be read ({error.strerror})", fix) from None


def _require_at_most(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        problem = f"the file is larger than the limit of {limit_bytes // 2**20:,} MiB"
        raise InputError(problem, "split it, or record fewer steps")


def _text(path: Path) -> str:
    data = path.read_bytes()
    for magic, (what, fix) in _NOT_TEXT.items():
        if data.startswith(magic):
            raise InputError(f"the file is {what}", fix)
    text = decoded(data)
    if text[:_HEAD_CHARACTERS].count("\0") > min(len(text), _HEAD_CHARACTERS) // 4:
        problem = "the file is not text, or is UTF-16 without a byte order mark"
        raise InputError(problem, "save the file as UTF-8")
    return text
