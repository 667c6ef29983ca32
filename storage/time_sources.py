"""What the store's times came from: each home's calibrations, and the toolchains."""

from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import Connection, select

from tilefwk.storage.database import Database, upsert
from tilefwk.storage.tables import calibrations, time_sources


def save_calibration_use(
    connection: Connection, home: str, name: str, npu_arch: int, constants: Mapping[str, Any]
) -> None:
    """Store what a home means by a calibration's name, in place of what it meant before."""
    meaning = {"npu_arch": npu_arch, "constants": constants}
    insert = upsert(connection, calibrations).values(home=home, name=name, **meaning)
    connection.execute(insert.on_conflict_do_update(index_elements=["home", "name"], set_=meaning))


def read_other_calibrations(database: Database, own_home: str) -> list[tuple[str, int, Any]]:
    """The name, architecture and constants of each."""
    rows = database.rows(select(calibrations).where(calibrations.c.home != own_home))
    return [
        (row.name, row.npu_arch, row.constants)
        for row in rows
        if all(isinstance(each, dict) for each in row.constants.values())
    ]


def save_time_sources(connection: Connection, sources: Iterable[str]) -> None:
    if rows := [{"time_source": each} for each in sources]:
        connection.execute(upsert(connection, time_sources).on_conflict_do_nothing(), rows)


def read_time_sources(database: Database) -> set[str]:
    return {row.time_source for row in database.rows(select(time_sources))}
