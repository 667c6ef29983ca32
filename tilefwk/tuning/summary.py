"""What a scheduled job says of its run, in the terminal, in Prefect and in the store."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class JobSummary:
    headline: str
    rows: list[dict[str, Any]] = field(default_factory=list)  # a table: all have the same keys
    has_failed: bool = False
