"""When a schedule fires: by cron text in a time zone, or at an interval."""

import math
import re
from datetime import datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError
from pydantic import BaseModel
from tzlocal import get_localzone_name

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.limits import MAX_INTERVAL_SECONDS, MIN_INTERVAL_SECONDS

_UNIT_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_CRON_FIX = "write minute, hour, day, month and weekday, such as '30 2 * * *' for 02:30 each day"
# Classic cron only: on extensions such as L and #, Prefect's parser and ours need not agree.
_CRON_TERM = re.compile(r"\*(/\d+)?|(?P<first>\d+|[a-z]{3})(-(?P<last>\d+|[a-z]{3})(/\d+)?)?")


class Cron(BaseModel, frozen=True, extra="forbid"):
    text: str
    timezone: str

    def __str__(self) -> str:
        return f"cron {self.text} ({self.timezone})"

    @property
    def either_day_matches(self) -> bool:
        """Cron's rule: where both the day and the weekday are restricted, either one will do."""
        _, _, day, _, weekday = self.text.split()
        return not day.startswith("*") and not weekday.startswith("*")

    def next_after(self, moment: float) -> float | None:
        firings = CronSim(self.text, datetime.fromtimestamp(moment, ZoneInfo(self.timezone)))
        return next((firing.timestamp() for firing in firings), None)


class Interval(BaseModel, frozen=True, extra="forbid"):
    seconds: int
    anchor: float  # firings count from this moment, so a restart does not move them

    def __str__(self) -> str:
        unit = next(unit for unit, size in _UNIT_SECONDS.items() if self.seconds % size == 0)
        return f"every {self.seconds // _UNIT_SECONDS[unit]}{unit}"

    def next_after(self, moment: float) -> float:
        return self.anchor + self.seconds * (math.floor((moment - self.anchor) / self.seconds) + 1)


def parse_trigger(
    cron: str | None, every: str | None, timezone: str | None, now: float
) -> Cron | Interval:
    if cron is not None and every is None:
        return _parse_cron(cron, timezone, now)
    if every is None or cron is not None:
        raise InputError("a schedule needs one trigger", "give either --cron or --every")
    if timezone is not None:
        raise InputError(
            "an interval has no time zone", "leave it out, or use --cron", "--timezone"
        )
    seconds = parse_duration(every, "--every")
    if not MIN_INTERVAL_SECONDS <= seconds <= MAX_INTERVAL_SECONDS:
        fix = f"give {MIN_INTERVAL_SECONDS}s to {MAX_INTERVAL_SECONDS // _UNIT_SECONDS['d']}d"
        raise InputError(f"{every!r} is not allowed", fix, "--every")
    return Interval(seconds=seconds, anchor=math.floor(now))


def parse_duration(text: str, place: str) -> int:
    """Seconds. A bare number is seconds too."""
    match = re.fullmatch(r"([0-9]{1,9}) ?([dhms]?)", text.strip().lower())
    if not match:
        raise InputError(f"{text[:60]!r} is not a duration", "write 90s, 15m, 6h or 30d", place)
    return int(match[1]) * _UNIT_SECONDS[match[2] or "s"]


def _parse_cron(text: str, timezone: str | None, now: float) -> Cron:
    fields = text.lower().split()
    if len(fields) != 5:
        raise InputError(f"{text[:60]!r} does not have five fields", _CRON_FIX, "--cron")
    plain = " ".join(",".join(map(_plain_term, field.split(","))) for field in fields)
    cron = Cron(text=plain, timezone=_known_timezone(timezone))
    try:
        if cron.next_after(now) is None:
            raise CronSimError("it never fires")
    except (CronSimError, ValueError) as error:
        problem = f"{text[:60]!r} is not valid ({str(error).lower()})"
        raise InputError(problem, _CRON_FIX, "--cron") from None
    return cron


def _plain_term(term: str) -> str:
    match = _CRON_TERM.fullmatch(term)
    if not match:
        raise InputError(f"{term[:60]!r} is not a number, name, range or step", _CRON_FIX, "--cron")
    # Prefect reads a range such as 5-5 as the whole cycle.
    return match["first"] if match["last"] and match["first"] == match["last"] else term


def _known_timezone(name: str | None) -> str:
    try:
        return ZoneInfo(name or get_localzone_name() or "UTC").key
    except (ZoneInfoNotFoundError, ValueError, OSError):
        if name is None:
            raise InputError("this machine's time zone has no name", "give --timezone") from None
        fix = suggest(name, sorted(available_timezones()))
        raise InputError(f"unknown time zone {name[:60]!r}", fix, "--timezone") from None
