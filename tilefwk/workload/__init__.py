"""A reader for each input format, and the writer of workload files.

Each name loads on first use, so that `--help` can list the readers' options without the readers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
_MODULES = {
    "ServingShape": "model.serving_shape",
    "load": "loading",
    "workload_from_model": "loading",
    "write_workload": "writer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'record')}"), name)
