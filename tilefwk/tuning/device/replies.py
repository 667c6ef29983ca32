"""From what a run printed, returned or left in its output folder, to microseconds."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from tilefwk.base.limits import MAX_REPLY_BYTES
from tilefwk.storage.measurements import WRONG_RESULT as WRONG_RESULT
from tilefwk.tuning.device.command import RunFailedError
from tilefwk.tuning.device.durations import microseconds

_LABELLED = re.compile(r"\btime_us[ \t]*[:=][ \t]*(\S.*)")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_YES = ("true", "yes", "ok", "pass", "passed", "1")
_NO = ("false", "no", "fail", "failed", "0")
_DENIAL = re.compile(
    rf"""\bcorrect["']?\s{{0,99}}[:=]\s{{0,99}}["']?({"|".join(_NO)})(?!\w|\.\d)""", re.IGNORECASE
)
_DURATION = "task duration(us)"


@dataclass(frozen=True)
class Reading:
    time_us: float
    warning: str = ""


def read_reply(reply: object, folder: Path) -> Reading:
    """`reply` is a command's output, or what a callable returned.

    msprof's table comes first: it holds the device's own time, where a program prints the host's.
    """
    if owns_up(reply):
        raise RunFailedError(WRONG_RESULT + _stated_reason(reply))
    if tables := sorted(folder.rglob("OpBasicInfo*.csv")):
        return _read_tables(tables)
    said = _timed_fields(reply) if isinstance(reply, str) else reply
    fields = said if isinstance(said, Mapping) else {"time_us": said}
    if fields.get("time_us") is None:
        raise RunFailedError(f"gave no time (its reply ends {str(reply).strip()[-80:]!r})")
    return Reading(microseconds(fields["time_us"], fields.get("unit")))


def owns_up(reply: object) -> bool:
    """Whether it says anywhere that the result is wrong. No later word takes that back."""
    if isinstance(reply, str):
        text = _COLOURS.sub("", reply)
        objects = (_json_object(each) for each in (text, *text.splitlines()) if "correct" in each)
        return bool(_DENIAL.search(text)) or any(map(owns_up, objects))
    return isinstance(reply, Mapping) and not is_affirmed(reply.get("correct", True))


def _stated_reason(reply: object) -> str:
    objects = map(_json_object, reply.splitlines()) if isinstance(reply, str) else [reply]
    said = (each.get("reason") for each in objects if isinstance(each, Mapping) and owns_up(each))
    return next((f" ({reason!s:.200})" for reason in said if reason), "")


def is_affirmed(verdict: object) -> bool:
    """Raises RunFailedError for what is neither yes nor no: being non-empty proves nothing."""
    if isinstance(verdict, Mapping) and "correct" in verdict:
        return is_affirmed(verdict["correct"])
    if isinstance(verdict, str):
        if (word := verdict.strip().lower()) in (*_YES, *_NO, ""):
            return word in _YES
    elif hasattr(verdict, "__bool__") or not isinstance(verdict, Collection):
        with suppress(ValueError, RuntimeError):  # of an array or a tensor with several elements
            return bool(verdict) and verdict == verdict  # NaN is no yes
    raise RunFailedError(f"gave the verdict {str(verdict)[:60]!r}, which is not true or false")


def _timed_fields(output: str) -> Mapping[str, object]:
    """Of the last line that states a time; a bare number counts on the very last alone."""
    text = _COLOURS.sub("", output).strip()
    lines = text.splitlines()
    with suppress(ValueError, IndexError):
        return {"time_us": float(lines[-1])}
    if "time_us" in (whole := _json_object(text)):
        return whole
    for line in (each for each in reversed(lines) if "time_us" in each):
        if "time_us" in (fields := _json_object(line)):
            return fields
        if labelled := _LABELLED.search(line):
            return {"time_us": labelled[1]}
    return {}


def _json_object(text: str) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(text), dict):
            return found
    return {}


def _read_tables(tables: list[Path]) -> Reading:
    """The median launch of each kernel, added up over the kernels."""
    launches_us: dict[str, list[float]] = defaultdict(list)
    warning = ""
    for row in (row for table in tables for row in _rows(table)):
        if row.get(_DURATION, "").upper() not in ("", "NA", "N/A"):
            launches_us[row.get("op name", "")].append(microseconds(row[_DURATION]))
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
            if any(map(str.strip, cells[len(names) :])):  # as after a decimal comma
                raise RunFailedError(f"{table.name} has a row with more cells than its header")
            yield dict(zip(names, map(str.strip, cells), strict=False))
    except (OSError, csv.Error) as error:
        raise RunFailedError(f"{table.name} cannot be read ({error})") from None
