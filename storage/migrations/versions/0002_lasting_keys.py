"""Format version 2: keys that survive a release. It runs in one transaction."""

from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from alembic import op

from tilefwk.cache.format_1 import upgrade_entry, was_calibrated
from tilefwk.storage.rewriting import rewrite_entries

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "tilefwk_calibrations",
        sa.Column("home", sa.String(length=16), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("npu_arch", sa.Integer(), nullable=False),
        sa.Column("constants", sa.JSON(), nullable=False),
    )
    op.create_table("tilefwk_time_sources", sa.Column("time_source", sa.Text(), primary_key=True))
    op.create_table(
        "tilefwk_verdicts",
        sa.Column("hash", sa.String(length=16), primary_key=True),
        sa.Column("compiler", sa.Text(), primary_key=True),
        sa.Column("verdict", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
    op.add_column(
        "tilefwk_measurements", sa.Column("device", sa.Text(), nullable=False, server_default="")
    )
    op.create_index("ix_tilefwk_measurements_failure", "tilefwk_measurements", ["hash"], **_FAILED)
    op.create_index(
        "ix_tilefwk_entries_family_newest", "tilefwk_entries", ["family_hash", "updated_at"]
    )
    op.create_table(
        "tilefwk_changes",
        sa.Column("number", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("previous", sa.BigInteger(), nullable=False),
        sa.Column("hashes", sa.Text(), nullable=False),
    )
    op.create_table(
        "tilefwk_counters",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("total", sa.Double(), nullable=False),
    )
    op.drop_index("ix_tilefwk_entries_kind_timer")
    op.create_index("ix_tilefwk_entries_groups", "tilefwk_entries", ["kind", "timer", "soc"])
    for column in (
        sa.Column("graph_position", sa.Integer()),
        sa.Column("shape", sa.Text(), nullable=False, server_default=""),
        sa.Column("other_names", sa.Text(), nullable=False, server_default=""),
        sa.Column("route", sa.Text(), nullable=False, server_default="none"),
        sa.Column("saved_us", sa.Double(), nullable=False, server_default="0"),
        sa.Column("verdict", sa.JSON()),
    ):
        op.add_column("tilefwk_results", column)
    _add_routes(op.get_bind())
    _change_keys(op.get_bind())


_FAILED: dict[str, Any] = dict.fromkeys(
    ("sqlite_where", "postgresql_where"), sa.text("failure IS NOT NULL")
)


def _add_routes(connection: sa.Connection) -> None:
    """By format 2's rule for a tie, which a later release's must not change."""
    query = sa.text(
        "SELECT run_id, position, default_us, time_us, gain_range FROM tilefwk_results"
        " WHERE apply <> 'none' AND time_us > 0 AND default_us >= time_us"
    ).columns(gain_range=sa.JSON)
    change = sa.text(
        "UPDATE tilefwk_results SET route = apply, saved_us = count * (default_us - time_us)"
        " WHERE run_id = :run_id AND position = :position"
    )
    gaining = []
    for run_id, position, default_us, time_us, gain_range in connection.execute(query).all():
        with suppress(TypeError, ValueError):  # a damaged row keeps no route
            least, most = gain_range or (0, 0)
            if most >= 1.1 if least <= 1 <= most else default_us / time_us >= 1.03:
                gaining.append({"run_id": run_id, "position": position})
    if gaining:
        connection.execute(change, gaining)


def _change_keys(connection: sa.Connection) -> None:
    if not (time_sources := rewrite_entries(connection, upgrade_entry)):
        return
    note = sa.text("INSERT INTO tilefwk_time_sources VALUES (:each) ON CONFLICT DO NOTHING")
    for each in time_sources:
        if (each.startswith("measured") or was_calibrated(each)) and each.isprintable():
            connection.execute(note, {"each": each})
    op.execute("UPDATE tilefwk_revision SET number = number + 1")
