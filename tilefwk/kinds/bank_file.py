"""The file in which the stock MatMulV3 looks tilings up: a JSON object on each line."""

import fcntl
import json
import os
import re
import stat
import struct
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.files import replacing
from tilefwk.base.hardware import Chip

BANK_VARIABLE = "TUNE_BANK_PATH"
OPERATOR = "MatMulV3"
USUAL_KEY: dict[str, Any] = {
    **dict.fromkeys("mkn", 0),
    **{f"batch_{operand}{axis}": 1 for operand in "ab" for axis in range(1, 5)},
    "l1_fused_num": 0.0,
    "aub_double_num": 1.0,
    "bub_double_num": 1.0,
    "fused_double_operand_num": 0.0,
    **dict.fromkeys(("a_dtype", "b_dtype", "out_dtype"), 1),
    **dict.fromkeys(("a_format", "b_format", "out_format"), 2),
    **dict.fromkeys(("trans_a_flag", "trans_b_flag", "bias_flag", "reserved_bool"), False),
    **dict.fromkeys(("m_align_flag", "k_align_flag", "n_align_flag"), True),
    **{f"reserved_params{index}": 0 for index in range(1, 7)},
}
"""The key's 34 fields in the order of its bytes, each with the value of a plain fp16 product."""

_KEY = struct.Struct("<11q4f6i7?6Q")
KNOWLEDGE_FIELDS = (
    *("usedCoreNum", "singleCoreM", "singleCoreN", "singleCoreK", "baseM", "baseN", "baseK"),
    *("depthA1", "depthB1", "stepM", "stepN", "iterateOrder", "stepKa", "stepKb"),
    *("dbL0A", "dbL0B", "dbL0C", "l2MTileCnt", "l2NTileCnt", "l2MTileBlock", "l2NTileBlock"),
    *("l2IterateOrder", "tilingEnable"),
)
_MEMBERS = ("id", "info_dict", "knowledge", "op", "version")
_MOST_BYTES = 2**27  # about 100,000 records; the vendor's largest bank has 140
_WORD_MASK = 2**32 - 1
_MEND = "mend or delete that line, or choose another folder; the file is left as it is"


@dataclass(frozen=True)
class BankRecord:
    info: Mapping[str, Any]  # the fields of `USUAL_KEY`
    knowledge: Mapping[str, int]

    @property
    def key(self) -> bytes:
        """Records with equal keys serve the same products."""
        return _KEY.pack(*(self.info[name] for name in USUAL_KEY))

    @property
    def id(self) -> int:
        """The loader's hash. Its last word repeats the key's first bytes, as the vendor's does."""
        key, mixed = self.key, 271828
        whole = len(key) // 4 * 4
        for (word,) in struct.iter_unpack("<I", key[:whole] + key[:3] + key[whole : whole + 1]):
            mixed ^= (word + 0x9E3779B9 + (mixed << 6) + (mixed >> 2)) & _WORD_MASK
        mixed ^= len(key)
        return mixed ^ (mixed >> 16)

    def to_line(self) -> bytes:
        values = self.id, dict(sorted(self.info.items())), dict(self.knowledge), OPERATOR, 0
        return json.dumps(dict(zip(_MEMBERS, values, strict=True)), separators=(",", ":")).encode()

    @classmethod
    def from_line(cls, line: bytes) -> "BankRecord":
        try:
            members = json.loads(line.decode())
        except (ValueError, RecursionError):
            raise InputError("this is not a whole JSON object in UTF-8", _MEND) from None
        if not isinstance(members, dict) or not members.keys() >= {*_MEMBERS}:
            raise InputError(f"a record needs the members {', '.join(_MEMBERS)}", _MEND)
        record = cls(members["info_dict"], members["knowledge"])
        try:
            record.key  # noqa: B018
        except (KeyError, TypeError, OverflowError, struct.error):
            raise InputError("info_dict lacks a field or has a bad value", _MEND) from None
        given = record.knowledge if isinstance(record.knowledge, dict) else {}
        if lacking := [name for name in KNOWLEDGE_FIELDS if type(given.get(name)) is not int]:
            raise InputError(f"knowledge needs a whole number for {lacking[0]}", _MEND)
        return cls(record.info, {name: given[name] for name in KNOWLEDGE_FIELDS})


def bank_path(folder: Path, chip: Chip) -> Path:
    """Return where the operator looks when `BANK_VARIABLE` is this folder."""
    if not re.fullmatch(r"\w[\w-]*", chip.name):
        raise InputError(f"no bank can be named after {chip.name[:60]!r}", "check SoC_version")
    name = f"{chip.name}_{chip.cube_cores}_AiCore_{OPERATOR}_runtime_kb.json"
    return folder / chip.name / "unified_bank" / name


def read_bank(path: Path) -> list[BankRecord]:
    """Empty where there is no file. A damaged one raises an InputError that names the line."""
    with _file_errors(path):
        return [record for record, _ in _records_and_lines(path)]


def merge_into_bank(
    path: Path, records: Iterable[BankRecord], withdrawn: Container[BankRecord] = ()
) -> int:
    """Put these in the place of any with their keys, and return how many others were kept."""
    new = {record.key: record.to_line() for record in records}
    with _file_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        real = Path(os.path.realpath(path))
        with _locked(real.parent):
            kept = [
                line
                for record, line in _records_and_lines(path)
                if record.key not in new and record not in withdrawn
            ]
            if not (kept or new):  # the loader is known to take a missing file, not an empty one
                real.unlink(missing_ok=True)
                return 0
            with replacing(real) as file:
                mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
                os.fchmod(file.fileno(), mode | stat.S_IRUSR | stat.S_IWUSR)  # or it is not loaded
                file.writelines(line + b"\n" for line in (*kept, *new.values()))
    return len(kept)


def _records_and_lines(path: Path) -> Iterator[tuple[BankRecord, bytes]]:
    """Yield each record of a file with its line.

    It leaves out blank lines and an editor's byte order mark, on which the loader would stumble.
    """
    if not path.exists():
        return
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        problem = f"this is no plain file of at most {_MOST_BYTES >> 20} MiB"
        raise InputError(problem, "choose another folder", file=str(path))
    for number, text in enumerate(path.read_bytes().splitlines(), 1):
        if line := text.removeprefix(b"\xef\xbb\xbf").strip():
            try:
                yield BankRecord.from_line(line), line
            except InputError as error:
                raise InputError(error.problem, error.fix, f"line {number}", str(path)) from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Two merges take turns. The folder bears the lock, so that it holds nothing but banks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _file_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"cannot be used as a bank ({error.strerror})"
        raise InputError(problem, "check the folder", file=str(path)) from None
