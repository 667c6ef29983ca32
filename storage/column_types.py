"""Column types that behave alike on SQLite and PostgreSQL, and that bear damage."""

import json
import re
from typing import Any

from sqlalchemy import JSON, Dialect, Text, TypeDecorator

# PostgreSQL refuses NUL, and neither database can encode a lone surrogate.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")

encode_json = json.JSONEncoder(allow_nan=False).encode  # only SQLite would take a NaN


def decode_json(text: str | bytes) -> Any:
    """None where the text is damaged."""
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return None


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\N{REPLACEMENT CHARACTER}", text)


class AnyText(TypeDecorator[str]):
    """Takes any Python string, such as a name from a workload or the path of a file."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and storable(value)

    def process_result_value(self, value: object, dialect: Dialect) -> str | None:
        return None if value is None else str(value)  # SQLite lets any column hold any type


class Json(TypeDecorator[Any]):
    """An object or an array. A damaged one reads as empty, so that it fails no other row."""

    impl = JSON
    cache_ok = True

    def __init__(self, holds: type[dict[str, Any]] | type[list[Any]]) -> None:
        super().__init__()
        self.holds = holds

    def process_result_value(self, value: object, dialect: Dialect) -> Any:
        return value if isinstance(value, self.holds) else self.holds()
