"""Text files as people save them: any usual encoding and line ending."""

import codecs
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TextIO

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_LINE_CHARACTERS, MAX_PROFILE_BYTES

_CHUNK_BYTES = 2**20
_STRAY_ZEROS = 4  # that text may have; a crash may also leave any number at its end
_BYTE_ORDER_MARKS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": ("a spreadsheet or a zip archive", "save it as CSV, or unpack it"),
    b"\xd0\xcf\x11\xe0": ("a spreadsheet", "save it as CSV"),
    b"\x1f\x8b": ("compressed", "unpack it"),
    b"SQLite format 3": ("a database", "export the profile as text, with `msprof --export=on`"),
}


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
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
        return self.path.open(encoding=self.encoding, errors="replace")


def text_file(path: Path) -> TextFile:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError("this is not a regular file", "save the input to a file")
        _require_at_most(status.st_size, MAX_PROFILE_BYTES)
        return TextFile(path, _encoding(path), status.st_size)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "check the path") from None


def _require_at_most(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        problem = f"the file is larger than the limit of {limit_bytes // 2**20:,} MiB"
        raise InputError(problem, "split it, or record fewer steps")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4096)
    for magic, (what, fix) in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"the file is {what}", fix)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    even_zeros, odd_zeros = head[::2].count(0), head[1::2].count(0)
    if abs(even_zeros - odd_zeros) > len(head) // 4:
        return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"
    if head.startswith(b"\0") or head.rstrip(b"\0").count(0) > _STRAY_ZEROS:
        raise InputError("the file is not text", "give a workload file or a profiler's CSV")
    # GB18030 contains GBK, which Chinese Windows saves in.
    usual = ("gb18030", "utf-8") if _is_gbk_in_disguise(head) else ("utf-8", "gb18030")
    return next((name for name in usual if _decodes(path, name)), "cp1252")


def _is_gbk_in_disguise(head: bytes) -> bool:
    """A few Chinese characters may be valid UTF-8 by chance, but then as letters nobody types."""
    try:
        head.decode("gb2312")
        letters = {letter for letter in head.decode("utf-8") if not letter.isascii()}
    except UnicodeDecodeError:
        return False
    typed = (bytes(range(128, 256)).decode(f"cp{page}", "ignore") for page in range(1250, 1259))
    return bool(letters) and max(letters) < "\u0800" and bool(letters.difference(*typed))


def _decodes(path: Path, encoding: str) -> bool:
    """A character cut by the end of the file passes: a log may still be being written."""
    decoder = codecs.getincrementaldecoder(encoding)()
    with path.open("rb") as file:
        try:
            while chunk := file.read(_CHUNK_BYTES):
                decoder.decode(chunk)
        except UnicodeDecodeError:
            return False
    return True
