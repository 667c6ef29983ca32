"""What the vLLM plugin records of servers: settings, steps, samples of lengths and verdicts.

The rows are bounded however long a server runs. Older steps are summed over longer periods, and a
sample keeps those that drew the lowest random numbers, so any processes may add to it.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import ColumnElement, Connection, delete, insert, select, update
from typing_extensions import Self

from tilefwk.storage.database import Database, in_batches, upsert
from tilefwk.storage.tables import server_samples, server_steps, servers

DECODES, PREFILLS, REQUESTS = "decodes", "prefills", "requests"
SAMPLE_SIZES = {DECODES: 96, PREFILLS: 64, REQUESTS: 3000}  # for each server
MOST_SERVERS, MOST_PERIODS, MOST_VERDICTS = 100, 600, 32
MINUTE, HOUR, DAY = 60, 3600, 86_400
_FOLDS = ((3 * DAY, DAY), (2 * HOUR, HOUR))  # from that age on, a period is this long
_BINS_PER_DOUBLING = 32  # of a step's time, so a bin is 2% wide
_EXACT_BITS = 3  # of a count of requests: the classes are 1 to 8, 10, 12, 14, 16, 20 and so on
_SAME_START_SECONDS = 300  # engines that are this close together belong to one server


class StepClass(NamedTuple):
    most_requests: int
    has_prefill: bool
    graph_mode: str  # that the step ran in: NONE, PIECEWISE or FULL

    @classmethod
    def of(cls, requests: int, has_prefill: bool, graph_mode: str) -> Self:
        shift = max((requests - 1).bit_length() - _EXACT_BITS, 0)
        return cls(((requests - 1 >> shift) + 1) << shift, has_prefill, graph_mode)


@dataclass(slots=True)
class StepTotals:
    """Sums over some steps."""

    steps: int = 0
    requests: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    keys: int = 0
    drafted: int = 0
    accepted: int = 0
    time_us: float = 0.0
    time_bins: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, parts: Iterable["StepTotals"]) -> Self:
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "StepTotals") -> None:
        for name in self.__slots__[:-1]:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.time_bins.update(other.time_bins)

    def add_step(self, time_us: float) -> None:
        self.steps += 1
        self.time_us += time_us
        self.time_bins[int(_BINS_PER_DOUBLING * math.log2(max(time_us, 1.0)))] += 1

    def quantile_us(self, share: float) -> float:
        """Gives the time within which that share of the steps ended."""
        left = share * self.steps
        for number, count in sorted(self.time_bins.items()):
            if left <= count:
                return float(2 ** ((number + left / count) / _BINS_PER_DOUBLING))
            left -= count
        return 0.0

    @property
    def median_us(self) -> float:
        return self.quantile_us(0.5)


@dataclass
class Period:
    """The steps of a minute, an hour or a day."""

    classes: dict[StepClass, StepTotals] = field(default_factory=lambda: defaultdict(StepTotals))
    decode_tokens: Counter[int] = field(default_factory=Counter)  # decode steps by their tokens

    @classmethod
    def of(cls, parts: Iterable["Period"]) -> Self:
        total = cls()
        for part in parts:
            total.decode_tokens.update(part.decode_tokens)
            for name, totals in part.classes.items():
                total.classes[name].add(totals)
        return total

    def totals(self, has_prefill: bool | None = None) -> StepTotals:
        kinds = (False, True) if has_prefill is None else (has_prefill,)
        return StepTotals.of(v for name, v in self.classes.items() if name.has_prefill in kinds)

    def to_json(self) -> dict[str, Any]:
        classes = [
            [name, [getattr(each, sum_) for sum_ in each.__slots__[:-1]], [*each.time_bins.items()]]
            for name, each in self.classes.items()
        ]
        return {"classes": classes, "decode_tokens": [*self.decode_tokens.items()]}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Reads a stored period. A damaged one has no steps."""
        with suppress(LookupError, TypeError, ValueError):
            period = cls(decode_tokens=Counter(dict(fields["decode_tokens"])))
            for name, sums, bins in fields["classes"]:
                totals = replace(StepTotals(*sums), time_bins=Counter(dict(bins)))
                period.classes[StepClass(*name)].add(totals)
            return period
        return cls()


Periods: TypeAlias = dict[int, Period]  # by the second at which each starts


class Sample(NamedTuple):
    kind: str
    draw: float
    recorded_at: float
    # A request's prompt and output; or a batch's `q_lens`, `kv_lens` and order, if it got one.
    lengths: list[Any]


@dataclass(frozen=True)
class RecordedServer:
    """A model under one set of settings, on one chip and release. A restart adds to it."""

    key: str
    name: str
    settings: dict[str, Any]
    model_config: dict[str, Any]
    started_at: float  # the last time
    seen_at: float = 0.0
    verdicts: list[dict[str, Any]] = field(default_factory=list)  # the newest is last


def folded(periods: Iterable[tuple[int, Period]], now: float) -> Periods:
    """Sums older periods into longer ones, and drops the oldest past the bound."""
    parts = defaultdict(list)
    for start, period in periods:
        parts[_folded_start(start, now)].append(period)
    return {start: Period.of(parts[start]) for start in sorted(parts)[-MOST_PERIODS:]}


