"""What is kept of one search. Workers make these, and are spared the import of SQLAlchemy."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class SearchRecord:
    hash: str
    search_key: str  # a digest of `settings`
    settings: dict[str, Any]
    evaluations: int
    summary: dict[str, Any] = field(default_factory=dict)
    trials: list[dict[str, Any]] = field(default_factory=list)
