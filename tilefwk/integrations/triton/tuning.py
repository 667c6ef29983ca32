"""Tuning one key where it is launched: judge the configs, time them, and store the winner."""

import logging
import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tilefwk.base.errors import StoreError
from tilefwk.base.home import database_url
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import device_name, time_us
from tilefwk.integrations.triton.dataflow import dataflow_of
from tilefwk.integrations.triton.failures import reason_of
from tilefwk.integrations.triton.judging import (
    COMPILER,
    OUT_OF_MEMORY,
    Findings,
    Judge,
    Judgement,
    doubt_about_inputs,
    leaves_its_tensors,
    private_copies,
    run_with_hooks,
)
from tilefwk.integrations.triton.launch import TritonLaunch
from tilefwk.integrations.triton.problem import KeyedLaunch
from tilefwk.integrations.triton.recorded import rebuilt_launch, record_of, sizes_digest
from tilefwk.integrations.triton.source import jitted_by_value
from tilefwk.kinds.triton import INTERPRETER
from tilefwk.report.run_record import report_record
from tilefwk.serving.plans.keys import function_key, measurements_hash
from tilefwk.serving.plans.results import Report, result_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import remove_entries
from tilefwk.storage.locks import taking_turns
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.storage.runs import add_progress, recorded_run, save_results
from tilefwk.storage.search_record import SearchRecord
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.loop import DeviceOutcome, best_of, find_winner, store_winner
from tilefwk.tuning.device.replies import microseconds
from tilefwk.tuning.device.runner import Reading, Run, RunFailedError, Runner
from tilefwk.tuning.device.runs import NoBaselineError, Runs
from tilefwk.upkeep.states import record_time_sources

_WAIT_SECONDS = 900  # for another rank that tunes this key; hundreds of configs compile in that
_REPEATS = 3
_LEAST_US = 1e-3  # a timer may round down to 0
_UNSEEN = "it goes by addresses, so its outputs cannot be compared; give it `check`"
_UNTRIED = "it goes by addresses, so only a launch that Triton would tune can try the configs"

log = logging.getLogger(__name__)


@dataclass
class Tuned:
    position: int | None  # of the winner; in doubt, of the safest config if one is known
    doubt: str = ""  # why there is no winner yet
    disagreement: str = ""  # between configs, which only a check can settle
    why_unstored: str = ""
    times_us: list[tuple[Any, float]] = field(default_factory=list)  # of each config
    seconds: float = 0.0


def tune(problem: KeyedLaunch, launch: TritonLaunch, may_repeat: bool) -> Tuned:
    """Returns the winner, stored if that can be. Trials run on copies wherever the kernel can.

    `may_repeat` says that Triton's tuner would repeat this very launch on the caller's tensors.
    """
    try:
        with ExitStack() as stack:
            if leaves_its_tensors(launch):
                if not may_repeat:
                    return Tuned(None, why_unstored=_UNTRIED)
                stack.callback(_reset, problem.tuner, launch, problem.configs[0])
            if len(problem.configs) == 1:
                return _checked(problem, launch, 0)
            database, key = None, function_key(problem.op, problem.target)
            with suppress(StoreError):
                database = stack.enter_context(Database())
                stack.enter_context(taking_turns(database_url(), key.hash, _WAIT_SECONDS))
            plan = problem.stored_plan()  # another rank may have been first
            tuned = plan and _checked(problem, launch, problem.position_of(plan.tiling))
            if tuned and tuned.position is not None:
                return tuned
            return _Tuning(problem, launch, database, is_rejected=bool(plan)).winner()
    except (MemoryError, RuntimeError) as error:  # torch's, since a launch's own costs its config
        return Tuned(None, doubt=f"its tensors cannot be copied or compared: {reason_of(error)}")


def save_profile(tuner: Any, launch: TritonLaunch, config: Any) -> None:
    """Writes the winner's profile to the fork's `auto_profile_dir`."""
    try:
        from triton.backends.ascend.testing import do_bench_npu
    except ImportError:
        from triton.testing import do_bench_npu  # its place in 3.2.0

    trial = launch.with_arguments(private_copies(tuner, launch).arguments)
    do_bench_npu(
        lambda: run_with_hooks(tuner, trial, config), prof_dir=tuner.auto_profile_dir, keep_res=True
    )
    _reset(tuner, trial, config)


