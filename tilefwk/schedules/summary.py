"""What a scheduled job says of its run, in the terminal, in Prefect and in the store."""

from dataclasses import dataclass, field
from typing import Any

from tilefwk.base.errors import TilefwkError

# What became of a miss. The first two take it off the queue.
TUNED, INVALID, FAILED = "tuned", "invalid", "failed"


@dataclass(frozen=True)
class JobSummary:
    headline: str
    rows: list[dict[str, Any]] = field(default_factory=list)  # a table: all have the same keys
    has_failed: bool = False
    regressions: list[dict[str, Any]] = field(default_factory=list)  # the headline has them too
    history: dict[str, Any] | None = None  # the recordings that the next one is compared with
    problems_of_tunes: list[str] = field(default_factory=list)  # which went on all the same


class FailedJobError(TilefwkError):
    """Marks a run as failed, in the store and in Prefect, though it has a summary."""

    def __init__(self, summary: JobSummary) -> None:
        super().__init__(summary.headline)
        self.summary = summary
