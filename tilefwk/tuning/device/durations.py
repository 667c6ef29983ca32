"""A time as a program prints it: read whole and with its unit, or refused."""

import re
from contextlib import suppress
from numbers import Real

from tilefwk.base.limits import MAX_MEASURED_US
from tilefwk.tuning.device.command import RunFailedError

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


def microseconds(value: object, unit: object = None) -> float:
    """A number, or a text that begins with one. `unit` is what a field beside it says."""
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
