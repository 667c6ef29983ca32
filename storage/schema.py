"""Reading the schema's version, and migrating under a lock."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from tilefwk.storage.tables import VERSION_TABLE

_POSTGRES_LOCK = int.from_bytes(b"tilefwk", "big")


def stored_version(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.execute(text(f"SELECT version_num FROM {VERSION_TABLE}")).scalar()


def upgrade(connection: Connection) -> None:
    """Migrate inside the caller's write transaction, which on SQLite is itself the lock."""
    from alembic import command
    from alembic.config import Config

    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": _POSTGRES_LOCK})
    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(config, "head")
