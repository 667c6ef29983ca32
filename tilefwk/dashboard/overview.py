"""The state of the whole store: lookups, entries, misses, schedules and failures."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable

from tilefwk.cache.key import MEASURED
from tilefwk.flows.schedule_status import schedule_statuses
from tilefwk.plans.kernel import MISSES
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import count_queued_misses
from tilefwk.storage.schedule_runs import last_run
from tilefwk.storage.usage import costliest_misses
from tilefwk.upkeep.states import STALE, UNKNOWN, EntryStates

HIT = "cache"
# name: (minutes in a step, steps)
WINDOWS = {"1h": (1, 60), "24h": (20, 72), "7d": (180, 56), "30d": (720, 60)}
_MOST_ROWS = 6


def read_overview(database: Database, window: str) -> Fields:
    return {
        "entries": _entries(database),
        "lookups": _lookups(database, window),
        "queued_misses": count_queued_misses(database),
        "top_misses": [vars(miss) for miss in costliest_misses(database, _MOST_ROWS)],
        "runs": browsing.count_runs(database),
        "schedules": _schedules(database),
        "failures": [vars(run) for run in browsing.failed_runs(database, _MOST_ROWS)],
    }


def _schedules(database: Database) -> list[Fields]:
    return [
        vars(status) | {"last_run": last_run(database, status.name)}
        for status in schedule_statuses()
    ]


def _entries(database: Database) -> Fields:
    groups, states = browsing.entry_counts(database), EntryStates(database)
    by_kind: Counter[str] = Counter()
    for group in groups:
        by_kind[group["kind"]] += group["entries"]
    return {
        "total": by_kind.total(),
        "by_kind": dict(by_kind.most_common()),
        "measured": sum(each["entries"] for each in groups if each["timer"].startswith(MEASURED)),
        "stale": sum(each["entries"] for each in groups if states.of_row(each) == STALE),
        "unknown": sum(each["entries"] for each in groups if states.of_row(each) == UNKNOWN),
    }


def _lookups(database: Database, window: str) -> Fields:
    step_minutes, steps = WINDOWS[window]
    since_minute = (int(time.time() // 60) // step_minutes + 1 - steps) * step_minutes
    rows = browsing.lookup_sums(database, since_minute, step_minutes)
    by_step = defaultdict(list)
    for row in rows:
        by_step[row["step"]].append(row)
    series = [
        {"at": 60 * (since_minute + step * step_minutes)} | _tally(by_step[step])
        for step in range(steps)
    ]
    return {"window": window, **_tally(rows), "series": series}


def _tally(rows: Iterable[Fields]) -> Fields:
    """A pinned tiling is neither a hit nor a miss."""
    counts, saved_us = Counter[str](), 0.0
    for row in rows:
        counts[row["source"]] += row["count"]
        saved_us += row["saved_us"]
    asked = counts[HIT] + sum(counts[source] for source in MISSES)
    return {
        "by_source": dict(counts),
        "hit_rate": counts[HIT] / asked if asked else None,
        "saved_us": saved_us,
    }
