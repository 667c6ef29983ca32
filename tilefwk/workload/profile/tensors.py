"""A row's shapes, dtypes and formats."""

import re
from functools import lru_cache
from itertools import zip_longest

from tilefwk.base.dtypes import parse_dtype
from tilefwk.base.errors import InputError
from tilefwk.kinds.profiled import Slot
from tilefwk.workload.profile.numbers import is_missing

_PLAIN_FORMATS = {"ND", "NCL", "NCHW", "NHWC", "NCDHW", "NDHWC", "HWCN", "DHWCN", "RESERVED"}
_CELL_FORMS = (  # of one tensor's shape, dtype and format, also where tilefwk cannot use them
    re.compile(r"-?\d+(,-?\d+)*"),
    re.compile(r"[A-Z0-9_]+"),
    re.compile(
        r"FRACTAL_[A-Z0-9_]+|(?!(ND){2})[NCDHW][NCDHWLO0-9]+(_[A-Z0-9]+)*|RESERVED|UNDEFINED"
    ),
)
_SHAPE = re.compile(r"\d{1,19}(,\d{1,19})*", re.ASCII)
# A spreadsheet takes a lone shape for a number unless it is quoted twice, as the profiler's are:
# 4096,1024 comes back as 40,961,024 or 4096.1024 or 4.1E+07, and 4096,1000 as 4096,1.
_SURELY_REWRITTEN = re.compile(r"[\d,]*(,0\d+[\d,]*|\.[\d.,]+|[\d.,]*E\+\d+)", re.IGNORECASE)
_PERHAPS_REWRITTEN = {
    ".": re.compile(r"\d{4,}|\d{1,3}(,\d{3})+"),
    ",": re.compile(r"\d+,\d+"),
}
_NUMBERED_DTYPES = {  # aclDataType's values, which the rows of Triton kernels may hold
    **{"0": "fp32", "1": "fp16", "2": "int8", "3": "int32", "4": "uint8", "6": "int16"},
    **{"9": "int64", "10": "uint64", "11": "fp64", "12": "bool", "27": "bf16", "29": "int4"},
}
_LONGEST_NUMBER = 40
_USE_ORIGINAL = "use the profiler's original file, or import the shape columns as text"


class MangledCellError(InputError):
    """A cell holds what no profiler writes there."""


def surely_rewritten(shapes: str) -> bool:
    return len(shapes) < _LONGEST_NUMBER and bool(_SURELY_REWRITTEN.fullmatch(shapes.strip()))


def require_intact(shapes: str, spreadsheet_mark: str | None) -> None:
    """`spreadsheet_mark` is the decimal mark, where a spreadsheet surely saved the file."""
    if surely_rewritten(shapes):
        raise InputError("a spreadsheet turned its shape into a number", _USE_ORIGINAL)
    if spreadsheet_mark and _PERHAPS_REWRITTEN[spreadsheet_mark].fullmatch(shapes.strip()):
        raise InputError("a spreadsheet may have rewritten its shape as a number", _USE_ORIGINAL)


def read_slots(side: str, shapes: str, dtypes: str, formats: str) -> tuple[Slot, ...]:
    """Read the three cells of one side, which is `Input` or `Output`."""
    if is_missing(shapes) and is_missing(dtypes):
        return ()
    if is_missing(shapes) and shapes.strip(' \t"'):
        return ()  # N/A, where an empty cell would be a scalar
    cells = {"Shapes": shapes, "Data Types": dtypes, "Formats": formats}
    by_cell = list(map(_split, cells.values()))
    for (title, cell), form, own in zip(cells.items(), _CELL_FORMS, by_cell, strict=True):
        words = (word.removeprefix("FORMAT_") for word in own)
        if not all(form.fullmatch(word) or is_missing(word) for word in words):
            problem = f"the cell `{side} {title}` cannot be read: {cell[:40]!r}"
            raise MangledCellError(problem, "use the profiler's original file")
    return tuple(_slot(*part) for part in zip_longest(*by_cell, fillvalue=""))


def _split(cell: str) -> list[str]:
    return "".join(cell.split()).replace('"', "").upper().split(";")


@lru_cache(maxsize=1024)  # one kernel writes the tensor that the next ones read
def _slot(shape: str, dtype: str, layout: str) -> Slot:
    if shape and not _SHAPE.fullmatch(shape):
        raise InputError(f"the shape {shape[:40]!r} is not a list of known sizes")
    layout = re.sub(r"^FORMAT_|(?<=_NZ)_C0_\d+$", "", layout)
    undefined = is_missing(dtype) or dtype.endswith("UNDEFINED")
    return Slot(
        shape=tuple(map(int, shape.split(","))) if shape else (),
        dtype=None if undefined else _dtype(dtype),
        format="ND" if is_missing(layout) or layout in _PLAIN_FORMATS else layout,
    )


def _dtype(spelling: str) -> str:
    if spelling.endswith("E8M0"):  # the exponent byte that scales a block of MXFP8
        return "uint8"
    try:
        return parse_dtype(_NUMBERED_DTYPES.get(spelling, spelling))
    except InputError:
        raise InputError(f"tilefwk does not model the dtype {spelling[:40]!r}") from None
