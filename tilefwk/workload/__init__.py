"""A reader for each input format, and the writer of workload files."""

from tilefwk.workload.loading import load
from tilefwk.workload.record import ProfileSummary, Skipped, WallClock, Workload

__all__ = ["ProfileSummary", "Skipped", "WallClock", "Workload", "load"]
