"""Tuning one key where it is launched: judge the configs, time them, and store the winner."""

import logging
import tempfile
from dataclasses import replace

import numpy as np

from tilefwk.base.errors import StoreError, TilefwkError
from tilefwk.base.home import database_url
from tilefwk.cache.key import canonical_json, digest
from tilefwk.integrations.triton.backend import device_name
from tilefwk.integrations.triton.buffers import Buffers
from tilefwk.integrations.triton.judging import (
    COMPILER,
    Judge,
    Judgement,
    check_failure,
    kept_buffers,
    run_with_hooks,
)
from tilefwk.integrations.triton.launch import Launch
from tilefwk.integrations.triton.problem import KeyedLaunch
from tilefwk.integrations.triton.recorded import sizes_digest
from tilefwk.report.run_record import report_record
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.plans.kernel import KernelPlan
from tilefwk.serving.plans.keys import function_key, measurements_hash
from tilefwk.serving.plans.results import Report, result_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import remove_entries
from tilefwk.storage.locks import taking_turns
from tilefwk.storage.runs import add_progress, recorded_run, save_results
from tilefwk.storage.searches import SearchRecord
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.loop import best_of, find_winner, store_winner
from tilefwk.tuning.device.replies import microseconds
from tilefwk.tuning.device.runner import Reading, Run, RunFailedError, Runner
from tilefwk.tuning.device.runs import NoBaselineError, Runs
from tilefwk.upkeep.recording import record_time_sources

_WAIT_SECONDS = 900  # for another rank that tunes this key; hundreds of configs compile in that
_REPEATS = 3
_QUANTILES = (0.5, 0.2, 0.8)
_LEAST_US = 1e-3  # a timer may round down to 0

log = logging.getLogger(__name__)


def tuned_winner(problem: KeyedLaunch, launch: Launch) -> int:
    """The position of the winner, which is stored. The launch's tensors are left as they were."""
    key = function_key(problem.op, problem.target)
    with Database() as database:
        if database.read_only:
            raise StoreError(f"the store {database.name} is read-only")
        with taking_turns(database_url(), key.hash, _WAIT_SECONDS):
            return _Tuning(problem, launch, database).winner()


def unstored_winner(problem: KeyedLaunch, launch: Launch) -> int:
    """For a process whose store cannot be written: it tunes for itself, as under Triton."""
    with (
        tempfile.TemporaryDirectory(prefix="tilefwk-store-") as folder,
        Database(f"sqlite:///{folder}/tilefwk.db") as database,
    ):
        return _Tuning(problem, launch, database).winner()


class _ConfigRunner(Runner):
    # The name under which earlier runs are stored.
    program_digest, is_in_process = digest("_ConfigBenchmark"), True

    def __init__(self, problem: KeyedLaunch, launch: Launch) -> None:
        super().__init__(problem.template)
        self._problem, self._launch = problem, launch
        self.buffers: Buffers | None = None

    def run(self, run: Run) -> Reading:
        tuner, launch = self._problem.tuner, self._launch
        config = self._problem.configs[self._problem.position_of(self.describe(run.tiling))]
        try:
            if self.buffers:
                self.buffers.restore()  # an update in place must not drift from config to config
            times_ms = tuner.do_bench(
                lambda: run_with_hooks(tuner, launch, config), quantiles=_QUANTILES
            )
            return Reading(microseconds(1e3 * float(np.ravel(times_ms)[0]) or _LEAST_US))
        except (Exception, SystemExit) as error:
            raise RunFailedError.of(error) from error


