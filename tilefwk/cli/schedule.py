"""`schedule add|list|remove|run`."""

import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefwk.base.errors import InputError, NotInstalledError, TilefwkError, suggest
from tilefwk.cli import options
from tilefwk.cli.options import described, takes_flags
from tilefwk.cli.output import moment_text, print_json, show
from tilefwk.tuning.options import MeasureOptions, SearchOptions, picked
from tilefwk.tuning.server.options import ServerOptions
from tilefwk.workload.options import InputOptions, from_anywhere, is_recording

if TYPE_CHECKING:
    from tilefwk.schedules.definitions import Job
    from tilefwk.schedules.summary import JobSummary

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="""Manage the jobs that `tilefwk serve` runs.

    Example: tilefwk schedule add hourly misses --every 1h
    """,
)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's name.")]
_SEARCHING = {
    *SearchOptions.__annotations__,
    *MeasureOptions.__annotations__,
    *("soc", "calibration", "toolchain"),
}
# What each job takes beside its trigger.
_JOB_OPTIONS = {
    "tune": {*_SEARCHING, *InputOptions.__annotations__, "INPUT", "set"},
    "misses": {*_SEARCHING, "budget", "module"},
    "server": {*ServerOptions.__annotations__, "INPUT", "soc", "toolchain", "budget"},
    "verify": set(),
    "retention": {"keep"},
}
_SHOWN_ROWS = 30
_NOT_SERVED = "Nothing fires until `tilefwk serve` runs."


@app.command()
@takes_flags(ServerOptions, InputOptions, SearchOptions, MeasureOptions)
def add(
    name: Name,
    job: Annotated[
        str, typer.Argument(metavar="JOB", help="tune, misses, server, verify or retention.")
    ],
    path: Annotated[
        Path | None,
        typer.Argument(metavar="[INPUT]", help="A file or a drop folder; for server, a script."),
    ] = None,
    cron: Annotated[
        str | None, described("TEXT", "Five cron fields, such as '30 2 * * *'.")
    ] = None,
    every: Annotated[
        str | None, described("DURATION", "An interval, such as 15m, 6h or 1d.")
    ] = None,
    timezone: Annotated[str | None, described("ZONE", "Of --cron; else this machine's.")] = None,
    soc: options.Soc = None,
    assignments: options.Set = None,
    calibration: options.Calibration = None,
    toolchain: options.Toolchain = None,
    budget: Annotated[
        str | None,
        described("DURATION", "A run's time: misses (10m; measuring, 12h), server (6h)."),
    ] = None,
    module: Annotated[
        list[str] | None,
        described("NAME", "For misses: a module or file with Triton kernels. It may be repeated."),
    ] = None,
    keep: Annotated[str | None, described("DURATION", "For retention: what stays (30d).")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="If the name is taken.")] = False,
    **tuning: Any,
) -> None:
    """Add a schedule, whether or not `tilefwk serve` is running.

    tune: tune a file, or the profiles and logs in a folder. misses: tune what lookups missed, then
    stale entries. server: `tune-server`, by default on the recorded traffic. verify: replay the
    whole cache. retention: drop old runs, trials and counters.

    Example: tilefwk schedule add nightly tune profiles/ --soc 910B4 --cron '30 2 * * *'
    """
    from tilefwk.schedules.definitions import Schedule, save_schedule
    from tilefwk.schedules.triggers import parse_trigger

    own = {
        "INPUT": path,
        "soc": soc,
        "set": assignments or None,
        "calibration": calibration,
        "toolchain": toolchain,
        "budget": budget,
        "module": module or None,
        "keep": keep,
    }
    given = {name: value for name, value in own.items() if value is not None} | tuning
    trigger = parse_trigger(cron, every, timezone, time.time())
    save_schedule(Schedule(name=name, job=_job(job, given), trigger=trigger), replace=replace)
    following = f"Next run: {moment_text(trigger.next_after(time.time()))}."
    print(f"Added {name}: {job}, {trigger}. {following if _is_served() else _NOT_SERVED}")


def _is_served() -> bool:
    try:
        from tilefwk.flows.address import service_api_url
    except NotInstalledError:  # `schedule run --direct` still runs it
        return False
    return bool(service_api_url())


@app.command("list")
def list_command(as_json: options.Json = False) -> None:
    """List the schedules, with their last and next runs.

    Example: tilefwk schedule list
    """
    from tilefwk.flows.schedule_status import schedule_statuses
    from tilefwk.report.text import add_row, new_table
    from tilefwk.schedules.definitions import added_at
    from tilefwk.storage.database import Database
    from tilefwk.storage.schedule_runs import last_run

    with Database(read_only=True) as database:
        found = [
            (status, last_run(database, status.name, added_at(status.name)))
            for status in schedule_statuses()
        ]
    if as_json:
        listed = [asdict(status) | {"last_run": run and asdict(run)} for status, run in found]
        print_json({"schedules": listed})
    elif not found:
        print("There are no schedules; add one with `tilefwk schedule add`.")
    else:
        table = new_table("Name", "Job", "Trigger", "Next run", "Last run", "Result")
        for status, run in found:
            said = run and (run.error or run.summary.get("headline"))
            result = (f"{run.status}: {said}" if said else run.status) if run else "-"
            moments = moment_text(status.next_at), moment_text(run.started_at if run else None)
            add_row(table, status.name, status.job, status.trigger, *moments, result)
        show([table] if found[0][0].is_served else [table, _NOT_SERVED])


@app.command()
def remove(name: Name) -> None:
    """Remove a schedule. A run under way goes on to its end.

    Example: tilefwk schedule remove nightly
    """
    from tilefwk.schedules.definitions import remove_schedule

    remove_schedule(name)
    print(f"Removed {name}.")


