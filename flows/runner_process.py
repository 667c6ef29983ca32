"""The flow runner's own process: it keeps a deployment for each schedule, and runs their flows."""

import asyncio
from datetime import UTC, datetime, timedelta

from prefect.client.orchestration import PrefectClient, get_client
from prefect.client.schemas.filters import FlowFilter, FlowRunFilter
from prefect.client.schemas.schedules import CronSchedule, IntervalSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner
from prefect.states import Crashed
from prefect.types.entrypoint import EntrypointType

from tilefwk.flows.scheduled import SCHEDULE_FLOW, schedule_flow
from tilefwk.schedules.definitions import Schedule, file_versions, read_schedules
from tilefwk.schedules.triggers import Cron, Interval

_POLL_SECONDS = 2
_MOST_RUNS_AT_ONCE = 8  # each is a process; more wait their turn
_STOPPED = "`tilefwk serve` was stopped"
_OURS = FlowFilter.model_validate({"name": {"any_": [SCHEDULE_FLOW]}})


async def main() -> None:
    runner = Runner(
        "tilefwk", query_seconds=_POLL_SECONDS, prefetch_seconds=0, limit=_MOST_RUNS_AT_ONCE
    )
    async with get_client() as client, asyncio.TaskGroup() as group:
        await _clear_last_service(client)
        group.create_task(_follow_schedules(runner, client))
        group.create_task(runner.start())


async def _clear_last_service(client: PrefectClient) -> None:
    """Its runs died with it, and the firings missed since then would all start at once."""
    unfinished = FlowRunFilter.model_validate(
        {
            "state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}},
            "deployment_id": {"is_null_": False},
            "expected_start_time": {"before_": datetime.now(UTC)},
        }
    )
    while runs := await client.read_flow_runs(flow_filter=_OURS, flow_run_filter=unfinished):
        for run in runs:
            if run.state and run.state.is_scheduled():
                await client.delete_flow_run(run.id)
            else:
                await client.set_flow_run_state(run.id, Crashed(message=_STOPPED), force=True)


async def _follow_schedules(runner: Runner, client: PrefectClient) -> None:
    deployed: list[Schedule] = []
    while True:
        seen = file_versions()
        schedules = read_schedules()
        names = {schedule.name for schedule in schedules}
        for deployment in await client.read_deployments(flow_filter=_OURS):
            if deployment.name not in names:
                await client.delete_deployment(deployment.id)
        for schedule in schedules:
            if schedule not in deployed:
                await runner.aadd_deployment(await _deployment(schedule))
        deployed = schedules
        while file_versions() == seen:
            await asyncio.sleep(_POLL_SECONDS)


async def _deployment(schedule: Schedule) -> RunnerDeployment:
    return await schedule_flow.ato_deployment(
        schedule.name,
        description=f"{schedule.job.kind}, {schedule.trigger}",
        parameters={"name": schedule.name},
        schedules=[prefect_schedule(schedule.trigger)],
        entrypoint_type=EntrypointType.MODULE_PATH,  # the default is a path from the working folder
    )


def prefect_schedule(trigger: Cron | Interval) -> CronSchedule | IntervalSchedule:
    if isinstance(trigger, Cron):
        day_or = trigger.either_day_matches
        return CronSchedule(cron=trigger.text, timezone=trigger.timezone, day_or=day_or)
    anchor = datetime.fromtimestamp(trigger.anchor, UTC)
    interval = timedelta(seconds=trigger.seconds)
    return IntervalSchedule(interval=interval, anchor_date=anchor, timezone="UTC")


if __name__ == "__main__":
    asyncio.run(main())
