"""Format version 3. It runs in one transaction, with one function for each change.

A step spells out its tables and uses plain SQL, since storage/tables.py moves on with later
formats. It leaves a damaged row as it is, for `cache verify` to find.
"""

import json

import sqlalchemy as sa
from alembic import op

from tilefwk.cache.key import digest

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
    query = sa.text(
        "SELECT hash, search_key, settings, evaluations, summary, checksum FROM tilefwk_searches"
        " WHERE CAST(settings AS TEXT) LIKE '%most_runs%'"
    ).columns(settings=sa.JSON, summary=sa.JSON)
    change = sa.text(
        "UPDATE tilefwk_searches SET settings = :settings, checksum = :checksum"
        " WHERE hash = :hash AND search_key = :key"
    ).bindparams(sa.bindparam("settings", type_=sa.JSON))
    for *fields, checksum in connection.execute(query).all():
        is_sound = checksum == digest(json.dumps(fields, default=str))
        if is_sound and "algo" in fields[2]:  # only a model's search has one
            fields[2] = settings = {"calibration": ""} | fields[2]
            row = {"hash": fields[0], "key": fields[1], "checksum": digest(json.dumps(fields))}
            connection.execute(change, row | {"settings": settings})
