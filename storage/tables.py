"""The schema. Names are prefixed, so that the database can be shared with Optuna or others.

Moments are seconds since the epoch. A change here needs a migration in migrations/versions/.
"""

from sqlalchemy import (
    BigInteger,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
    text,
)

from tilefwk.storage.column_types import AnyText, Json

SCHEMA_VERSION = "0003"
OLDER_VERSIONS = ("0001", "0002")
VERSION_TABLE = "tilefwk_alembic_version"

metadata = MetaData()
_Hash = String(16)

# `blob` is the whole entry, under a checksum. The other columns are copies to search and sort by.
entries = Table(
    "tilefwk_entries",
    metadata,
    Column("hash", _Hash, primary_key=True),
    Column("problem_hash", _Hash, nullable=False, index=True),
    Column("family_hash", _Hash, nullable=False, index=True),
    Column("timer", AnyText, nullable=False),
    Column("kind", AnyText, nullable=False),
    Column("soc", AnyText, nullable=False),
    Column("name", AnyText, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("default_us", Double, nullable=False),
    Column("bound_us", Double, nullable=False),
    Column("updated_at", Double, nullable=False, index=True),
    Column("sizes", AnyText, nullable=False),
    Column("tiling", AnyText, nullable=False),
    Column("blob", LargeBinary, nullable=False),
    Index("ix_tilefwk_entries_family_newest", "family_hash", "updated_at"),
    Index("ix_tilefwk_entries_groups", "kind", "timer", "soc"),  # to count without the blobs
)

# One row, raised by every change to `entries`, so that readers know when to drop what they hold.
revision = Table("tilefwk_revision", metadata, Column("number", BigInteger, nullable=False))

# The last minutes' steps of that revision, so that readers drop only what has changed.
changes = Table(
    "tilefwk_changes",
    metadata,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("previous", BigInteger, nullable=False),
    Column("hashes", AnyText, nullable=False),  # each entry's, then its family's, between spaces
)

calls = Table(
    "tilefwk_calls",
    metadata,
    Column("parent_hash", _Hash, primary_key=True),
    Column("child_hash", _Hash, primary_key=True, index=True),
)

# A search that has been made; making it again is free. `hash` is an entry's, or for the
# threshold study of a whole workload, that of its kernels and counts.
searches = Table(
    "tilefwk_searches",
    metadata,
    Column("hash", _Hash, primary_key=True),
    Column("search_key", _Hash, primary_key=True),
    Column("settings", Json(dict), nullable=False),
    Column("evaluations", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False, index=True),
    Column("summary", Json(dict), nullable=False),
    Column("checksum", _Hash, nullable=False),  # of all but the trials, which may be dropped
    Column("trials", Json(list), nullable=False),
)

runs = Table(
    "tilefwk_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("command", AnyText, nullable=False),
    Column("input", AnyText, nullable=False),
    Column("soc", AnyText, nullable=False),
    Column("settings", Json(dict), nullable=False),
    Column("status", AnyText, nullable=False),
    Column("error", AnyText),
    Column("host", AnyText, nullable=False),
    Column("process_id", Integer, nullable=False),
    Column("started_at", Double, nullable=False, index=True),
    Column("updated_at", Double, nullable=False),
    Column("kernels_to_search", Integer, nullable=False),
    Column("kernels_searched", Integer, nullable=False),
    Column("evaluations", BigInteger, nullable=False),
    Column("default_us", Double),
    Column("time_us", Double),
    Column("summary", Json(dict)),
    sqlite_autoincrement=True,
)

# A graph's kernels follow it, with its position and their launches in the whole workload.
results = Table(
    "tilefwk_results",
    metadata,
    Column("run_id", Integer, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("hash", _Hash, nullable=False, index=True),
    Column("name", AnyText, nullable=False),
    Column("kind", AnyText, nullable=False),
    Column("count", BigInteger, nullable=False),
    Column("source", AnyText, nullable=False),
    Column("timing", AnyText, nullable=False),
    Column("baseline", AnyText, nullable=False),
    Column("apply", AnyText, nullable=False),
    Column("default_us", Double, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("bound_us", Double, nullable=False),
    Column("measured_us", Double),
    Column("gain_range", Json(list)),
    Column("tiling", Json(dict), nullable=False),
    Column("graph_position", Integer),
    Column("shape", AnyText, nullable=False, server_default=""),
    Column("other_names", AnyText, nullable=False, server_default=""),  # one a line
    Column("route", AnyText, nullable=False, server_default="none"),
    Column("saved_us", Double, nullable=False, server_default="0"),
    Column("details", Json(dict)),  # the result's other fields
)

# Lookups that found no exact entry, by bucket of similar shapes. `request` is the latest one.
misses = Table(
    "tilefwk_misses",
    metadata,
    Column("bucket", _Hash, primary_key=True),
    Column("hash", _Hash, nullable=False, index=True),
    Column("name", AnyText, nullable=False),
    Column("kind", AnyText, nullable=False),
    Column("soc", AnyText, nullable=False),
    Column("count", BigInteger, nullable=False),
    Column("cost_us", Double, nullable=False, index=True),  # count x the default tiling's time
    Column("updated_at", Double, nullable=False),
    Column("request", Json(dict), nullable=False),
)

lookups = Table(
    "tilefwk_lookups",
    metadata,
    Column("minute", BigInteger, primary_key=True, autoincrement=False),
    Column("source", AnyText, primary_key=True),
    Column("count", BigInteger, nullable=False),
    Column("saved_us", Double, nullable=False),
    Column("measured_saved_us", Double, nullable=False, server_default="0"),  # a part of that
)

# Totals that serving processes keep by name, such as the swaps of the vLLM plugin.
counters = Table(
    "tilefwk_counters",
    metadata,
    Column("name", AnyText, primary_key=True),
    Column("total", Double, nullable=False),
)

# Each device measurement, apart from the search that asked for it, failures included.
measurements = Table(
    "tilefwk_measurements",
    metadata,
    Column("hash", _Hash, primary_key=True),
    Column("candidate_hash", _Hash, primary_key=True),
    Column("tiling", Json(dict), nullable=False),
    Column("samples_us", Json(list), nullable=False),
    Column("later_us", Json(dict), nullable=False, default=dict),
    Column("asked_by", AnyText, nullable=False, default=""),
    Column("program", AnyText, nullable=False, default=""),
    Column("checked_by", AnyText, nullable=False, default=""),
    Column("failure", AnyText),
    Column("created_at", Double, nullable=False),
    Column("device", AnyText, nullable=False, server_default=""),
    Column("figures", Json(dict), nullable=False, server_default="{}"),
    # The migration makes it partial on PostgreSQL too. Saying so here would load that dialect.
    Index("ix_tilefwk_measurements_failure", "hash", sqlite_where=text("failure IS NOT NULL")),
)

# What each home last meant by a calibration's name when it tuned. `home` is a digest.
calibrations = Table(
    "tilefwk_calibrations",
    metadata,
    Column("home", _Hash, primary_key=True),
    Column("name", AnyText, primary_key=True),
    Column("npu_arch", Integer, nullable=False),
    Column("constants", Json(dict), nullable=False),
)

# Those that cannot be worked out from this release and `calibrations`: each toolchain that was
# measured with, and the fingerprints of calibrations that were never recorded.
time_sources = Table(
    "tilefwk_time_sources", metadata, Column("time_source", AnyText, primary_key=True)
)

# What the vendor's compiler said of one config of a Triton kernel.
verdicts = Table(
    "tilefwk_verdicts",
    metadata,
    Column("hash", _Hash, primary_key=True),
    Column("compiler", AnyText, primary_key=True),
    Column("verdict", Json(dict), nullable=False),
    Column("created_at", Double, nullable=False),
)

# The servers that the vLLM plugin has recorded: a row for each model, chip, release and settings.
servers = Table(
    "tilefwk_servers",
    metadata,
    Column("key", _Hash, primary_key=True),
    Column("name", AnyText, nullable=False),
    Column("settings", Json(dict), nullable=False),
    Column("model_config", Json(dict), nullable=False),
    Column("started_at", Double, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("verdicts", Json(list), nullable=False),
)

# The sums over a server's steps in one minute, hour or day.
server_steps = Table(
    "tilefwk_server_steps",
    metadata,
    Column("server", _Hash, primary_key=True),
    Column("start", BigInteger, primary_key=True, autoincrement=False),
    Column("steps", Json(dict), nullable=False),
)

# The lengths of the batches and requests that drew the lowest random numbers.
server_samples = Table(
    "tilefwk_server_samples",
    metadata,
    Column("server", _Hash, primary_key=True),
    Column("kind", AnyText, primary_key=True),
    Column("draw", Double, primary_key=True),
    Column("recorded_at", Double, nullable=False),
    Column("lengths", Json(list), nullable=False),
)
