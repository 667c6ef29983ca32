"""Reading many rows as one text, for the background of a serving process.

The drivers give up the interpreter for every row, and a busy process hands it back only after 5 ms.
"""

from functools import reduce
from typing import Any

from sqlalchemy import Select, Text, cast, func, select

from tilefwk.storage.database import Database


def as_one_text(query: Select[Any]) -> Select[Any]:
    """Join a query's rows into one text.

    Its columns must hold no tab or line break; a row that does comes back misshapen.
    """
    cells: list[Any] = [cast(column, Text) for column in query.subquery().c]
    return select(
        func.aggregate_strings(reduce(lambda left, cell: left + "\t" + cell, cells), "\n")
    )


def text_rows(
    database: Database, one_text: Select[Any], parameters: dict[str, Any]
) -> list[list[str]]:
    texts = [row[0] for row in database.rows(one_text, parameters) if row[0]]
    return [line.split("\t") for text in texts for line in text.split("\n")]
