"""One kernel's runs on the device. Each is stored at once, and none is ever paid for twice."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from statistics import median

from tilefwk.space import Tiling
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import PROOF, Measurement, read_measurements, save_measurement
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.runner import Reading, Run, RunFailedError, Runner

SCREENING = "screening"
CHECKS = "checks"  # runs made only so that the check has a result to judge
_BY_ITSELF = "its runner"  # in place of a check's digest, where the runner vouched for the output
_DOUBTED = "doubted"  # in place of a check's digest, so that any check judges it again
_ELSEWHERE = "device "  # begins the name of a series that another device ran
_AFTER_FAILURES = "after failures"
_SUSPICIOUS_FAILURES = 3  # in a row
_DIED = "the process died while the callable ran"
_DIED_AMONG_OTHERS = f"{_DIED} on several devices; the next tune tries it once more"
_OTHER_PROGRAM = (
    "times that another command measured are reused; give a new --toolchain tag to measure anew"
)


class OutOfRunsError(Exception):
    """The kernel's share of the budget is spent."""


class NoBaselineError(Exception):
    """The baseline gave no time, so nothing can be compared with it."""


class Runs:
    """Runs belong to a named series: the screening, or one leader's confirmation."""

    def __init__(
        self,
        runner: Runner,
        device: Device,
        database: Database | None = None,
        *,
        stored_under: str = "",
        asked_by: str = "",
        most_runs: float = math.inf,
        seed: int = 0,
        retry_failed: bool = False,
    ) -> None:
        """Read the runs that are stored.

        Without a database, nothing is reused or kept. `asked_by` names the search that pays.
        """
        self.runner, self._device, self._database = runner, device, database
        self._stored_under, self._asked_by, self._seed = stored_under, asked_by, seed
        self._last_run, self._retry_failed = device.runs + most_runs, retry_failed
        self._program, self._check = runner.program_digest, runner.check_digest
        self.candidate_hash = cache(runner.candidate_hash)
        self._checked_now: set[Tiling] = set()
        self.overturned = 0  # tilings that had run well, and have now given a wrong result
        self._baseline: Tiling | None = None
        self.has_worked = False  # in this tune
        self._recent_failures: list[Tiling] = []  # failed since the last run that worked
        stored = read_measurements(database, stored_under) if database else []
        self._wrong = {each.candidate_hash: each for each in stored if each.is_wrong}
        self._died_once = {m.candidate_hash for m in stored if m.failure == _DIED_AMONG_OTHERS}
        self._stored = {
            each.candidate_hash: _without_failure(each) if self._deserves_retry(each) else each
            for each in stored
        }
        if any(each.samples_us and each.program != self._program for each in self.measurements):
            device.warn_once("program", _OTHER_PROGRAM)

    # What is known

    @property
    def measurements(self) -> list[Measurement]:
        return list(self._stored.values())

    def measurement(self, tiling: Tiling) -> Measurement:
        name = self.candidate_hash(tiling)
        fields = self.runner.describe(tiling)
        return self._stored.get(name) or Measurement(name, fields, self._asked_by, self._program)

    def has_failed(self, tiling: Tiling) -> bool:
        return self.measurement(tiling).failure is not None

    def is_wrong(self, tiling: Tiling) -> bool:
        return self.measurement(tiling).is_wrong

    def is_ours(self, tiling: Tiling) -> bool:
        """Tells whether this very search asked for it, now or before a break."""
        return self.measurement(tiling).asked_by == self._asked_by

    def samples_us(self, tiling: Tiling, series: str) -> list[float]:
        known = self.measurement(tiling)
        return known.samples_us if series == SCREENING else known.later_us.get(series, [])

    def first_run_us(self, tiling: Tiling) -> float | None:
        return None if self.has_failed(tiling) else self.samples_us(tiling, SCREENING)[0]

    # Running

    def leave_other_devices(self) -> None:
        """Files away the times of other devices, which do not compare with this one's."""
        for each in self.measurements:
            if each.device not in ("", self._device.machine_name):
                series = {SCREENING: each.samples_us} | each.later_us
                kept: dict[str, list[float]] = defaultdict(list)
                for name, times_us in series.items():
                    is_filed = name in (CHECKS, PROOF) or name.startswith(_ELSEWHERE)
                    kept[name if is_filed else f"{_ELSEWHERE}{each.device}: {name}"] += times_us
                moved = replace(each, samples_us=[], later_us=dict(kept), device="")
                self.save(moved if each.is_wrong else _without_failure(moved))

    def start_with(self, baselines: Sequence[Tiling]) -> Tiling:
        """Returns the first baseline that runs. It goes first, so a broken command costs one run.

        When all have failed before, they are tried again: the user may have mended the command.
        """
        if all(map(self.has_failed, baselines)):
            for baseline in baselines:
                self.save(_without_failure(self.measurement(baseline)))
        for baseline in baselines:
            if self.run_once(baseline) is not None:
                self._baseline = baseline
                return baseline
        raise NoBaselineError(self.measurement(baselines[0]).failure)

    def run_once(self, tiling: Tiling) -> float | None:
        """Returns the time of its first run, which is made now if it is due; None if it failed."""
        self.take_turns([tiling], SCREENING, [1])
        return self.first_run_us(tiling)

    def take_turns(self, tilings: Sequence[Tiling], series: str, blocks: Sequence[int]) -> None:
        """Runs each tiling as often as each block says, less the runs that the series has.

        A block's order is drawn from the seed, so that no drift can keep in step with it. It stops
        if the first tiling fails.
        """
        turns: Counter[Tiling] = Counter()
        for number, size in enumerate(blocks):
            order = list(tilings) * size
            if number or series != SCREENING:  # the likeliest go first, as the budget may end
                random.Random(f"{self._seed} {self._stored_under} {series} {number}").shuffle(order)
            for tiling in order:
                turns[tiling] += 1
                is_short = len(self.samples_us(tiling, series)) < turns[tiling]
                if (is_short or self._is_unchecked(tiling)) and not self.has_failed(tiling):
                    self._run(tiling, series if is_short else CHECKS)
                    self._recheck_baseline(tiling)
                if self.has_failed(tilings[0]):
                    return

    def passes_check(self, tiling: Tiling) -> bool:
        """Runs the check as it is now. No digest can tell that, since it may read anything.

        Once it rejects what it has passed before, none of its earlier verdicts is trusted.
        """
        if self._check and tiling not in self._checked_now and not self.has_failed(tiling):
            self._run(tiling, CHECKS)
            self._recheck_baseline(tiling)
        return not self.has_failed(tiling)

    def clear_failure(self, tiling: Tiling) -> None:
        """Pardons a tiling. A wrong result stands until the next tune has tried it again."""
        known = self.measurement(tiling)
        doubted = replace(known, program="", checked_by=known.checked_by and _DOUBTED)
        self.save(doubted if self.is_wrong(tiling) else _without_failure(known))

    def condemn(self, tiling: Tiling, reason: str) -> None:
        """Records a wrong result that was found elsewhere. Any check judges the tiling again."""
        self.save(replace(self.measurement(tiling), failure=reason, checked_by=_DOUBTED))

    def _recheck_baseline(self, tiling: Tiling) -> None:
        """Runs the baseline after failures. If it fails too, the device or command is at fault."""
        if not self.has_failed(tiling):
            self.has_worked, self._recent_failures = True, []
        elif tiling == self._baseline:
            for failed in self._recent_failures:
                self.clear_failure(failed)
            raise NoBaselineError(self.measurement(tiling).failure)
        elif self._baseline:
            self._recent_failures.append(tiling)
            if not self.has_worked or len(self._recent_failures) >= _SUSPICIOUS_FAILURES:
                self._run(self._baseline, _AFTER_FAILURES)
                self._recheck_baseline(self._baseline)

    def _run(self, tiling: Tiling, series: str) -> None:
        if self._device.runs >= self._last_run:
            raise OutOfRunsError
        before = after = replace(self.measurement(tiling), program=self._program)
        judged = replace(before, checked_by=self._check or before.checked_by)
        if series != CHECKS:
            judged = replace(judged, device=self._device.machine_name)
        try:
            reading = self._read(tiling, series, judged)
            wrong = self._wrong.get(before.candidate_hash)
            if wrong and wrong.program not in ("", self._program) and not reading.is_checked:
                raise RunFailedError(wrong.failure)  # another program's silence clears nothing
            self._checked_now.add(tiling)
            self._wrong.pop(before.candidate_hash, None)
            after = _with_reading(judged, series, reading)
        except RunFailedError as failure:
            reason = "".join(each if each.isprintable() else " " for each in str(failure))
            checked_by = "" if judged.checked_by == _BY_ITSELF else judged.checked_by
            after = replace(judged, failure=reason, checked_by=checked_by)
            self.overturned += after.is_wrong and bool(before.all_samples_us)
        finally:
            self.save(after)

    def _read(self, tiling: Tiling, series: str, known: Measurement) -> Reading:
        device, to_beat_us = self._device, math.inf
        if series == SCREENING and self._baseline not in (None, tiling):
            working = (m.samples_us for m in self.measurements if m.samples_us and not m.failure)
            to_beat_us = min(map(median, working), default=math.inf)
        with device.held() as locks:
            # A crash would take us with it. A tiling that has run before is no suspect.
            if self.runner.is_in_process and not known.all_samples_us:
                is_sure = not device.is_one_of_many or known.candidate_hash in self._died_once
                self.save(replace(known, failure=_DIED if is_sure else _DIED_AMONG_OTHERS))
            device.runs += 1
            wants_check = tiling not in self._checked_now
            run = Run(tiling, device.name, wants_check, to_beat_us, locks, device.require_running)
            reading = self.runner.run(run)
        if reading.warning:
            # A clock drifts, so the warning is known by its words alone.
            topic = "".join(filter(str.isalpha, reading.warning))
            device.warn_once(
                f"{device.name} {topic}", f"on device {device.name}, {reading.warning}"
            )
        return reading

    def save(self, measurement: Measurement) -> None:
        """Keeps a measurement. In the store, a wrong result stands until the tiling runs well."""
        written = measurement
        if measurement.is_wrong:
            self._wrong[measurement.candidate_hash] = measurement
        elif wrong := self._wrong.get(measurement.candidate_hash):
            written = replace(
                measurement,
                failure=wrong.failure,
                checked_by=wrong.checked_by,
                program=wrong.program,
            )
        if self._database:
            with self._database.writing() as connection:
                save_measurement(connection, self._stored_under, written)
        self._stored[measurement.candidate_hash] = measurement

    def _is_unchecked(self, tiling: Tiling) -> bool:
        if self._check and self.overturned:
            return tiling not in self._checked_now
        return self._check not in ("", self.measurement(tiling).checked_by)

    def _deserves_retry(self, stored: Measurement) -> bool:
        """Tells whether a failure is tried again: on request, or under another command.

        Only a check can clear what a check found wrong.
        """
        if stored.failure in (None, _DIED_AMONG_OTHERS):
            return bool(stored.failure)
        if stored.is_wrong and stored.checked_by not in ("", self._check):
            return bool(self._check)
        return self._retry_failed or stored.program != self._program