@app.command()
def run(name: Name, direct: options.Direct = False, as_json: options.Json = False) -> None:
    """Run a schedule's job now, and wait for it. It fails if a run is already under way.

    Example: tilefwk schedule run nightly
    """
    from tilefwk.schedules.definitions import read_schedule
    from tilefwk.schedules.jobs import run_schedule

    schedule = read_schedule(name)
    if direct:
        summary = run_schedule(schedule)
    else:
        from tilefwk.flows.launch import run_schedule_in_flow

        summary = run_schedule_in_flow(name)
    if as_json:
        print_json({key: value for key, value in asdict(summary).items() if key != "history"})
    else:
        _print_summary(summary)
    if summary.has_failed:
        raise TilefwkError(f"the run of {name} failed")


def _job(kind: str, given: dict[str, Any]) -> "Job":
    from tilefwk.schedules.definitions import MissesJob, RetentionJob, TuneJob, VerifyJob
    from tilefwk.schedules.jobs import setup_of
    from tilefwk.schedules.kernel_modules import checked_module
    from tilefwk.schedules.triggers import parse_duration
    from tilefwk.tuning.device.budget import require_budget
    from tilefwk.tuning.device.settings import ADD_MEASURING
    from tilefwk.workload import load
    from tilefwk.workload.profile.reader import kv_lens_text

    if kind not in _JOB_OPTIONS:
        raise InputError(f"unknown job {kind!r}", suggest(kind, _JOB_OPTIONS))
    for name in given:
        if name not in _JOB_OPTIONS[kind]:
            flag = name if name.isupper() else f"--{name.replace('_', '-')}"
            raise InputError(f"the {kind} job does not take this", "leave it out", flag)
    if kind == "verify":
        return VerifyJob()
    if kind == "retention":
        return RetentionJob(keep_seconds=parse_duration(given.get("keep", "30d"), "--keep"))
    if kind == "server":
        return _server_job(given)
    search = picked(given, SearchOptions, "calibration", "toolchain", "on_device", "measure")
    measuring_options = picked(given, MeasureOptions)
    search["measure_options"] = {
        name: value for name, value in measuring_options.items() if name not in search
    }
    if "measure" in given:  # its commands will run in this folder, wherever `serve` does
        search["measure_options"]["folder"] = str(Path.cwd())
    if "soc" in given:
        search["soc"] = _soc_from_anywhere(given["soc"])
    job: TuneJob | MissesJob
    if kind == "misses":
        measures = "measure" in given or "on_device" in given
        for name in ("soc", "toolchain"):
            if name in given and not measures:
                raise InputError("it acts only on measurements", ADD_MEASURING, f"--{name}")
        budget = given.get("budget", "12h" if measures else "10m")
        if "module" in given:
            modules = tuple(map(checked_module, given["module"]))
            search |= {"modules": modules, "folder": str(Path.cwd())}
        job = MissesJob(budget_seconds=parse_duration(budget, "--budget"), **search)
    else:
        inputs = picked(given, InputOptions)
        job = TuneJob(
            path=_input_path(given.get("INPUT")),
            kv_lens=kv_lens_text(given["kv_lens"]) if "kv_lens" in given else None,
            inputs={
                name: text if name != "clients" else inputs[name]
                for name, text in from_anywhere(inputs).items()
                if name != "kv_lens"
            },
            settings=options.settings_from(given.get("set")),
            **search,
        )
        if job.inputs and Path(job.path).is_file():  # a wrong one fails now, and not at night
            load(job.path, job.soc, **job.input_options)
    if measuring := job.measuring():  # a missing command or device fails now
        require_budget(measuring)
    setup_of(job)
    return job


def _server_job(given: dict[str, Any]) -> "Job":
    from tilefwk.schedules.definitions import ServerJob
    from tilefwk.schedules.server_settings import check_server_job
    from tilefwk.schedules.triggers import parse_duration

    if "INPUT" not in given:
        raise InputError("the server job needs a script", "name it after `server`")
    paths: dict[str, Any] = {name: given[name] for name in ("model", "traffic") if name in given}
    job = ServerJob(
        path=str(given["INPUT"].absolute()),
        budget_seconds=parse_duration(given.get("budget", "6h"), "--budget"),
        soc=_soc_from_anywhere(given["soc"]) if "soc" in given else None,
        toolchain=given.get("toolchain"),
        options=picked(given, ServerOptions) | from_anywhere(paths),
    )
    check_server_job(job)
    return job


def _input_path(path: Path | None) -> str:
    if path is None:
        raise InputError("the tune job needs an input", "name a file or a folder after `tune`")
    if is_recording(path):  # the server may start later
        return str(path)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        raise InputError("there is no such file or folder", "create it first", file=str(path))
    return str(path.absolute())


def _soc_from_anywhere(soc: str) -> str:
    """Scheduled runs have another working folder."""
    from tilefwk.workload.fields import choose_chip

    return choose_chip(soc, None, Path(), "--soc")[1]


def _print_summary(summary: "JobSummary") -> None:
    from tilefwk.report.text import add_row, new_table, time_text

    if not summary.rows:
        print(summary.headline)
        return

    def cell(column: str, value: Any) -> Any:
        if column.endswith("_us"):
            return time_text(value)
        return f"{value:,.2f}" if isinstance(value, float) else "" if value is None else value

    columns = [column for column in summary.rows[0] if column != "contents"]
    table = new_table(*(column.replace("_", " ").capitalize() for column in columns))
    for row in summary.rows[:_SHOWN_ROWS]:
        add_row(table, *(cell(each, row[each]) for each in columns))
    more = ["--json lists more rows."] if summary.rows[_SHOWN_ROWS:] else []
    show([table, *more, summary.headline])
