"""Why a lookup missed, as `cache why` reports it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Difference:
    field: str
    wanted: Any
    stored: Any


@dataclass(frozen=True)
class Reason:
    text: str
    nearest_hash: str | None = None
    nearest_name: str | None = None
    differences: tuple[Difference, ...] = ()