def device_of(stored: Sequence[Measurement]) -> str | None:
    """Returns the device whose times a kernel's search would go on from."""
    return next((each.device for each in stored if each.device and each.samples_us), None)


def without_other_devices(known: Measurement) -> Measurement:
    """Returns a measurement less the times that `leave_other_devices` has filed away."""
    here = {name: us for name, us in known.later_us.items() if not name.startswith(_ELSEWHERE)}
    return replace(known, later_us=here)


def counted_runs(stored: Sequence[Measurement]) -> int:
    """Returns the runs that a kernel's searches have taken."""
    return sum(
        len(each.all_samples_us)
        - sum(len(each.later_us.get(series, ())) for series in (CHECKS, PROOF))
        + bool(each.failure)
        for each in stored
    )


def _with_reading(known: Measurement, series: str, reading: Reading) -> Measurement:
    figures = {name: [*known.figures.get(name, ()), each] for name, each in reading.figures.items()}
    checked_by = known.checked_by or (_BY_ITSELF if reading.is_checked else "")
    known = replace(known, checked_by=checked_by, figures=known.figures | figures)
    if series == SCREENING:
        return replace(known, samples_us=[*known.samples_us, reading.time_us])
    samples_us = [*known.later_us.get(series, ()), reading.time_us]
    return replace(known, later_us=known.later_us | {series: samples_us})


def _without_failure(measurement: Measurement) -> Measurement:
    return replace(measurement, failure=None, checked_by="")
