"""Whether a recorded server's steps have grown slower at equal load, as after an upgrade."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from tilefwk.storage.database import Database
from tilefwk.storage.recordings import (
    DAY,
    HOUR,
    MINUTE,
    Period,
    Periods,
    RecordedServer,
    StepTotals,
    read_periods,
    read_servers,
)
from tilefwk.workload.server.recording import Slowdown

_RECENT_SECONDS = (DAY, HOUR)  # each is compared with the time before it
_EARLIER_SECONDS = 7 * DAY
_LEAST_STEPS = 30  # on each side
_LEAST_GROWTH = 0.05  # beside what chance gives so few steps
# The newer steps' requests and contexts over the older ones'. A lighter load can only hide growth.
_LIKE_LOAD = (0.67, 1.03)
_PASSING_SETTINGS = ("kv_pool_tokens", "order", "why_unordered", "versions", "release")


def slowdown_of(database: Database, server: RecordedServer, periods: Periods) -> Slowdown | None:
    """Compares the steps since the last start, of a day or an hour at most, with earlier ones."""
    ended = [
        each
        for each in read_servers(database)
        if (each.name, each.settings.get("chip")) == (server.name, server.settings.get("chip"))
        and each.key != server.key
        and each.seen_at < server.started_at + MINUTE  # else it is another server beside this one
    ][:1]
    history = [*periods.items()]
    history += [item for each in ended for item in read_periods(database, each.key).items()]
    for seconds in _RECENT_SECONDS:
        since = max(int(server.started_at), server.seen_at - seconds)
        earlier = [(start, period) for start, period in history if start < since]
        last = max((start for start, _ in earlier), default=0)
        old = _by_size(period for start, period in earlier if start > last - _EARLIER_SECONDS)
        new = _by_size(period for start, period in periods.items() if start >= since)
        if growth := _growth(old, new):
            is_new_start = ended and since == int(server.started_at)
            return Slowdown(
                since, *growth, tuple(_changes(ended[0], server) if is_new_start else ())
            )
    return None


def _by_size(periods: Iterable[Period]) -> dict[int, StepTotals]:
    """Sums the decode steps over their graph modes, since the loss of a graph is a slowdown too."""
    sizes: dict[int, StepTotals] = defaultdict(StepTotals)
    for period in periods:
        for name, totals in period.classes.items():
            if not name.has_prefill:
                sizes[name.most_requests].add(totals)
    return sizes


def _growth(
    old: dict[int, StepTotals], new: dict[int, StepTotals]
) -> tuple[float, float, int] | None:
    """Gives the old and the new time of a step, and the size that lost most, if it has grown."""
    weights = {
        size: min(old[size].steps, new[size].steps)
        for size in old.keys() & new.keys()
        if _has_like_load(old[size], new[size])
    }
    if (steps := sum(weights.values())) < _LEAST_STEPS:
        return None
    old_us, new_us = (
        sum(weight * side[size].median_us for size, weight in weights.items()) / steps
        for side in (old, new)
    )
    if new_us <= old_us * (1 + _LEAST_GROWTH + 1 / math.sqrt(steps)):
        return None
    worst = max(weights, key=lambda n: weights[n] * (new[n].median_us - old[n].median_us))
    return old_us, new_us, worst


def _has_like_load(old: StepTotals, new: StepTotals) -> bool:
    ratios = (
        getattr(new, load) / new.steps / (getattr(old, load) / old.steps)
        for load in ("requests", "keys")
    )
    return all(_LIKE_LOAD[0] <= ratio <= _LIKE_LOAD[1] for ratio in ratios)


def _changes(old: RecordedServer, new: RecordedServer) -> Iterator[str]:
    before, after = (each.settings | each.settings.get("versions", {}) for each in (old, new))
    for name, value in after.items():
        if name not in _PASSING_SETTINGS and before.get(name) != value:
            is_short = not isinstance(value, list | dict)
            yield f"{name} from {before.get(name)} to {value}" if is_short else name
