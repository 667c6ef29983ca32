"""Format version 3. It runs in one transaction, with one function for each change.

A step spells out its tables and uses plain SQL, since storage/tables.py moves on with later
formats. It leaves a damaged row as it is, for `cache verify` to find.
"""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from alembic import op

from tilefwk.cache import format_2
from tilefwk.cache.key import digest
from tilefwk.storage.rewriting import rewrite_entries

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    _extend_device_runs(op.get_bind())
    _one_result_row(op.get_bind())
    _add_recordings()
    _give_each_op_one_template(op.get_bind())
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


def _one_result_row(connection: sa.Connection) -> None:
    """Gives old runs what views now read: a graph's kernels as rows, totals, notes and commands."""
    op.execute("ALTER TABLE tilefwk_results RENAME COLUMN verdict TO details")
    saved: sa.Column[float] = sa.Column(
        "measured_saved_us", sa.Double(), nullable=False, server_default="0"
    )
    op.add_column("tilefwk_lookups", saved)
    change = sa.text("UPDATE tilefwk_runs SET summary = :summary, status = :status WHERE id = :id")
    query = sa.text("SELECT input, soc, command, status, summary FROM tilefwk_runs WHERE id = :id")
    for run_id in connection.scalars(sa.text("SELECT id FROM tilefwk_runs")).all():
        run = connection.execute(query, {"id": run_id}).one()
        with suppress(ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
            summary = _decoded(run.summary)
            if "soc" in summary:  # a report, and not the summary of a schedule's job
                path = run.input if run.command == "tune" else ""
                options = {"soc": run.soc.removeprefix("Ascend")}
                summary.setdefault("commands", {"path": path, "options": options})
                steps = summary.pop("step_totals", [])
                summary["headlines"] = _old_totals(connection, run_id) + [
                    {"stock_gain": None, "is_untuned": False} | each for each in steps
                ]
                summary["notes"] = _old_notes(summary)
            device = summary.get("device") or {}
            failed = {each["kernel"] for each in device.get("failures", ())}
            has_failures = run.status == "completed" and (
                any(row.get("problem") for row in summary.get("rows", ()))
                or failed.intersection(device.get("unmeasured", ()))
                or device.get("set_aside")
            )
            status = "completed with failures" if has_failures else run.status
            connection.execute(
                change, {"id": run_id, "summary": json.dumps(summary), "status": status}
            )


def _decoded(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value  # PostgreSQL has decoded it


def _old_totals(connection: sa.Connection, run_id: int) -> list[dict[str, Any]]:
    """Hands each graph's route over to its kernels, and adds up what is worth applying."""
    query = sa.text("SELECT * FROM tilefwk_results WHERE run_id = :id ORDER BY position")
    rows = [row._asdict() for row in connection.execute(query, {"id": run_id})]
    children: dict[int | None, list[dict[str, Any]]] = {}
    for row in rows:
        children.setdefault(row["graph_position"], []).append(row)
    totals: dict[str, Counter[str]] = {}
    for row in children.get(None, ()):
        own = children.get(row["position"], [])
        is_alike = all(each["timing"] == row["timing"] for each in own)
        if own:
            _share_out(connection, row, own, is_alike)
        for each in [row] if is_alike else own:
            totals.setdefault(each["timing"], Counter())["all"] += (
                each["count"] * each["default_us"]
            )
        for each in own or [row]:
            is_stock = each["route"] in ("order", "bank", "autotune")
            totals[each["timing"]].update(saved=each["saved_us"], stock=is_stock * each["saved_us"])
    return [
        {"name": "", "timing": timing, "gain_range": None, "is_untuned": False}
        | {"default_us": us["all"], "time_us": us["all"] - us["saved"]}
        | {"gain": us["all"] / (us["all"] - us["saved"])}
        | {"stock_gain": us["all"] / (us["all"] - us["stock"])}
        for timing, us in sorted(totals.items())
        if us["all"] > us["saved"]
    ]


def _share_out(
    connection: sa.Connection, graph: dict[str, Any], own: list[dict[str, Any]], is_alike: bool
) -> None:
    """Scales the savings of a graph's kernels to that of the graph, since they may overlap."""
    saved_us, *parts_us = (r["count"] * (r["default_us"] - r["time_us"]) for r in [graph, *own])
    share = min(max(saved_us / sum(parts_us), 0.0), 1.0) if is_alike and sum(parts_us) else 1.0
    for row in own:
        row["saved_us"] *= share
        row["details"] = _decoded(row["details"]) | {"graph": graph["name"], "passed_on": share}
    graph |= {"route": "", "saved_us": sum(row["saved_us"] for row in own)}
    graph["details"] = _decoded(graph["details"])
    change = sa.text(
        "UPDATE tilefwk_results SET route = :route, saved_us = :saved_us, details = :details"
        " WHERE run_id = :run_id AND position = :position"
    )
    connection.execute(change, [r | {"details": json.dumps(r["details"])} for r in [graph, *own]])


def _old_notes(summary: dict[str, Any]) -> list[dict[str, Any]]:
    device, memory, study = (summary.get(name) for name in ("device", "memory", "flag_study"))
    skipped = "{op}, {count:,} times, {measured_us:,.0f} us: {reason}"
    notes = {
        ("warnings", "Warning", 2): summary.get("warnings"),
        ("memory", "Memory in the largest step", 2): memory
        and [
            "{:,.1f} GB of weights and {:,.1f} GB of KV cache, on a chip with {:,.1f} GB".format(
                *(memory[f"{part}_bytes"] / 1e9 for part in ("weights", "kv", "capacity"))
            )
        ],
        ("device", "Device", 4): device
        and [
            "{runs:,} new runs, within a budget of {budget:,}.".format(**device),
            *(f"Not measured: {name}: {why}" for name, why in device["unmeasured"].items()),
            *("{kernel}, {tiling}: {reason}".format(**each) for each in device["failures"]),
        ],
        ("skipped", "Skipped", 0): [skipped.format(**each) for each in summary["skipped"]],
        ("flags", "AutoFuse's flags", 0): study
        and [
            "{kernels} vector kernels take {default_us:,.1f} us without them, and {time_us:,.1f} "
            "us with them, simulated. AutoFuse compiles {autofuse_kernels}.".format(**study),
            f"AUTOFUSE_DFX_FLAGS='{study['flags']}'",
        ],
    }
    return [
        {"topic": topic, "heading": heading, "urgent_lines": urgent_lines, "lines": lines}
        for (topic, heading, urgent_lines), lines in notes.items()
        if lines
    ]


def _add_recordings() -> None:
    """Adds the tables in which the vLLM plugin records servers."""
    op.create_table(
        "tilefwk_servers",
        sa.Column("key", sa.String(16), primary_key=True),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("settings", sa.JSON(), nullable=False),
        sa.Column("model_config", sa.JSON(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.Column("verdicts", sa.JSON(), nullable=False),
    )
    op.create_table(
        "tilefwk_server_steps",
        sa.Column("server", sa.String(16), primary_key=True),
        sa.Column("start", sa.BigInteger(), primary_key=True, autoincrement=False),
        sa.Column("steps", sa.JSON(), nullable=False),
    )
    op.create_table(
        "tilefwk_server_samples",
        sa.Column("server", sa.String(16), primary_key=True),
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("draw", sa.Double(), primary_key=True),
        sa.Column("recorded_at", sa.Double(), nullable=False),
        sa.Column("lengths", sa.JSON(), nullable=False),
    )


def _give_each_op_one_template(connection: sa.Connection) -> None:
    """Move each measured entry of an op's other template to the operator that now names it.

    Its device runs stay where they are, since their hash leaves the operator out.
    """
    query = sa.text(
        "SELECT hash, CAST(tiling AS TEXT) AS tiling, checked_by, program FROM tilefwk_measurements"
    )
    checked: set[tuple[str, str]] = set()
    for run in connection.execute(query).mappings():
        with suppress(TypeError, ValueError):
            checked |= format_2.checked_tilings([{**run, "tiling": json.loads(run["tiling"])}])
    rewrite_entries(connection, lambda data: format_2.upgrade_entry(data, checked), "measured")