def _folded_start(start: int, now: float) -> int:
    return start - start % next((length for age, length in _FOLDS if now - start > age), 1)


def save_server(connection: Connection, server: RecordedServer) -> None:
    """Notes that it runs, and adds its verdicts to those that are stored."""
    row = vars(server) | {"seen_at": time.time()}
    columns = servers.c.settings, servers.c.started_at, servers.c.seen_at, servers.c.verdicts
    if known := connection.execute(select(*columns).where(servers.c.key == server.key)).first():
        new = [each for each in server.verdicts if each not in known.verdicts]
        row["verdicts"] = (known.verdicts + new)[-MOST_VERDICTS:]
        row["started_at"] = max(server.started_at, known.started_at)
        if known.seen_at > server.started_at - _SAME_START_SECONDS:
            # An engine of a dense model knows its own number, but not how many there are.
            sizes = [each.get("data_parallel", 1) for each in (known.settings, server.settings)]
            row["settings"] = server.settings | {"data_parallel": max(sizes)}
        del row["model_config"]
        connection.execute(update(servers).where(servers.c.key == server.key).values(row))
    else:
        connection.execute(insert(servers).values(row))
        surplus = select(servers.c.key).order_by(servers.c.seen_at.desc()).offset(MOST_SERVERS)
        _drop_servers(connection, servers.c.key.in_(connection.scalars(surplus).all()))


def add_steps(connection: Connection, key: str, new: Periods) -> None:
    """Adds to a server's periods. Only those that change are read."""
    now, is_own = time.time(), server_steps.c.server == key
    starts = connection.scalars(select(server_steps.c.start).where(is_own)).all()
    due = {_folded_start(start, now) for start in new}
    due |= {moved for start in starts if (moved := _folded_start(start, now)) != start}
    changed = [start for start in starts if _folded_start(start, now) in due]
    is_changed = is_own & server_steps.c.start.in_(changed)
    rows = connection.execute(select(server_steps).where(is_changed))
    merged = folded([*new.items(), *((r.start, Period.from_json(r.steps)) for r in rows)], now)
    kept = sorted({*starts} - {*changed} | {*merged})[-MOST_PERIODS:]
    is_surplus = is_own & (server_steps.c.start < min(kept, default=0))
    connection.execute(delete(server_steps).where(is_changed))
    for start, period in merged.items():
        connection.execute(
            insert(server_steps), {"server": key, "start": start, "steps": period.to_json()}
        )
    connection.execute(delete(server_steps).where(is_surplus))


def add_samples(connection: Connection, key: str, new: Sequence[Sample]) -> dict[str, float]:
    """Adds to a server's samples. Gives the highest draw that stays in each that is now full."""
    for some in in_batches([each._asdict() | {"server": key} for each in new]):
        connection.execute(upsert(connection, server_samples).values(some).on_conflict_do_nothing())
    highest, draws = {}, server_samples.c.draw
    for kind in {each.kind for each in new}:
        is_own = (server_samples.c.server == key) & (server_samples.c.kind == kind)
        last = select(draws).where(is_own).order_by(draws).offset(SAMPLE_SIZES[kind] - 1).limit(1)
        if (draw := connection.scalar(last)) is not None:
            connection.execute(delete(server_samples).where(is_own, draws > draw))
            highest[kind] = draw
    return highest


def read_servers(database: Database, key: str | None = None) -> list[RecordedServer]:
    """Lists the servers whose rows are sound, the one that ran last first."""
    query = select(servers).order_by(servers.c.seen_at.desc(), servers.c.key)
    rows = database.rows(query if key is None else query.where(servers.c.key == key))
    return [RecordedServer(**row._asdict()) for row in rows if row.settings]


def read_verdicts(database: Database, key: str) -> list[dict[str, Any]]:
    rows = database.rows(select(servers.c.verdicts).where(servers.c.key == key))
    return rows[0].verdicts if rows else []


def read_periods(database: Database, key: str) -> Periods:
    query = select(server_steps).where(server_steps.c.server == key).order_by(server_steps.c.start)
    return {row.start: Period.from_json(row.steps) for row in database.rows(query)}


def read_samples(database: Database, key: str, kind: str) -> list[list[Any]]:
    """Gives the lengths in a sample, in the order of their recording."""
    columns = server_samples.c
    query = select(columns.lengths).where(columns.server == key, columns.kind == kind)
    rows = database.rows(query.order_by(columns.recorded_at, columns.draw))
    return [row.lengths for row in rows if row.lengths]  # else damaged


def drop_recordings(connection: Connection, before: float) -> int:
    """Removes older steps and samples, and servers that have not run since. Counts the periods."""
    connection.execute(delete(server_samples).where(server_samples.c.recorded_at < before))
    count = connection.execute(delete(server_steps).where(server_steps.c.start < before)).rowcount
    _drop_servers(connection, servers.c.seen_at < before)
    return count


def _drop_servers(connection: Connection, is_chosen: ColumnElement[bool]) -> None:
    for table in (server_steps, server_samples):
        chosen = select(servers.c.key).where(is_chosen)
        connection.execute(delete(table).where(table.c.server.in_(chosen)))
    connection.execute(delete(servers).where(is_chosen))