class _Tuning:
    def __init__(self, problem: KeyedLaunch, launch: Launch, database: Database) -> None:
        self._problem, self._launch, self._database = problem, launch, database
        self._key = function_key(problem.op, problem.target)
        self._tilings = problem.template.tilings
        self._benchmark = _ConfigRunner(problem, launch)
        self._device = Device(device_name(launch.kernel))
        self._sizes = sizes_digest(launch)
        stored_under = measurements_hash(problem.op, problem.target)
        self._runner = Runs(
            self._benchmark, self._device, database, stored_under=stored_under, asked_by=self._sizes
        )

    def winner(self) -> int:
        problem, database = self._problem, self._database
        known = self._known_judgements()
        if plan := self._stored():  # another rank was first, or the check has rejected it
            position = problem.position_of(plan.tiling)
            if not problem.tuner.check or not check_failure(problem, self._launch, position):
                return position
            known = {}
            with database.writing() as connection:
                remove_entries(connection, [self._key.hash])
        record_time_sources(database, problem.target, measures=True)
        op, soc = problem.op, problem.target.chip.name
        with recorded_run(database, "autotune", op.label, soc, {"device": op.device}, 1) as run_id:
            with kept_buffers(self._launch) as buffers:
                self._benchmark.buffers = buffers
                position = self._time(self._judge(known, buffers))
                arguments = self._launch.hook_arguments(problem.configs[position])
                problem.tuner.pre_hook(arguments, reset_only=True)
            plan = self._stored()
            results = (result_of(op, plan, [self._key.hash]),) if plan else ()
            with database.writing() as connection:
                add_progress(connection, run_id, 1, self._device.runs)
                report = Report(soc, results, (), self._device.runs)
                record = report_record(report)
                save_results(connection, run_id, record)
        return position

    def _stored(self) -> KernelPlan | None:
        problem = self._problem
        return EntryReader(self._database).stored(problem.op, problem.target, self._key)

    def _known_judgements(self) -> dict[int, Judgement]:
        """One key may stand for many sizes. A wrong result at any of them stands for all."""
        stored = enumerate(map(self._runner.measurement, self._tilings))
        return {
            position: judgement
            for position, each in stored
            if (judgement := Judgement(each.checked_by, each.failure)).is_wrong
            or (judgement.judge and each.asked_by == self._sizes and self._is_settled(position))
        }

    def _is_settled(self, position: int) -> bool:
        """A run that failed while it was timed gets another chance."""
        known = self._runner.measurement(self._tilings[position])
        return not known.failure or known.checked_by == COMPILER

    def _judge(self, known: dict[int, Judgement], buffers: Buffers) -> list[int]:
        """Gives the configs that may win. The reasons are stored even if there is none."""
        judge = Judge(self._problem, self._launch, buffers)
        try:
            judge.judge_all(known)
        except TilefwkError:
            self._record(judge.judgements, known)
            raise
        self._record(judge.judgements, known)
        return sorted(at for at, each in judge.judgements.items() if not each.failure)

    def _record(self, judgements: dict[int, Judgement], known: dict[int, Judgement]) -> None:
        for position, judgement in sorted(judgements.items()):
            if judgement == known.get(position):
                continue
            stored = self._runner.measurement(self._tilings[position])
            if stored.asked_by != self._sizes:  # times at other sizes do not compare with these
                stored = replace(stored, asked_by=self._sizes, samples_us=[], later_us={})
            self._runner.save(
                replace(stored, checked_by=judgement.judge, failure=judgement.failure)
            )
            if judgement.is_wrong:
                label, name = self._problem.op.label, self._problem.name_of(position)
                log.warning("%s: %s is out: %s", label, name, judgement.failure)

    def _time(self, right: list[int]) -> int:
        problem, runner, tilings = self._problem, self._runner, self._tilings
        configs = [problem.configs[each] for each in right]
        order = [right[at] for at in self._launch.likeliest_first(configs, problem.target.chip)]
        first_us = {at: time_us for at in order if (time_us := runner.run_once(tilings[at]))}
        working = [tilings[each] for each in sorted(first_us) or right]
        ranked = [tilings[each] for each in sorted(first_us, key=first_us.__getitem__)]
        confirmed = (t for t in ranked if t != working[0] and runner.measurement(t).later_us)
        try:
            outcome = find_winner(
                runner,
                working,
                lambda baseline: best_of(runner, baseline, ranked),
                holder=next(confirmed, None),
                repeats=_REPEATS,
            )
        except NoBaselineError:
            failures = (runner.measurement(each).failure or "not timed" for each in tilings)
            raise problem.all_out_error(dict(enumerate(failures))) from None
        settings = {"configs": len(tilings), "repeats": _REPEATS}
        name = digest(canonical_json(settings))
        search = SearchRecord(self._key.hash, name, settings, self._device.runs, {})
        store_winner(self._database, self._key, problem.target, runner, outcome, search)
        problem.tuner.configs_timings = {
            config: [1e-3 * first_us.get(at, float("inf"))] * len(_QUANTILES)
            for at, config in enumerate(problem.configs)
        }
        return tilings.index(outcome.winner.tiling)
