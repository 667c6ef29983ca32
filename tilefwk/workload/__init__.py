"""A reader for each input format, and the writer of workload files."""

from tilefwk.kinds.record import Skipped
from tilefwk.workload.loading import load, workload_from_model
from tilefwk.workload.model.serving_shape import ServingShape
from tilefwk.workload.record import BusiestPipe, ProfileSummary, WallClock, Workload
from tilefwk.workload.writer import write_workload

__all__ = [
    "BusiestPipe",
    "ProfileSummary",
    "ServingShape",
    "Skipped",
    "WallClock",
    "Workload",
    "load",
    "workload_from_model",
    "write_workload",
]
