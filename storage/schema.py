"""Migrating the schema. Only a writer that finds none imports this, and with it Alembic."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from sqlalchemy import Connection


def upgrade(connection: Connection) -> None:
    """Migrate inside the caller's write transaction, whose lock keeps other processes out."""
    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(config, "head")
