"""Migrating the schema. Only an older store, or a new one on a server, needs this and Alembic."""

import sqlite3
import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection, Engine, StaticPool, create_engine, inspect

from tilefwk.storage.column_types import decode_json, encode_json
from tilefwk.storage.tables import VERSION_TABLE

_PAGE_ROWS = 500
_migrating = threading.Lock()  # Alembic keeps its context in a global


def upgrade(connection: Connection, version: str = "head") -> None:
    """Migrate inside the caller's write transaction, whose lock keeps other processes out."""
    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    with _migrating:
        command.upgrade(config, version)


def upgraded_copy(store: Engine) -> Engine:
    """Return the store as a migration would leave it, in memory."""
    memory = sqlite3.connect(":memory:", check_same_thread=False)
    memory.text_factory = lambda data: data.decode(errors="replace")  # as for a damaged file
    engine = create_engine(
        "sqlite://",
        creator=lambda: memory,
        poolclass=StaticPool,
        json_serializer=encode_json,
        json_deserializer=decode_json,
    )
    with store.connect() as source:
        if isinstance(file := source.connection.driver_connection, sqlite3.Connection):
            file.backup(memory)
        else:
            with engine.begin() as copy:
                _copy_rows(source, copy)
    with engine.begin() as copy:
        upgrade(copy)
    return engine


def _copy_rows(source: Connection, copy: Connection) -> None:
    # One snapshot, whatever is written or migrated meanwhile.
    source.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    upgrade(copy, source.exec_driver_sql(f"SELECT * FROM {VERSION_TABLE}").scalar_one())
    tables = inspect(copy)
    for table in tables.get_table_names():
        columns = tables.get_columns(table)
        values = (
            f'CAST("{each["name"]}" AS TEXT)'
            if str(each["type"]) == "JSON"
            else f'"{each["name"]}"'
            for each in columns
        )
        rows = source.exec_driver_sql(f"SELECT {', '.join(values)} FROM {table}")
        copy.exec_driver_sql(f"DELETE FROM {table}")
        insert = f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(columns))})"
        for page in rows.partitions(_PAGE_ROWS):
            copy.exec_driver_sql(insert, list(map(tuple, page)))