def _reset(tuner: Any, launch: TritonLaunch, config: Any) -> None:
    """Calls the hook with which Triton ends its trials."""
    tuner.pre_hook(launch.hook_arguments(config), reset_only=True)


def _checked(problem: KeyedLaunch, launch: TritonLaunch, position: int) -> Tuned:
    """Returns this config if it passes the user's check, and no config if it does not."""
    if not problem.tuner.check:
        return Tuned(position)
    if doubt := doubt_about_inputs(problem, launch):
        return Tuned(position, doubt)
    failure = Judge(problem, launch).check_failure(position)
    if failure and len(problem.configs) == 1:
        raise problem.all_out_error({position: failure})
    return Tuned(None if failure else position)


class _ConfigRunner(Runner):
    # The name under which earlier runs are stored.
    program_digest, is_in_process = digest("_ConfigBenchmark"), True

    def __init__(self, problem: KeyedLaunch, launch: TritonLaunch) -> None:
        super().__init__(problem.template)
        self._problem, self._copies = problem, private_copies(problem.tuner, launch)
        self.launch = launch.with_arguments(self._copies.arguments)

    def run(self, run: Run) -> Reading:
        tuner = self._problem.tuner
        config = self._problem.configs[self._problem.position_of(self.describe(run.tiling))]
        try:
            self._copies.reset()  # an update in place must not drift from config to config
            reading = time_us(tuner, lambda: run_with_hooks(tuner, self.launch, config))
            return Reading(microseconds(reading or _LEAST_US))
        except OUT_OF_MEMORY:
            raise
        except (Exception, SystemExit) as error:
            raise RunFailedError.of(error) from error


