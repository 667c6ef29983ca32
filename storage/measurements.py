"""Runs on the user's device, failures included, kept apart from the searches that asked."""

import time
from dataclasses import dataclass, field, fields
from typing import Any

from sqlalchemy import Connection, select

from tilefwk.storage.database import Database, upsert
from tilefwk.storage.tables import measurements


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

    @property
    def all_samples_us(self) -> list[float]:
        return [*self.samples_us, *(each for series in self.later_us.values() for each in series)]

    @property
    def has_run(self) -> bool:
        return bool(self.samples_us or self.failure)


def read_measurements(database: Database, kernel_hash: str) -> list[Measurement]:
    """In the order in which the tilings were first run."""
    query = (
        select(*(measurements.c[each.name] for each in fields(Measurement)))
        .where(measurements.c.hash == kernel_hash)
        .order_by(measurements.c.created_at, measurements.c.candidate_hash)
    )
    return [Measurement(**row._asdict()) for row in database.rows(query)]


def save_measurement(connection: Connection, kernel_hash: str, measurement: Measurement) -> None:
    row = vars(measurement)
    insert = upsert(connection, measurements).values(
        hash=kernel_hash, created_at=time.time(), **row
    )
    keys = ["hash", "candidate_hash"]
    connection.execute(insert.on_conflict_do_update(index_elements=keys, set_=row))
