"""A kernel's wrapper describes the same op at every launch, and checking it takes long."""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import numpy as np

MOST_RECENT = 4096

Record = TypeVar("Record")


def _plain(value: object) -> object:
    if isinstance(value, range):
        return {"\0range": repr(value)}
    if isinstance(value, np.integer):
        return int(value)
    raise TypeError("a file or a callable may have changed since")


# Unlike a tuple of the values, it tells 1, 1.0 and True apart.
_as_text = json.JSONEncoder(default=_plain, check_circular=False).encode


class Recent(Generic[Record]):
    """Gives the same record for the same plain values."""

    def __init__(self) -> None:
        self._records: OrderedDict[str, Record] = OrderedDict()

    def record(
        self, fields: Mapping[str, Any], parse: Callable[[Mapping[str, Any]], Record]
    ) -> Record:
        try:
            text = _as_text(fields)
        except (TypeError, ValueError, RecursionError):
            return parse(fields)
        if (record := self._records.get(text)) is None:
            record = self._records[text] = parse(fields)
            if len(self._records) > MOST_RECENT:
                self._records.popitem(last=False)
        return record
