"""A profile's numbers, whichever decimal mark a spreadsheet left them with."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

_LARGEST = 1e18  # above any duration or counter; keeps their sums finite
_GROUP_MARKS = "' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_GROUPED = {
    mark: re.compile(
        rf"[1-9]\d{{0,2}}([{other}{_GROUP_MARKS}])\d{{3}}(\1\d{{3}})*([{mark}]\d*)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is 1234 or 1.234
_START = re.compile(r"(\d{1,20})(?:[.,](\d*))?", re.ASCII)


def is_missing(cell: str) -> bool:
    return cell.strip(' \t"').upper() in ("", "N/A", "NA", "#N/A", "NULL", "NAN", "NONE")


def proven_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of most cells that can be read in only one way."""
    votes = {".": 0, ",": 0}
    for cell in map(str.strip, cells):
        readings = [mark for mark in votes if read_number(cell, mark) is not None]
        if len(readings) == 1:
            votes[readings[0]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def has_ambiguous_comma(cell: str) -> bool:
    return "," in cell and _EITHER.fullmatch(cell.strip()) is not None


def read_number(cell: str, mark: str) -> float | None:
    """A number from 0 up, or None."""
    try:
        if mark == ".":
            value = float(cell)
        elif "." in cell:
            raise ValueError
        else:
            value = float(cell.replace(",", "."))
    except ValueError:
        value = math.nan
        if _GROUPED[mark].fullmatch(cell := cell.strip()):
            value = float(re.sub(rf"[^\d{mark}]", "", cell).replace(",", "."))
    return value if 0 <= value < _LARGEST else None


def read_start_ns(cell: str, mark: str) -> int | None:
    """Start times have 19 digits, more than a double holds.

    A spreadsheet leaves those that end in a tab as text, so their mark may not be the file's.
    """
    cell = cell.strip(" \t\"'=")
    if found := _START.fullmatch(cell):
        whole, part = found.groups("")
        return int(whole + (part + "000")[:3])
    if read_number(cell, mark) is None and read_number(cell, mark := ".") is None:
        return None
    return int(Decimal(re.sub(rf"[^\deE+\-{mark}]", "", cell).replace(",", ".")) * 1000)
