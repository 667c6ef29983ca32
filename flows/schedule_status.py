"""The schedules with their next firing times. It needs neither Prefect nor a server."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from tilefwk.flows.address import service_api_url
from tilefwk.schedules.definitions import Schedule, read_schedules


@dataclass(frozen=True)
class ScheduleStatus:
    name: str  # its runs are recorded with the command `schedule NAME`
    job: str  # tune, misses, verify or retention
    trigger: str
    next_at: float | None  # None while `tilefwk serve` is not running, since nothing fires then
    is_served: bool


def schedule_statuses(schedules: Iterable[Schedule] | None = None) -> list[ScheduleStatus]:
    is_served, now = service_api_url() is not None, time.time()
    return [
        ScheduleStatus(
            schedule.name,
            schedule.job.kind,
            str(schedule.trigger),
            schedule.trigger.next_after(now) if is_served else None,
            is_served,
        )
        for schedule in (read_schedules() if schedules is None else schedules)
    ]
