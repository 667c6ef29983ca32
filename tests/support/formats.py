"""The fixtures of released formats, restored by plain SQL."""

import json
from dataclasses import replace
from pathlib import Path

import tilefwk
from support.stores import raw_connection

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows_of(fixture, table=None):
    rows = map(json.loads, (fixture / "rows.jsonl").read_text().splitlines())
    return [(name, row) for name, row in rows if table in (None, name)]


def restore_store(fixture, url):
    with raw_connection(url) as connection:
        dialect = connection.dialect.name
        for statement in (fixture / f"schema-{dialect}.sql").read_text().splitlines():
            connection.exec_driver_sql(statement)
        for table, row in rows_of(fixture):
            values = [bytes.fromhex(v["hex"]) if isinstance(v, dict) else v for v in row.values()]
            names = ", ".join(f'"{name}"' for name in row)
            marks = ", ".join(["?" if dialect == "sqlite" else "%s"] * len(row))
            connection.exec_driver_sql(
                f"INSERT INTO {table} ({names}) VALUES ({marks})", tuple(values)
            )
        if dialect == "postgresql":
            connection.exec_driver_sql("SELECT setval('tilefwk_runs_id_seq', 100)")


def restore_bundle(fixture, path):
    path.write_bytes(bytes.fromhex((fixture / "bundle.hex").read_text()))
    return path


def load_after_the_upgrade_step(fixture, name):
    """Format 1 tuned every matmul and TND call as a kernel of one's own, which an op now says."""
    workload = tilefwk.load(fixture / name)
    if "0001" not in fixture.name:
        return workload
    ops = json.loads((fixture / name).read_text())["ops"]
    for op in [*ops, *(node for each in ops for node in each.get("nodes", ()))]:
        if "matmul" in (op.get("kind"), op.get("op", "").lower()) or op.get("layout") == "TND":
            op["operator"] = "own"
    return replace(workload, ops=tuple(tilefwk.make_op(**op) for op in ops))
