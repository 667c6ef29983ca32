"""Writing files: whole or not at all, and never over the store or an input."""

import errno
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote

from tilefwk.base.errors import InputError
from tilefwk.base.home import database_url, home_folder

_SQLITE_MAGIC = b"SQLite format 3\0"
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_OTHER_NAME = "choose another name"
_command_inputs: set[Path] | None = None


def protect_inputs() -> None:
    """Make every file that is read from now on an input that no output may replace.

    A command calls it. A program that uses the library may well read a file and then write it.
    """
    global _command_inputs
    _command_inputs = set()


def note_input(path: Path) -> None:
    if _command_inputs is not None:
        _command_inputs.add(path.absolute())


def write_output(path: Path, content: bytes, inputs: Iterable[Path] = ()) -> None:
    with output_file(path, inputs) as file:
        file.write(content)


@contextmanager
def output_file(path: Path, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Open a file that the user named, as `replacing` does, unless it is a store or an input."""
    try:
        if os.path.abspath(path).startswith(("/dev/std", "/dev/fd/")) or _is_stream(path):  # noqa: PTH100
            with path.open("ab") as stream:  # nothing can take its place
                yield stream
            return
        _refuse_if_precious(path, [*inputs, *(_command_inputs or ())])
        with replacing(path) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = f"free some space, or {_OTHER_NAME}" if is_full else "check the file and its folder"
        raise InputError(f"cannot be written ({error.strerror})", fix, file=str(path)) from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a hidden draft, which takes the place of `path` once it is whole and on the disk.

    A link is followed, and an earlier file hands on its permissions.
    """
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".{os.urandom(8).hex()}.draft")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _refuse_if_store(path: Path) -> None:
    """Raise if `path` is a file of the store, without opening it: that would drop its locks."""
    named = re.findall(r"^sqlite[^:]*:///(?:file:)?([^?]+)", database_url())
    for store in (home_folder() / "tilefwk.db", *(Path(unquote(n)).expanduser() for n in named)):
        if any(_is_same(path, Path(f"{store}{suffix}")) for suffix in _SQLITE_SUFFIXES):
            raise InputError("this is the store itself", _OTHER_NAME, file=str(path))


def _refuse_if_precious(path: Path, inputs: Iterable[Path]) -> None:
    _refuse_if_store(path)
    if not path.exists():
        return
    if any(_is_same(path, each) for each in inputs):
        raise InputError("this is the input itself", _OTHER_NAME, file=str(path))
    if starts_with(path, _SQLITE_MAGIC):  # another home's store, a copy of one, or a profile
        raise InputError("this is a database, which no output replaces", _OTHER_NAME, "", str(path))
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def _is_same(path: Path, other: Path) -> bool:
    with suppress(OSError):
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()
