"""Format version 1."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "tilefwk_calls",
        sa.Column("parent_hash", sa.String(length=16), nullable=False),
        sa.Column("child_hash", sa.String(length=16), nullable=False),
        sa.PrimaryKeyConstraint("parent_hash", "child_hash"),
    )
    op.create_index("ix_tilefwk_calls_child_hash", "tilefwk_calls", ["child_hash"])
    op.create_table(
        "tilefwk_entries",
        sa.Column("hash", sa.String(length=16), nullable=False),
        sa.Column("problem_hash", sa.String(length=16), nullable=False),
        sa.Column("family_hash", sa.String(length=16), nullable=False),
        sa.Column("timer", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("soc", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("default_us", sa.Double(), nullable=False),
        sa.Column("bound_us", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("sizes", sa.Text(), nullable=False),
        sa.Column("tiling", sa.Text(), nullable=False),
        sa.Column("blob", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("hash"),
    )
    op.create_index("ix_tilefwk_entries_family_hash", "tilefwk_entries", ["family_hash"])
    op.create_index("ix_tilefwk_entries_kind_timer", "tilefwk_entries", ["kind", "timer"])
    op.create_index("ix_tilefwk_entries_problem_hash", "tilefwk_entries", ["problem_hash"])
    op.create_index("ix_tilefwk_entries_updated_at", "tilefwk_entries", ["updated_at"])
    op.create_table(
        "tilefwk_lookups",
        sa.Column("minute", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("saved_us", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("minute", "source"),
    )
    op.create_table(
        "tilefwk_measurements",
        sa.Column("hash", sa.String(length=16), nullable=False),
        sa.Column("candidate_hash", sa.String(length=16), nullable=False),
        sa.Column("tiling", sa.JSON(), nullable=False),
        sa.Column("samples_us", sa.JSON(), nullable=False),
        sa.Column("later_us", sa.JSON(), nullable=False),
        sa.Column("asked_by", sa.Text(), nullable=False),
        sa.Column("program", sa.Text(), nullable=False),
        sa.Column("checked_by", sa.Text(), nullable=False),
        sa.Column("failure", sa.Text(), nullable=True),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("hash", "candidate_hash"),
    )
    op.create_table(
        "tilefwk_misses",
        sa.Column("bucket", sa.String(length=16), nullable=False),
        sa.Column("hash", sa.String(length=16), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("soc", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("cost_us", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("request", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("bucket"),
    )
    op.create_index("ix_tilefwk_misses_cost_us", "tilefwk_misses", ["cost_us"])
    op.create_index("ix_tilefwk_misses_hash", "tilefwk_misses", ["hash"])
    op.create_table(
        "tilefwk_results",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("hash", sa.String(length=16), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("count", sa.BigInteger(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("timing", sa.Text(), nullable=False),
        sa.Column("baseline", sa.Text(), nullable=False),
        sa.Column("apply", sa.Text(), nullable=False),
        sa.Column("default_us", sa.Double(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("bound_us", sa.Double(), nullable=False),
        sa.Column("measured_us", sa.Double(), nullable=True),
        sa.Column("gain_range", sa.JSON(), nullable=True),
        sa.Column("tiling", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "position"),
    )
    op.create_index("ix_tilefwk_results_hash", "tilefwk_results", ["hash"])
    op.create_table("tilefwk_revision", sa.Column("number", sa.BigInteger(), nullable=False))
    op.create_table(
        "tilefwk_runs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("command", sa.Text(), nullable=False),
        sa.Column("input", sa.Text(), nullable=False),
        sa.Column("soc", sa.Text(), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("process_id", sa.Integer(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("updated_at", sa.Double(), nullable=False),
        sa.Column("kernels_to_search", sa.Integer(), nullable=False),
        sa.Column("kernels_searched", sa.Integer(), nullable=False),
        sa.Column("evaluations", sa.BigInteger(), nullable=False),
        sa.Column("default_us", sa.Double(), nullable=True),
        sa.Column("time_us", sa.Double(), nullable=True),
        sa.Column("summary", sa.JSON(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_tilefwk_runs_started_at", "tilefwk_runs", ["started_at"])
    op.create_table(
        "tilefwk_searches",
        sa.Column("hash", sa.String(length=16), nullable=False),
        sa.Column("search_key", sa.String(length=16), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("evaluations", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("summary", sa.JSON(), nullable=False),
        sa.Column("checksum", sa.String(length=16), nullable=False),
        sa.Column("trials", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("hash", "search_key"),
    )
    op.create_index("ix_tilefwk_searches_created_at", "tilefwk_searches", ["created_at"])
    op.execute("INSERT INTO tilefwk_revision VALUES (0)")
