"""A profile as titled rows of text, whichever file it came from; and the rows of a CSV."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from tilefwk.base.errors import InputError
from tilefwk.workload.profile.columns import Header
from tilefwk.workload.text import TextFile

Row = tuple[int, list[str]]  # its number, and the cells


@dataclass(frozen=True)
class Sheet:
    path: str
    header: Header
    rows: Iterator[Row]
    is_text: bool  # else it is a database, which no spreadsheet has changed
    op_type: str = ""  # of all rows, where no column gives it

    @property
    def row_word(self) -> str:
        return "line" if self.is_text else "row"


def csv_sheet(file: TextFile, header: Header) -> Sheet:
    return Sheet(str(file.path), header, _rows(file, header), True, _op_type_in(file.path.stem))


def _rows(file: TextFile, header: Header) -> Iterator[Row]:
    lines = islice(file.lines(), header.line, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    line = header.line + 1
    try:
        for cells in reader:
            last_line = header.line + reader.line_num
            if last_line > line and _has_eaten_rows(cells, header):
                raise csv.Error
            yield line, cells
            line = last_line + 1
    except csv.Error:
        problem = "a quote is never closed, or a cell is too long"
        raise InputError(problem, "mend or delete the line", f"line {line}") from None


def _has_eaten_rows(cells: list[str], header: Header) -> bool:
    """A note may span lines, but it leaves the row whole and holds no row's worth of fields."""
    most_fields = max(cell.count(header.delimiter) for cell in cells if "\n" in cell)
    return len(cells) != len(header.titles) or most_fields >= len(header.titles) // 2


def _op_type_in(stem: str) -> str:
    """msmodeling names each file after its op type; people add prefixes and suffixes."""
    return max(re.findall(r"[A-Z][A-Za-z0-9]+", stem), key=len, default=stem)
