"""Format version 3. It runs in one transaction, with one function for each change.

A step spells out its tables and uses plain SQL, since storage/tables.py moves on with later
formats. It leaves a damaged row as it is, for `cache verify` to find.
"""

import json
from contextlib import suppress

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _extend_device_runs(op.get_bind())
    op.execute("UPDATE tilefwk_revision SET number = number + 1")  # readers drop what they hold


def _extend_device_runs(connection: sa.Connection) -> None:
    """Gives runs their further figures, and a device's searches of format 1 their calibration."""
    op.add_column(
        "tilefwk_measurements", sa.Column("figures", sa.JSON(), nullable=False, server_default="{}")
    )
    keys = sa.column("hash"), sa.column("search_key")
    searches = sa.table("tilefwk_searches", *keys, sa.column("settings", sa.JSON()))
    texts = sa.select(*keys, sa.cast(searches.c.settings, sa.Text))
    for entry_hash, search_key, text in connection.execute(texts).all():
        if '"most_runs"' in text and '"algo"' in text:
            with suppress(ValueError, TypeError):
                row = searches.update().where(keys[0] == entry_hash, keys[1] == search_key)
                connection.execute(row.values(settings={"calibration": ""} | json.loads(text)))
