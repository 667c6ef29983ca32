"""The recorded servers: their measured steps, their trials and what to do about them."""

import threading
import time

from cachetools import LRUCache, cached
from fastapi import HTTPException

from tilefwk.base.commands import command_line
from tilefwk.serving.plans.advice import RULE, Advice
from tilefwk.serving.plans.routes import ROUTES
from tilefwk.storage.browsing import Fields
from tilefwk.storage.column_types import storable
from tilefwk.storage.database import Database
from tilefwk.storage.recordings import DAY, RecordedServer, read_servers
from tilefwk.workload.options import RECORDING_PREFIX
from tilefwk.workload.server.measured import MeasuredServer
from tilefwk.workload.server.verdict import verdicts_of

_ALARM_SECONDS = 7 * DAY  # after a server's last step


def server_rows(database: Database) -> list[Fields]:
    """List the servers without reading their steps."""
    return [_row(each) for each in read_servers(database)]


def server_fields(database: Database, key: str) -> Fields:
    if not (found := read_servers(database, storable(key))):
        raise HTTPException(404, "no such server is recorded")
    measured = MeasuredServer.read(database, stored := found[0])
    decodes = ((at, period.totals(has_prefill=False)) for at, period in measured.periods.items())
    is_newest = stored.key == _newest(database)[stored.name].key
    name = RECORDING_PREFIX + stored.name
    return _row(stored) | {
        "server": measured.settings.to_json(),
        "recording": measured.recording.to_json(),
        "regression": measured.recording.regression,
        "trial_text": measured.recording.trial_text,
        "advice": _advice(measured),
        "commands": [command_line(verb, name) for verb in ("explain", "tune") if is_newest],
        "over_time": [
            {
                "at": at,
                "median_us": sums.median_us,
                "slow_us": sums.quantile_us(0.9),
                "mean_requests": sums.requests / sums.steps,
            }
            for at, sums in decodes
            if sums.steps
        ],
    }


def server_regressions(database: Database) -> list[Fields]:
    """List the slowdowns of the servers that ran lately. They need no schedule."""
    recent = (s for s in _newest(database).values() if s.seen_at > time.time() - _ALARM_SECONDS)
    found = (_regression(database, each) for each in recent)
    return [each | {"schedule": ""} for each in found if each]


@cached(LRUCache(128), lambda _, server: (server.key, server.seen_at), threading.Lock())
def _regression(database: Database, server: RecordedServer) -> Fields | None:
    return MeasuredServer.read(database, server).recording.regression


def _newest(database: Database) -> dict[str, RecordedServer]:
    return {each.name: each for each in reversed(read_servers(database))}


def _row(stored: RecordedServer) -> Fields:
    verdicts = sorted(verdicts_of(stored.verdicts), key=lambda each: -each.ended_at)
    fields = {name: getattr(stored, name) for name in ("key", "name", "settings", "seen_at")}
    return fields | {"trials": [each.to_json() for each in verdicts]}


def _advice(measured: MeasuredServer) -> list[Advice]:
    advice = [
        Advice("settings", each.action, 0.0, 0.0, RULE, each.evidence, each.command)
        for each in measured.findings
    ]
    if not (measured.settings.why_unordered or measured.recording.is_trying):
        evidence = "The server then measures the order on its own traffic, and keeps it if it pays."
        route = ROUTES["order"]
        advice.append(Advice("order", route.action, 0.0, 0.0, RULE, evidence, route.command))
    return advice
