"""What the vendor's compiler said of a Triton kernel. Verdicts differ between its versions."""

import time
from typing import Any

from sqlalchemy import Connection, select

from tilefwk.storage.database import Database, upsert
from tilefwk.storage.tables import verdicts


def read_verdict(database: Database, request_hash: str, compiler: str) -> dict[str, Any] | None:
    query = select(verdicts.c.verdict).filter_by(hash=request_hash, compiler=compiler)
    return next((row.verdict for row in database.rows(query)), None)


def save_verdict(
    connection: Connection, request_hash: str, compiler: str, verdict: dict[str, Any]
) -> None:
    row = {"verdict": verdict, "created_at": time.time()}
    insert = upsert(connection, verdicts).values(hash=request_hash, compiler=compiler, **row)
    connection.execute(insert.on_conflict_do_update(index_elements=["hash", "compiler"], set_=row))
