"""From what a run printed, returned or left in its output folder, to microseconds."""

import csv
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from statistics import median

from tilefwk.base.limits import MAX_MEASURED_US, MAX_REPLY_BYTES
from tilefwk.storage.measurements import WRONG_RESULT
from tilefwk.tuning.device.runner import Reading, RunFailedError

_LABELLED = re.compile(r"\btime_us[ \t]*[:=][ \t]*(\S.*)")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_YES = ("true", "yes", "ok", "pass", "passed", "1")
_NO = ("false", "no", "fail", "failed", "0")
_VERDICT = r"""(?i)\bcorrect["']?\s{0,99}[:=]\s{0,99}["']?(%s)(?!\w|\.\d)"""
_DENIAL, _APPROVAL = (re.compile(_VERDICT % "|".join(words)) for words in (_NO, _YES))
_DURATION = "task duration(us)"

_SPELLINGS = {
    1e-3: "ns nsec nsecs nanos nanosecond nanoseconds 纳秒",
    1.0: "us μs usec usecs μsec micros microsecond microseconds 微秒",
    1e3: "ms msec msecs millis millisecond milliseconds 毫秒",
    1e6: "s sec secs second seconds 秒",
}
_MICROSECONDS = {unit: us for us, units in _SPELLINGS.items() for unit in units.split()}
_NUMBER = re.compile(r"[+-]?(?:\d(?:_?\d)*\.?\d*|\.\d+)(?:e[+-]?\d+)?")
# What shows that the number goes on: 1,250 and 2,99; 1:30; 1 250; 1.25 e3; 1.25 x 10^3; 1 / 8.
_GOES_ON = re.compile(r"[^\w\s;|(±]\d|\s*(?:e[+-]?|[x\u00d7*^/]\s*)\d+(?![\d.]*\s*[a-z])")
_GROUPED = re.compile(r"\d{1,3}[^\S\t]\d{3}(?!\d)")
# The next word, unless it is the name of another field.
_WORD = re.compile(r"\s*[(\[]?\s*([^\W\d_]+|%)(?![\w-]*\s*[:=])(?!\w)")
_OTHER_UNIT = re.compile(
    r"%|[kmhd]|[pf]s|hrs?|cyc|clk|(?:cycle|tick|clock|minute|hour|thousand|million)s?|mins"
    r"|\w*sec(?:ond)?s?|(?:milli|micro|nano)\w*|[kmgt]?(?:hz|flops?|ops|i?b)|\w*(?:秒|分钟|周期)"
)
_SMALLER_PART = re.compile(rf"\s*\d[\d.]*\s*(?:{'|'.join(_MICROSECONDS)})\b")  # 1 s 250 ms
_SPREAD = re.compile(r"\s*\(?(?:±|\+/?-)\s*\d[\d.]*(?![\d.]|\s*%)\)?")  # 1.25 ± 0.02 ms
_SEPARATOR = re.compile(r"$|[\s,;|()\[\]}.±]|\+/?-")
_LONGEST_TEXT = 400


def read_reply(reply: object, folder: Path) -> Reading:
    """Reads a run's time from a command's output, or from what a callable returned.

    msprof's table comes first: it holds the device's own time, where a program prints the host's.
    """
    if owns_up(reply):
        raise RunFailedError(WRONG_RESULT + _stated_reason(reply))
    if isinstance(reply, str):
        is_checked = bool(_APPROVAL.search(_COLOURS.sub("", reply)))
    else:
        is_checked = isinstance(reply, Mapping) and "correct" in reply
    if tables := sorted(folder.rglob("OpBasicInfo*.csv")):
        return replace(_read_tables(tables), is_checked=is_checked)
    said = _timed_fields(reply) if isinstance(reply, str) else reply
    fields = said if isinstance(said, Mapping) else {"time_us": said}
    if fields.get("time_us") is None:
        raise RunFailedError(f"gave no time (its reply ends {str(reply).strip()[-80:]!r})")
    return Reading(microseconds(fields["time_us"], fields.get("unit")), is_checked)


def owns_up(reply: object) -> bool:
    """Tells whether it says anywhere that the result is wrong. No later word takes that back."""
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
    """Reads a yes or a no. Raises RunFailedError for all else: being non-empty proves nothing."""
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
    """Reads the last line that states a time. A bare number counts only on the very last line."""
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
    """Returns the median launch of each kernel, added up over the kernels."""
    launches_us: dict[str, list[float]] = defaultdict(list)
    warning = ""
    for row in (row for table in tables for row in _rows(table)):
        if row.get(_DURATION, "").upper() not in ("", "NA", "N/A"):
            launches_us[row.get("op name", "")].append(microseconds(row[_DURATION]))
        with suppress(KeyError, ValueError):
            current, rated = float(row["current freq"]), float(row["rated freq"])
            if current < rated:
                warning = (
                    f"the clock is at {current:g} MHz, below the rated {rated:g} MHz, "
                    "so times are too long and may drift"
                )
    if not launches_us:
        raise RunFailedError(f"{tables[0].name} has no Task Duration(us)")
    return Reading(sum(map(median, launches_us.values())), warning=warning)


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


def microseconds(value: object, unit: object = None) -> float:
    """Reads a number, or a text that begins with one. `unit` is what a field beside it says."""
    shown, time_us = repr(str(value)[:60]), 0.0
    try:
        if isinstance(value, str):
            time_us = _from_text(value.strip()[:_LONGEST_TEXT].casefold(), unit)
        elif isinstance(value, Real) and not isinstance(value, bool):
            with suppress(OverflowError):
                time_us = float(value) * _scale(unit)
    except ValueError as problem:
        raise RunFailedError(f"gave {shown}, {problem}") from None
    if not 0 < time_us <= MAX_MEASURED_US:
        raise RunFailedError(f"gave {shown}, which is not a time in microseconds")
    return time_us


def _from_text(text: str, unit: object) -> float:
    if not (number := _NUMBER.match(text)):
        return 0.0
    rest = text[number.end() :]
    if _GOES_ON.match(rest) or _GROUPED.match(text):
        raise ValueError("which can be read in two ways; print a plain number, such as 1250.5")
    if spread := _SPREAD.match(rest):
        rest = rest[spread.end() :]
    word = _WORD.match(rest)
    if word and (word[1] in _MICROSECONDS or _OTHER_UNIT.fullmatch(word[1])):
        unit = word[1]
        if _scale(unit) > 1 and _SMALLER_PART.match(rest, word.end()):
            raise ValueError("which has two units; print one number")
    elif not _SEPARATOR.match(rest) or rest.strip() == "min":
        raise ValueError("whose unit is unknown; use ns, us, ms or s")
    return float(number[0]) * _scale(unit)


def _scale(unit: object) -> float:
    if (name := str(unit or "us").casefold()) not in _MICROSECONDS:
        raise ValueError(f"whose unit {name[:20]!r} is unknown; use ns, us, ms or s")
    return _MICROSECONDS[name]
