"""The state of the whole store: what to do first, what went wrong, lookups, entries and misses."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from tilefwk.cache.key import MEASURED, SIMULATED
from tilefwk.dashboard.commands import miss_rows, misses_command, schedule_command
from tilefwk.dashboard.runs import run_fields, schedule_name
from tilefwk.dashboard.schedules import read_regressions, read_schedule_rows
from tilefwk.schedules.definitions import added_at
from tilefwk.serving.plans.kernel import MISSES
from tilefwk.serving.plans.routes import ROUTES, STOCK_ROUTES
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing
from tilefwk.storage.database import Database
from tilefwk.storage.inventory import count_queued_misses
from tilefwk.storage.schedule_runs import is_of_a_schedule
from tilefwk.storage.usage import read_counters
from tilefwk.upkeep.states import STALE, UNKNOWN, EntryStates

HIT = "cache"
# name: (minutes in a step, steps)
WINDOWS = {"1h": (1, 60), "24h": (20, 72), "7d": (180, 56), "30d": (720, 60)}
_MOST_FAILURES = 12
_MOST_MISSES = 25


def read_overview(database: Database, window: str) -> Fields:
    schedules, unreadable = read_schedule_rows(database)
    return {
        "first_action": _first_action(database),
        "entries": _entries(database),
        "lookups": _lookups(database, window),
        "counters": read_counters(database),
        "queued_misses": count_queued_misses(database),
        "top_misses": miss_rows(database, Listing(most=_MOST_MISSES)).rows,
        "misses_command": command_for_misses(schedules),
        "runs": browsing.count_runs(database),
        "schedules": schedules,
        "unreadable_schedules": unreadable,
        "regressions": read_regressions(database),
        "failures": _failures(database, {each["name"] for each in [*schedules, *unreadable]}),
    }


def command_for_misses(schedules: Iterable[Fields]) -> str:
    own = (schedule_command(each["name"]) for each in schedules if each["tunes_all_misses"])
    return next(own, misses_command())


def _first_action(database: Database) -> Fields | None:
    """Give the newest tune's verdict, its first stock action, and its largest of any kind."""
    run = browsing.newest_tune(database)
    if not run or not (advice := run.summary.get("advice")):
        return None
    ready = [each for each in advice if each["topic"] in ROUTES]
    first = ([each for each in ready if each["topic"] in STOCK_ROUTES] or ready)[:1]
    return {
        "run_id": run.id,
        "input": run.input,
        "verdict": run.summary.get("verdict", ""),
        "actions": len(advice),
        "advice": advice[:1] + [each for each in first if each is not advice[0]],
    }


def _failures(database: Database, schedules: Collection[str]) -> list[Fields]:
    """List what is still wrong, the newest first, with one run for each cause."""
    # A schedule's failures go with it, also where another has taken its name. Its run repeats
    # the problems of its tunes, so it speaks for them.
    runs = [
        run
        for run in browsing.unmended_runs(database)
        if (
            name in schedules and run.started_at >= added_at(name)
            if (name := schedule_name(run))
            else not is_of_a_schedule(database, run)
        )
    ]
    shown, told = [], ""
    for run in map(run_fields, sorted(runs, key=lambda each: not schedule_name(each))):
        causes = run["problems"] or [run["error"]]
        if not all(cause and cause in told for cause in causes):
            shown.append(run)
            told += "\n".join([run["error"] or "", *run["problems"], ""])
    return sorted(shown, key=lambda run: -run["id"])[:_MOST_FAILURES]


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
    counts, saved_us = Counter[str](), dict.fromkeys((MEASURED, SIMULATED), 0.0)
    for row in rows:
        counts[row["source"]] += row["count"]
        saved_us = {timing: so_far + row[timing] for timing, so_far in saved_us.items()}
    asked = counts[HIT] + sum(counts[source] for source in MISSES)
    return {
        "by_source": dict(counts),
        "hit_rate": counts[HIT] / asked if asked else None,
        "saved_us": saved_us,
    }
