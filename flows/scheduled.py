"""The flow that every schedule runs. Its one parameter is the schedule's name."""

from datetime import UTC, datetime
from typing import cast

from prefect import flow
from prefect.artifacts import create_table_artifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter, FlowFilter, FlowRunFilter
from prefect.client.schemas.objects import TERMINAL_STATES, State
from prefect.states import Completed

from tilefwk.flows.tasks import Sealed, task_runner
from tilefwk.flows.tuning import TUNING_FLOW
from tilefwk.schedules.definitions import AlreadyRunningError, read_schedule
from tilefwk.schedules.jobs import run_schedule
from tilefwk.schedules.summary import FailedJobError, JobSummary

SCHEDULE_FLOW = "tilefwk-schedule"
_MOST_ARTIFACT_ROWS = 200


@flow(name=SCHEDULE_FLOW, flow_run_name="{name}", persist_result=False)
def schedule_flow(name: str) -> State[Sealed]:
    """The state holds the summary, or the reason why the run was skipped."""
    try:
        with task_runner() as runner:
            summary = run_schedule(read_schedule(name), runner, _forget_flow_runs)
    except AlreadyRunningError as error:
        return Completed(name="Skipped", message=str(error), data=Sealed(error))
    if summary.rows:
        create_table_artifact(summary.rows[:_MOST_ARTIFACT_ROWS], description=summary.headline)
    if summary.has_failed:
        raise FailedJobError(summary)
    return Completed(message=summary.headline, data=Sealed(summary))


def run_now(name: str) -> JobSummary:
    try:
        outcome: JobSummary | AlreadyRunningError = cast(Sealed, schedule_flow(name)).value
    except FailedJobError as error:
        return error.summary
    if isinstance(outcome, AlreadyRunningError):
        raise outcome
    return outcome


def _forget_flow_runs(before: float) -> int:
    """Ours only, since the server may be shared. Tasks and logs go with their flow run."""
    ours = FlowFilter.model_validate({"name": {"any_": [TUNING_FLOW, SCHEDULE_FLOW]}})
    old = {"expected_start_time": {"before_": datetime.fromtimestamp(before, UTC)}}
    ended = FlowRunFilter.model_validate(old | {"state": {"type": {"any_": TERMINAL_STATES}}})
    removed = 0
    with get_client(sync_client=True) as client:
        while runs := client.read_flow_runs(flow_filter=ours, flow_run_filter=ended):
            theirs = ArtifactFilter.model_validate({"flow_run_id": {"any_": [r.id for r in runs]}})
            while artifacts := client.read_artifacts(artifact_filter=theirs):
                for artifact in artifacts:
                    client.delete_artifact(artifact.id)
            for run in runs:
                client.delete_flow_run(run.id)
            removed += len(runs)
    return removed