class _Tuning:
    def __init__(
        self,
        problem: KeyedLaunch,
        launch: TritonLaunch,
        database: Database | None,
        is_rejected: bool,
    ) -> None:
        """`is_rejected` says that the check has refused the stored winner."""
        self._problem, self._launch, self._database = problem, launch, database
        self._is_rejected, self._sizes = is_rejected, sizes_digest(launch)
        self._key, self._tilings = (
            function_key(problem.op, problem.target),
            problem.template.tilings,
        )
        # Unrelated programs in the interpreter need not wait for each other.
        name = "cpu" if problem.op.device == INTERPRETER else device_name()
        self._device = Device(name, cards=() if problem.op.device == INTERPRETER else [name])
        self._earlier, self._is_in_place = self._earlier_runs(), leaves_its_tensors(launch)

    def winner(self) -> Tuned:
        problem, findings = self._problem, self._judge()
        if findings.doubt:
            safest = (e for e in self._launch.safest_first(problem.configs) if e in findings.right)
            return Tuned(next(safest, None), findings.doubt)
        runner = _ConfigRunner(problem, self._launch)
        why_unstored = _UNSEEN * (self._is_in_place and not problem.tuner.check)
        try:
            stored = None if why_unstored else self._time_and_store(runner, findings)
        except StoreError as error:
            stored, why_unstored = None, str(error)
        runs, outcome = stored or self._time(runner, findings, None)
        position = self._tilings.index(outcome.winner.tiling)
        _reset(problem.tuner, runner.launch, problem.configs[position])
        times_us = [
            (config, (at in findings.right and runs.first_run_us(self._tilings[at])) or math.inf)
            for at, config in enumerate(problem.configs)
        ]
        return Tuned(position, "", findings.disagreement, why_unstored, times_us)

    def _earlier_runs(self) -> dict[int, Measurement]:
        """Returns this key's runs by position; else an earlier release's at these sizes."""
        op, target, runs = self._problem.op, self._problem.target, []
        with suppress(StoreError):
            if self._database:
                runs = read_measurements(self._database, measurements_hash(op, target))
            if self._database and op.constants and not runs:
                first = measurements_hash(op.under_first_rules(), target)
                found = read_measurements(self._database, first)
                runs = [e for e in found if e.asked_by == self._sizes and not e.failure]
        return {op.configs.index(each.tiling): each for each in runs if each.tiling in op.configs}

    def _judge(self) -> Findings:
        """Judges the launch; if that proves nothing, one that the user's `inputs` has filled."""
        problem, launch = self._problem, self._launch
        # One key may stand for many sizes. A wrong result at any of them stands for all.
        known = {
            position: Judgement(each.checked_by, each.failure)
            for position, each in self._earlier.items()
            if each.is_wrong or (each.checked_by == COMPILER and each.asked_by == self._sizes)
            if not self._is_rejected
        }
        findings = Judge(problem, launch).judge_all(known)
        if findings.doubt and problem.tuner.inputs and not (launch.grids or self._is_in_place):
            functions = jitted_by_value(launch.arguments.values())
            made, made_up = rebuilt_launch(problem.tuner, record_of(launch, ()), functions)
            if dataflow_of(launch.kernel).read.isdisjoint(made_up):
                self._launch = replace(made, kwargs=made.kwargs | {"grid": launch.kwargs["grid"]})
                findings = Judge(problem, self._launch).judge_all(known)
        return findings

    def _time_and_store(self, runner: Runner, findings: Findings) -> tuple[Runs, DeviceOutcome]:
        problem, database = self._problem, self._database or Database()
        if database.read_only:
            raise StoreError(f"the store {database.name} is read-only")
        if self._is_rejected:
            with database.writing() as connection:
                remove_entries(connection, [self._key.hash])
        record_time_sources(database, problem.target, measures=True)
        op, soc = problem.op, problem.target.chip.name
        with recorded_run(database, "autotune", op.label, soc, {"device": op.device}, 1) as run_id:
            runs, outcome = self._time(runner, findings, database)
            settings = {"configs": len(self._tilings), "repeats": _REPEATS}
            name = digest(canonical_json(settings))
            search = SearchRecord(self._key.hash, name, settings, self._device.runs, {})
            store_winner(database, self._key, problem.target, runs, outcome, search)
            plan = problem.stored_plan()
            results = (result_of(op, plan, [self._key.hash]),) if plan else ()
            with database.writing() as connection:
                add_progress(connection, run_id, 1, self._device.runs)
                report = Report(soc, results, (), self._device.runs)
                save_results(connection, run_id, report_record(report))
        return runs, outcome

    def _time(
        self, runner: Runner, findings: Findings, database: Database | None
    ) -> tuple[Runs, DeviceOutcome]:
        problem, tilings, right = self._problem, self._tilings, findings.right
        stored_under = measurements_hash(problem.op, problem.target)
        runs = Runs(runner, self._device, database, stored_under=stored_under, asked_by=self._sizes)
        self._record(runs, findings)
        configs = [problem.configs[each] for each in right]
        order = [right[at] for at in self._launch.likeliest_first(configs, problem.target.chip)]
        first_us = {at: time_us for at in order if (time_us := runs.run_once(tilings[at]))}
        working = [tilings[each] for each in sorted(first_us) or right]
        ranked = [tilings[each] for each in sorted(first_us, key=first_us.__getitem__)]
        confirmed = (t for t in ranked if t != working[0] and runs.measurement(t).later_us)
        with suppress(NoBaselineError):
            if working:
                return runs, find_winner(
                    runs,
                    working,
                    lambda baseline: best_of(runs, baseline, ranked),
                    holder=next(confirmed, None),
                    repeats=_REPEATS,
                )
        failures = (runs.measurement(each).failure or "not timed" for each in tilings)
        raise problem.all_out_error(dict(enumerate(failures)))

    def _record(self, runs: Runs, findings: Findings) -> None:
        """Saves each config's judgement, with those of its earlier times that still count."""
        timed = {at for at, each in self._earlier.items() if each.samples_us and not each.failure}
        sizes = {
            self._earlier[at].asked_by if at in timed else self._sizes for at in findings.right
        }
        for position, judgement in sorted(findings.judgements.items()):
            held = runs.measurement(self._tilings[position])
            known = self._earlier.get(position, held)
            # Times at different sizes do not compare, and only a new run clears a stored failure.
            if position not in timed or (len(sizes) > 1 and known.asked_by != self._sizes):
                known = replace(known, asked_by=self._sizes, samples_us=[], later_us={})
            known = replace(known, checked_by=judgement.judge, failure=judgement.failure)
            if known != held:
                runs.save(known)
