"""From what a run printed, returned or left in its output folder, to microseconds."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from statistics import median

from tilefwk.base.limits import MAX_MEASURED_US, MAX_REPLY_BYTES
from tilefwk.measure.command import RunFailedError

WRONG_RESULT = "wrong result"
_LABELLED = re.compile(r"\btime_us[ \t]*[:=][ \t]*([^\s,;]+)")
_LINES_READ = 1000  # from the end
_DURATION = "task duration(us)"


@dataclass(frozen=True)
class Reading:
    time_us: float
    warning: str = ""


def read_reply(reply: object, folder: Path) -> Reading:
    """`reply` is a command's output, or what a callable returned.

    msprof's table comes first: it holds the device's own time, where a program prints the host's.
    """
    said = _said(reply) if isinstance(reply, str) else reply
    if isinstance(said, Mapping):
        if not said.get("correct", True):
            raise RunFailedError(WRONG_RESULT)
        said = said.get("time_us")
    if tables := sorted(folder.rglob("OpBasicInfo*.csv")):
        return _read_tables(tables)
    if said is None:
        raise RunFailedError(f"gave no time (its reply ends {str(reply).strip()[-80:]!r})")
    return Reading(_time_us(said))


def _said(output: str) -> object:
    """The time on the last line that states one; a bare number counts on the very last alone."""
    lines = output.strip().splitlines()[-_LINES_READ:]
    fields = _json_object(output)
    for line in lines:
        if labelled := _LABELLED.search(line):
            fields["time_us"] = labelled[1].removesuffix("us")
        fields |= _json_object(line)
    with suppress(ValueError, IndexError):
        fields["time_us"] = float(lines[-1])
    return fields


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _time_us(value: object) -> float:
    if isinstance(value, str | Real) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 < float(value) <= MAX_MEASURED_US:
                return float(value)
    raise RunFailedError(f"gave {str(value)[:60]!r}, which is not a time in microseconds")


def _read_tables(tables: list[Path]) -> Reading:
    """The median launch of each kernel, added up over the kernels."""
    launches_us: dict[str, list[float]] = defaultdict(list)
    warning = ""
    for row in (row for table in tables for row in _rows(table)):
        if row.get(_DURATION, "").upper() not in ("", "NA", "N/A"):
            launches_us[row.get("op name", "")].append(_time_us(row[_DURATION]))
        with suppress(KeyError, ValueError):
            current, rated = float(row["current freq"]), float(row["rated freq"])
            if current < rated:
                warning = f"the clock is at {current:g} MHz, below the rated {rated:g} MHz"
    if not launches_us:
        raise RunFailedError(f"{tables[0].name} has no Task Duration(us)")
    return Reading(sum(map(median, launches_us.values())), warning)


def _rows(table: Path) -> Iterator[dict[str, str]]:
    try:
        if not table.is_file() or table.stat().st_size > MAX_REPLY_BYTES:
            raise RunFailedError(f"{table.name} is too large, or not a file")
        rows = csv.reader(table.read_text("utf-8-sig", errors="replace").splitlines())
        names = [name.strip().lower() for name in next(rows, [])]
        for cells in rows:
            yield dict(zip(names, map(str.strip, cells), strict=False))
    except (OSError, csv.Error) as error:
        raise RunFailedError(f"{table.name} cannot be read ({error})") from None
