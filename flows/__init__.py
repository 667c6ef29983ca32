"""Prefect flows, schedules and task runners. They wrap `tilefwk.tuning` and hold no logic."""

import os

# Prefect's analytics start when it is imported, and every import of it here comes after this.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
}
