"""A tune of one server, from its script and traffic to a stored winner and a report."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tilefwk.base.errors import DamagedEntryError, InputError, TilefwkError, located
from tilefwk.base.hardware import find_chip
from tilefwk.base.limits import MAX_REPLAY_CLIENTS, MAX_SCHEDULED_REQUESTS, MAX_SERVER_STARTS
from tilefwk.cache.key import FunctionKey, canonical_json, digest
from tilefwk.kinds.pinning import tiling_of
from tilefwk.kinds.settings import CPU, ON_CPU, SettingsOp, SettingsTemplate
from tilefwk.kinds.target import Target
from tilefwk.report.notes import names_text
from tilefwk.report.run_record import report_record
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.plans.keys import function_key, measurements_hash, problem_of
from tilefwk.serving.replay import served_plans
from tilefwk.serving.reporting import report_of
from tilefwk.serving.targets import resolve_setup
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_timed_alike
from tilefwk.storage.measurements import read_measurements
from tilefwk.storage.runs import add_progress, recorded_run, save_results
from tilefwk.storage.search_record import SearchRecord
from tilefwk.storage.searches import read_searches
from tilefwk.tuning.device.device import VISIBLE_DEVICES, Device
from tilefwk.tuning.device.loop import store_winner
from tilefwk.tuning.device.runs import (
    NoBaselineError,
    OutOfRunsError,
    Runs,
    counted_runs,
    without_other_devices,
)
from tilefwk.tuning.options import picked
from tilefwk.tuning.server.launch import other_steps, require_launchable
from tilefwk.tuning.server.machine import device_name, installed_versions, require_free
from tilefwk.tuning.server.options import USUAL_STARTS, ServerOptions
from tilefwk.tuning.server.replay import sample_of
from tilefwk.tuning.server.result import ServerResult, result_fields
from tilefwk.tuning.server.runner import ServerRunner, ServerTrial
from tilefwk.tuning.server.search import LEAST_STARTS, Earlier, Search
from tilefwk.tuning.server.space import ServerSpace, default_choices, labels_of, varied_choices
from tilefwk.tuning.server.stored import config_digest, script_digest
from tilefwk.upkeep.states import record_time_sources
from tilefwk.workload import Workload
from tilefwk.workload.options import InputOptions
from tilefwk.workload.server.command import read_command
from tilefwk.workload.server.rewriting import script_with
from tilefwk.workload.server.script import open_script, read_script, requests_of
from tilefwk.workload.server.settings import Resolved
from tilefwk.workload.server.traffic import Request, chat_requests

_START_SECONDS = 1800
_USUAL_RUN_SECONDS = 900  # ten minutes to start, and five to replay
_REQUESTS_A_CLIENT, _LEAST_REQUESTS = 4, 64
_MOST_EARLIER = 3
_MOST_STEPS = 8
_LIMITS = {"max_tpot": "tpot_ms", "max_ttft": "ttft_ms"}

Tell = Callable[[str], None]


@dataclass(frozen=True)
class ServerTune:
    """All that is known before the first start."""

    space: ServerSpace
    trial: ServerTrial
    target: Target
    starts: int
    retry_failed: bool
    warnings: tuple[str, ...]

    @property
    def op(self) -> SettingsOp:
        return self.space.template.op

    @property
    def key(self) -> FunctionKey:
        return function_key(self.op, self.target)

    def finished(self, database: Database) -> SearchRecord | None:
        """Returns the record of its last search, if that leaves nothing to do."""
        last = next(reversed(read_searches(database, self.key.hash)), None)
        is_enough = last and last.settings["starts"] >= self.starts and not self.retry_failed
        is_stored = is_enough and EntryReader(database).stored(self.op, self.target, self.key)
        return last if is_stored else None


def prepare(
    path: Path, soc: str | None, toolchain: str | None, options: ServerOptions
) -> ServerTune:
    """Reads and checks everything, and starts nothing. Raises InputError.

    With `traffic=None`, default lengths stand in, so that all the rest can be checked.
    """
    clients, starts, seconds, limits_ms = _checked(options)
    versions, device = installed_versions(read_command(path)), device_name()
    inputs: Any = picked(options, InputOptions)
    if "vllm-ascend" in versions:
        inputs.setdefault("release", versions["vllm-ascend"])
    with suppress(InputError):  # npu-smi prints no part's name on an A3
        soc = soc or find_chip(device).name
    script = open_script(path, soc, inputs)
    with located(file=str(path)):
        require_launchable(now := script.resolve())
        server = read_script(path, soc, inputs).server
        assert server
        choices = (
            varied_choices(script, options["vary"] or ())
            if options.get("vary")
            else default_choices(script, server.findings, clients, bool(limits_ms), versions)
        )
    sent = chat_requests() if options["traffic"] is None else requests_of(options["traffic"])
    served = [each for each in sent if sum(each) <= server.max_model_len]
    served = served or [Request(1, 1)]  # only the default traffic can have come this far
    usual = min(max(_REQUESTS_A_CLIENT * clients, _LEAST_REQUESTS), max(len(served), 2 * clients))
    requests = sample_of(served, options.get("requests") or usual, clients)
    installed = (f"{name} {version}" for name, version in sorted(versions.items()))
    op = SettingsOp(
        model=now.command.word("model") or "",
        config=config_digest(script.config_path),
        device=device,
        ranks=_ranks(now),
        release=", ".join([str(options.get("release") or script.release.name), *installed]),
        script=script_digest(now.command),
        traffic=digest(canonical_json(requests)),
        clients=clients,
        choices=labels_of(choices),
        limits_ms=limits_ms,
    )
    target = Target(script.chip, toolchain=resolve_setup(toolchain=toolchain).toolchain)
    template = SettingsTemplate(op, target, {})
    space = ServerSpace(script, template, choices, adds_graphs=not options.get("vary"))
    warnings, ranks = [ON_CPU * (device == CPU), script.release.warning], op.ranks
    if options.get("vary"):
        warnings += _refusals(space)
        for choice in choices:
            with suppress(InputError):
                ranks = max(ranks, _ranks(script.resolve(choice.changes)))
    if len(served) < len(sent):
        warnings.append(f"{len(sent) - len(served):,} requests pass --max-model-len, and stay out.")
    if "vllm" not in versions:
        warnings.append("The server's versions were not found; after an upgrade, give --toolchain.")
    with located(file=str(path)):
        visible = (now.command.variable(VISIBLE_DEVICES) or "").replace(",", " ").split()
    cards = [] if device == CPU else visible[:ranks] or [*map(str, range(ranks))]
    vocabulary = now.model.architecture.vocabulary or 256
    trial = ServerTrial(requests, clients, vocabulary, cards, seconds)
    retry_failed = bool(options.get("retry_failed"))
    return ServerTune(space, trial, target, starts, retry_failed, tuple(filter(None, warnings)))


def run_server_tune(
    tune: ServerTune, database: Database, tell: Tell, seconds: float = math.inf
) -> ServerResult:
    """Searches for at most `seconds`, unless the store has the answer, and records the run."""
    command, target = tune.space.script.command, tune.target
    path, settings = str(command.path.absolute()), {"starts": tune.starts, **tune.op.limits_ms}
    with recorded_run(database, "tune-server", path, target.chip.name, settings) as run_id:
        starts = 0 if tune.finished(database) else _search(tune, database, tell, seconds)
        found = read_searches(database, tune.key.hash)[-1].summary["server"]
        workload = Workload(target.chip, (tune.op,), path=path, places=("",))
        tuned = [tune.key.hash] * bool(starts)
        plans = served_plans(workload, target, database)
        report = report_of(workload, plans, tuned)
        report = replace(report, evaluations=starts, warnings=report.warnings + tune.warnings)
        record = report_record(report)
        for total in record["headlines"] * (tune.op.device == CPU):
            total["where"] = "on the CPU"
        with database.writing() as connection:
            add_progress(connection, run_id, 0, starts)
            save_results(connection, run_id, record)
    script = script_with(command, found["settings"])
    return ServerResult(**found, starts=starts, script=script, report=report)


def _search(tune: ServerTune, database: Database, tell: Tell, seconds: float) -> int:
    """Stores the winner, and returns the starts that it took."""
    space, key, stored_under = tune.space, tune.key, measurements_hash(tune.op, tune.target)
    require_free(tune.trial.cards)
    record_time_sources(database, tune.target, measures=True)
    deadline, device = time.monotonic() + seconds, Device("server", tune.trial.cards)
    # Starts on other cards are made again, so they must not use up the budget.
    stored = map(without_other_devices, read_measurements(database, stored_under))
    ours = [m for m in stored if m.asked_by == key.hash and m.device == device.machine_name]
    most = tune.starts - (0 if tune.retry_failed else counted_runs(ours))
    most = max(most, 1) if not any(each.samples_us for each in ours) else most
    runner = ServerRunner(space, tune.trial, deadline, tell)
    runner.runs = runs = Runs(
        runner,
        device,
        database,
        stored_under=stored_under,
        asked_by=key.hash,
        most_runs=most,
        retry_failed=tune.retry_failed,
    )
    runs.leave_other_devices()

    def run_seconds() -> float:
        taken = [each for known in runs.measurements for each in known.figures.get("seconds", ())]
        return fmean(taken) if taken else 0

    def starts_left() -> float:
        return min(most - device.runs, (deadline - time.monotonic()) / (run_seconds() or 1))

    tell(_forecast(tune, most, run_seconds(), seconds))
    search = Search(space, runs, starts_left, list(_earlier(tune, database, stored_under)))
    held = EntryReader(database).stored(tune.op, tune.target, key)
    try:
        outcome = search.outcome(tiling_of(space.template, held.tiling) if held else None)
    except NoBaselineError as error:
        log = runner.log_file(space.template.default_tiling())
        raise TilefwkError(f"the script as it is {error}; its log is {log}") from None
    except OutOfRunsError:
        raise TilefwkError("the budget ended before the script's own run; raise it") from None
    fields = result_fields(space, runs, search, outcome)
    is_hurried = starts_left() < min(most - device.runs, LEAST_STARTS)  # the next run goes on
    settings = {"starts": 0 if is_hurried else tune.starts}
    record = SearchRecord(key.hash, "settings", settings, runner.starts, {"server": fields})
    store_winner(database, key, tune.target, runs, outcome, record, " ".join(fields["notes"]))
    return runner.starts


def _forecast(tune: ServerTune, starts: int, run_seconds: float, budget_seconds: float) -> str:
    trial, each = tune.trial, run_seconds or _USUAL_RUN_SECONDS
    place = f"devices {','.join(trial.cards)}" if trial.cards else "the CPU"
    basis = "as before" if run_seconds else "as is usual for a large model"
    steps = other_steps(tune.space.script.command)
    return (
        f"Up to {max(starts, 0)} starts on {place}, each with {len(trial.requests):,} requests "
        f"from {trial.clients:,} clients. At {each / 60:,.1f} minutes a start, {basis}, they take "
        f"{min(starts * each, budget_seconds) / 60:,.0f} minutes. Ctrl-C keeps every finished run."
    ) + f" Each start first runs the script's {names_text(steps, _MOST_STEPS)}." * bool(steps)


def _earlier(tune: ServerTune, database: Database, stored_under: str) -> Iterator[Earlier]:
    """Yields the newest searches of this model on these chips, under other traffic or releases."""
    template = tune.space.template
    for entry in read_timed_alike(database, tune.key, _MOST_EARLIER):
        with suppress(DamagedEntryError):
            op, target = problem_of(entry)
            if (theirs := measurements_hash(op, target)) != stored_under:
                is_alike = isinstance(op, SettingsOp) and op.script == tune.op.script
                runs = read_measurements(database, theirs) if is_alike else []
                yield Earlier(tiling_of(template, entry.tiling), runs)


def _checked(options: ServerOptions) -> tuple[int, int, float, dict[str, float]]:
    given: Mapping[str, Any] = {"starts": USUAL_STARTS, "timeout": _START_SECONDS, **options}
    for name, what in (("traffic", "a log of requests"), ("clients", "the requests in flight")):
        if name not in given:
            raise InputError("the best settings depend on the load", f"give {what}", f"--{name}")
    for name, least, most in (
        ("clients", 1, MAX_REPLAY_CLIENTS),
        ("requests", 1, MAX_SCHEDULED_REQUESTS),
        ("starts", LEAST_STARTS, MAX_SERVER_STARTS),
    ):
        if type(value := given.get(name, least)) is not int or not least <= value <= most:
            fix = f"give a whole number from {least} to {most:,}"
            raise InputError(f"{value!r} is not allowed", fix, f"--{name}")
    for name in ("timeout", *_LIMITS):
        if not isinstance(value := given.get(name, 1), int | float) or not 0 < value < math.inf:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"{value!r} is not allowed", "give a number above 0", flag)
    limits_ms = {figure: given[name] for name, figure in _LIMITS.items() if name in given}
    return given["clients"], given["starts"], given["timeout"], limits_ms


def _refusals(space: ServerSpace) -> Iterator[str]:
    baseline = space.template.default_tiling()
    for at, parameter in enumerate(space.template.parameters):
        for value in parameter.values[1:]:
            if reason := space.why_refused((*baseline[:at], value, *baseline[at + 1 :])):
                yield f"{parameter.name}={parameter.labels[value]} alone gets no start: {reason}."


def _ranks(resolved: Resolved) -> int:
    server, context = resolved.server, resolved.command.integer("prefill-context-parallel-size")
    return server.tensor_parallel * server.data_parallel * server.pipeline_parallel * (context or 1)
