"""/healthz and Prometheus /metrics. Every figure is read from the store when it is asked for."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from tilefwk.base.errors import StoreError
from tilefwk.cache.key import MEASURED, SIMULATED, timing_of
from tilefwk.dashboard.inputs import Store
from tilefwk.dashboard.overview import HIT
from tilefwk.dashboard.schedules import read_regressions
from tilefwk.serving.plans.kernel import MISSES
from tilefwk.storage import browsing, runs
from tilefwk.storage.column_types import storable
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_revision
from tilefwk.storage.inventory import count_queued_misses
from tilefwk.storage.usage import read_counters
from tilefwk.upkeep.states import STALE, EntryStates

router = APIRouter()


@router.api_route("/healthz", methods=["GET", "HEAD"], include_in_schema=False)
def health(database: Store) -> Response:
    """Say whether the store answers.

    It needs no token, so it gives no reason. A store that does not exist yet is healthy.
    """
    try:
        read_revision(database)
    except StoreError:
        return JSONResponse({"status": "the store cannot be read"}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/metrics", include_in_schema=False)
def metrics(database: Store) -> Response:
    return Response(generate_latest(_StoreCollector(database)), media_type=CONTENT_TYPE_LATEST)


class _StoreCollector(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        try:
            found = [*_entries(self._database), *_lookups(self._database), _runs(self._database)]
            found += _regressions(self._database)
        except StoreError:
            found = []
        yield GaugeMetricFamily("tilefwk_store_up", "1 if the store can be read.", bool(found))
        yield from found


def _entries(database: Database) -> Iterator[Metric]:
    groups, states = browsing.entry_counts(database), EntryStates(database)
    counts: Counter[tuple[str, str]] = Counter()
    for group in groups:
        counts[group["kind"], timing_of(group["timer"])] += group["entries"]
    entries = GaugeMetricFamily("tilefwk_entries", "Tuned entries.", labels=["kind", "timing"])
    for labels, count in sorted(counts.items()):
        entries.add_metric(labels, count)
    yield entries
    stale = sum(group["entries"] for group in groups if states.of_row(group) == STALE)
    yield GaugeMetricFamily("tilefwk_stale_entries", "Entries of another cost model.", stale)


def _lookups(database: Database) -> Iterator[Metric]:
    rows = browsing.lookup_sums(database, since_minute=0, step_minutes=int(time.time()))
    counts = dict.fromkeys([HIT, *MISSES], 0) | {row["source"]: row["count"] for row in rows}
    lookups = CounterMetricFamily("tilefwk_lookups", "Lookups served.", labels=["source"])
    for source, count in counts.items():
        lookups.add_metric([source], count)
    yield lookups
    saved = CounterMetricFamily(
        "tilefwk_saved_seconds", "Time saved over the default tilings.", labels=["timing"]
    )
    for timing in (MEASURED, SIMULATED):
        saved.add_metric([timing], sum(row[timing] for row in rows) / 1e6)
    yield saved
    queued = count_queued_misses(database)
    yield GaugeMetricFamily("tilefwk_queued_misses", "Buckets of shapes that await tuning.", queued)
    named = CounterMetricFamily("tilefwk_counter", "Counted by servers.", labels=["name"])
    for name, total in read_counters(database).items():
        named.add_metric([name], total)
    yield named


def _regressions(database: Database) -> Iterator[Metric]:
    found = read_regressions(database)
    yield GaugeMetricFamily("tilefwk_regressions", "Profiles slower than the last.", len(found))
    growth = GaugeMetricFamily(
        "tilefwk_regression_percent",
        "How much a profile's total grew, with the kernel that grew most.",
        labels=["schedule", "profile", "kernel"],
    )
    for each in found:
        percent = each["change_percent"]  # none where the older profile took no time
        labels = [each["schedule"], PurePath(each["new"]).name, each["kernel"]]
        growth.add_metric(list(map(storable, labels)), math.inf if percent is None else percent)
    yield growth


def _runs(database: Database) -> Metric:
    counts = browsing.count_runs(database)
    family = GaugeMetricFamily("tilefwk_runs", "Runs in the store.", labels=["status"])
    for status in runs.STATUSES:
        family.add_metric([status], counts[status])
    return family
