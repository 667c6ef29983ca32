"""Runs on the user's device, failures included, kept apart from the searches that asked."""

import time
from dataclasses import dataclass, field, fields, replace
from typing import Any

from sqlalchemy import Connection, func, select

from tilefwk.storage.changes import WRONG_TILINGS, raise_revision
from tilefwk.storage.database import Database, upsert
from tilefwk.storage.tables import measurements

WRONG_RESULT = "wrong result"  # how the failure of a tiling that computes the wrong thing begins
UNREAD_BANK = "the bank is not read for this shape"  # and that of a canary which changed nothing
AGAINST = " against "  # stands between two tilings' hashes in the name of their comparison's series
PROOF = "proof"  # the series of the last proof of a bank


@dataclass(frozen=True)
class Measurement:
    """All that is known of one tiling of one kernel under one toolchain."""

    candidate_hash: str
    tiling: dict[str, Any]
    asked_by: str  # the search whose budget it counts against
    program: str  # a digest of the command that last ran it
    checked_by: str = ""  # a digest of the correctness check that judged it
    samples_us: list[float] = field(default_factory=list)  # of the screening
    later_us: dict[str, list[float]] = field(default_factory=dict)  # by series: confirmations
    failure: str | None = None
    device: str = ""  # that last ran it
    figures: dict[str, list[float]] = field(default_factory=dict)  # that runs gave beside the time

    @property
    def all_samples_us(self) -> list[float]:
        return [*self.samples_us, *(each for series in self.later_us.values() for each in series)]

    @property
    def is_wrong(self) -> bool:
        return (self.failure or "").startswith(WRONG_RESULT)

    @property
    def is_unread(self) -> bool:
        return (self.failure or "").startswith(UNREAD_BANK)

    @property
    def has_run(self) -> bool:
        return bool(self.samples_us or self.failure)


_MEASUREMENTS = select(*(measurements.c[each.name] for each in fields(Measurement)))


def read_measurements(database: Database, kernel_hash: str) -> list[Measurement]:
    """Read a kernel's runs, in the order in which the tilings were first run."""
    query = _MEASUREMENTS.where(measurements.c.hash == kernel_hash)
    in_order = query.order_by(measurements.c.created_at, measurements.c.candidate_hash)
    return [Measurement(*row) for row in database.rows(in_order)]


def read_run_kernels(database: Database) -> dict[str, float]:
    """Returns the hash of each kernel that has runs, and when it last tried a new tiling."""
    newest = select(measurements.c.hash, func.max(measurements.c.created_at))
    return {row[0]: row[1] for row in database.rows(newest.group_by(measurements.c.hash))}


def read_wrong_measurements(database: Database) -> list[tuple[str, Measurement]]:
    """Read all wrong results and unread canaries, each with its kernel's hash."""
    failure = measurements.c.failure
    query = _MEASUREMENTS.add_columns(measurements.c.hash)
    bars_serving = failure.startswith(WRONG_RESULT) | failure.startswith(UNREAD_BANK)
    rows = database.rows(query.where(failure.is_not(None), bars_serving))
    return [(row.hash, Measurement(*row[:-1])) for row in rows]


def save_measurement(connection: Connection, kernel_hash: str, measurement: Measurement) -> None:
    """Store a tiling's runs.

    Only a run that works clears a wrong result: one that fails otherwise proves nothing.
    """
    stored = _stored(connection, kernel_hash, measurement)
    if stored and stored.is_wrong and measurement.failure and not measurement.is_wrong:
        measurement = replace(measurement, failure=stored.failure)
    row = vars(measurement)
    insert = upsert(connection, measurements).values(
        hash=kernel_hash, created_at=time.time(), **row
    )
    keys = ["hash", "candidate_hash"]
    connection.execute(insert.on_conflict_do_update(index_elements=keys, set_=row))
    before = (stored.is_wrong, stored.is_unread) if stored else (False, False)
    if (measurement.is_wrong, measurement.is_unread) != before:
        announce_findings(connection)


def announce_findings(connection: Connection) -> None:
    """Makes open caches judge their plans again by what the devices have found."""
    raise_revision(connection, [(WRONG_TILINGS, WRONG_TILINGS)])


def merge_measurement(connection: Connection, kernel_hash: str, measurement: Measurement) -> None:
    """One from another store. This store's own runs stay, but a wrong result is always taken."""
    stored = _stored(connection, kernel_hash, measurement)
    if stored is None:
        save_measurement(connection, kernel_hash, measurement)
    elif measurement.is_wrong and not stored.is_wrong:
        judged = replace(stored, failure=measurement.failure, checked_by=measurement.checked_by)
        save_measurement(connection, kernel_hash, judged)


def _stored(connection: Connection, kernel_hash: str, like: Measurement) -> Measurement | None:
    query = _MEASUREMENTS.where(
        measurements.c.hash == kernel_hash, measurements.c.candidate_hash == like.candidate_hash
    )
    row = connection.execute(query).first()
    return Measurement(*row) if row else None
