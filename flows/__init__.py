"""Prefect flows, schedules and task runners. They wrap `tilefwk.tuning` and hold no logic."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilefwk.flows.tuning import tune_flow

__all__ = ["tune_flow"]

# Prefect's analytics start when it is imported, and every import of it here comes after this.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}


def __getattr__(name: str) -> Any:
    """Prefect takes seconds to import, and most of this package's users do not need it yet."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilefwk.flows.tuning import tune_flow

    return tune_flow
