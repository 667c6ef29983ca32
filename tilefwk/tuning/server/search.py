"""Which settings get the few starts that there are. The device loop then confirms the leader."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean, median, variance
from typing import Protocol

from tilefwk.kinds.pinning import tiling_of
from tilefwk.kinds.settings import SettingsTemplate
from tilefwk.search.discrete import search_space
from tilefwk.space import Tiling
from tilefwk.storage.measurements import Measurement
from tilefwk.tuning.device.loop import DeviceOutcome, Finalists, find_winner
from tilefwk.tuning.device.runs import OutOfRunsError, Runs, without_other_devices
from tilefwk.tuning.device.verdict import compare
from tilefwk.tuning.server.effects import Effects, Guess

CONFIRMING_STARTS = 6  # three pairs confirm a gain of about four times the noise
LEAST_STARTS = 2 + CONFIRMING_STARTS
_CLEAR_GAIN = 1.5  # of a leader that two pairs confirm, with room for its first run's luck
_CLEAR_STARTS = 4
_SURE_ERRORS = 3  # standard errors of a worth, past which no start goes to doubting it
_DOUBTING_PAIRS = 2  # of starts with and without a change whose worth is in doubt
_LEAST_WORTH = 0.01
_PENALTY = 4  # of a latency past its limit, against throughput; it steers, and never picks
_SAMPLER_TRIALS = 8  # for each start, since a refused or repeated server gets none
_MODEL_STARTS = 16  # past these, the sampler looks for what gains that multiply cannot explain


class Servers(Protocol):
    """What a search needs of `ServerSpace`."""

    template: SettingsTemplate
    guesses: list[list[Guess]]
    findings: Tiling

    def same_as(self, tiling: Tiling) -> Tiling | None: ...


@dataclass(frozen=True)
class Earlier:
    """A search of the same model on the same chips."""

    winner: Tiling | None
    measurements: Sequence[Measurement]  # none if its script was another


def excess(known: Measurement, limits_ms: Mapping[str, float]) -> float:
    """Returns the logarithm of the ratio by which its runs pass the limits; 0 within them."""
    ratios = (median(known.figures[name]) / limit for name, limit in limits_ms.items())
    return sum(math.log(each) for each in ratios if each > 1)


class Search:
    def __init__(
        self,
        space: Servers,
        runs: Runs,
        starts_left: Callable[[], float],
        earlier: Sequence[Earlier] = (),
    ) -> None:
        self._space, self._runs, self._starts_left = space, runs, starts_left
        self._template = space.template
        self._baseline, self._limits_ms = (
            space.template.default_tiling(),
            space.template.op.limits_ms,
        )
        self._winners = [each.winner for each in earlier[:1] if each.winner]
        known = [self._results_of(each.measurements) for each in earlier]
        self._effects, self._is_warm = Effects(space.guesses, known), any(known)
        self.leader: Tiling | None = None  # the best within the limits, confirmed or not

    def outcome(self, holder: Tiling | None = None) -> DeviceOutcome:
        """Searches and confirms. The winner keeps the limits, unless nothing that ran does."""
        runs, baseline = self._runs, self._baseline
        while True:
            holder = holder if holder and self.is_within_limits(holder) else None
            outcome = find_winner(runs, [baseline], self._finalists, holder=holder, is_dear=True)
            if not outcome.winner.is_faster and self.leader and not self.is_within_limits(baseline):
                with suppress(OutOfRunsError):  # keeping the limits is worth a loss
                    if not (slower := compare(runs, baseline, self.leader, 0, is_dear=True)):
                        continue
                    outcome = DeviceOutcome(slower, outcome.finalists, [slower])
            if outcome.winner.tiling == baseline or self.is_within_limits(outcome.winner.tiling):
                return outcome

    def is_within_limits(self, tiling: Tiling) -> bool:
        known = self._runs.measurement(tiling)
        return bool(known.samples_us) and not (known.failure or excess(known, self._limits_ms))

    def worths(self, tiling: Tiling) -> list[tuple[float, float] | None]:
        here = map(without_other_devices, self._runs.measurements)
        whole = [m for m in here if not any(m.figures.get("cut_short", ()))]
        repeats = [variance(map(math.log, m.all_samples_us)) for m in whole if m.all_samples_us[1:]]
        noise = math.sqrt(fmean(repeats or [0]))
        return self._effects.worths(self._results_of(whole, penalty=0), tiling, noise)

    def _finalists(self, baseline: Tiling) -> Finalists:
        with suppress(OutOfRunsError):
            for tiling in self._results():  # so that each stands for its server
                self._space.same_as(tiling)
            opening = self._space.same_as(self._opening()) or self._space.findings
            for tiling in (*self._winners, opening):
                self._cost(tiling)
            while len(results := self._results()) < _MODEL_STARTS:
                is_last = self._starts_left() < 2 + self._confirming_starts()
                offered: Iterator[Tiling | None]
                offered = map(self._space.same_as, self._effects.promising(results, is_last))
                if is_last and self._effects.is_quiet(results):
                    offered = chain([self._without_untold_changes()], offered)
                if not (new := next((t for t in offered if t and t not in results), None)):
                    break
                self._cost(new)
            if not self._is_warm:
                self._by_sampler()
        ranked = self._effects.ranked(self._results())
        best = next(filter(self.is_within_limits, ranked), None)
        leader = best and self._without_idle_changes(self._plainest(best))
        within = list(filter(self.is_within_limits, [leader, *ranked] if leader else []))
        self.leader = leader = next(iter(within), None)
        if leader is None or leader == baseline:
            return Finalists([], screenings=1)
        # The loop takes them by their first runs, so one that was only luckier must stay out.
        first_us = {each: self._runs.first_run_us(each) or 0 for each in within if each != baseline}
        return Finalists([t for t in first_us if first_us[t] >= first_us[leader]], screenings=1)

    def _without_untold_changes(self) -> Tiling | None:
        """Returns the best tiling less what no run has been without, such as a safe bet."""
        results = self._results()
        if not (best := next(filter(self.is_within_limits, self._effects.ranked(results)), None)):
            return None
        told = zip(best, self.worths(best), strict=True)
        return self._space.same_as(tuple(value if worth else 0 for value, worth in told))

    def _plainest(self, best: Tiling) -> Tiling:
        """Returns the fewest of its changes that ran as fast, if single runs can tell that."""
        results = self._results()
        if not self._effects.is_quiet(results):
            return best
        least = (results[best] or 0) - _LEAST_WORTH
        as_fast = (t for t, speed in results.items() if speed is not None and speed >= least)
        parts = (t for t in as_fast if all(a in (0, b) for a, b in zip(t, best, strict=True)))
        return max(filter(self.is_within_limits, parts), key=lambda each: each.count(0))

    def _without_idle_changes(self, leader: Tiling) -> Tiling:
        """Returns the leader less each change that gains nothing, as far as spare starts tell."""
        for at, worth in enumerate(self.worths(leader)):
            is_earned = worth and math.log(worth[0]) > _SURE_ERRORS * worth[1]
            if leader[at] and not is_earned:
                fewer = self._space.same_as((*leader[:at], 0, *leader[at + 1 :]))
                if fewer and fewer != self._baseline and self._is_as_good(fewer, leader):
                    leader = fewer
        return leader

    def _is_as_good(self, fewer: Tiling, leader: Tiling) -> bool:
        """Runs both by turns, since the leader's first run was chosen for its luck."""
        runs, pair = self._runs, (fewer, leader)
        series = " beside ".join(map(runs.candidate_hash, pair))
        due = sum(_DOUBTING_PAIRS - len(runs.samples_us(each, series)) for each in pair)
        due += not runs.measurement(fewer).has_run
        if due and self._starts_left() < due + self._confirming_starts():
            return False
        with suppress(OutOfRunsError):
            if runs.run_once(fewer) and self.is_within_limits(fewer):
                runs.take_turns(pair, series, [1] * _DOUBTING_PAIRS)
        if runs.has_failed(leader) or not self.is_within_limits(fewer):
            return self.is_within_limits(fewer)
        without, whole = ([*map(math.log, runs.samples_us(each, series))] for each in pair)
        if min(len(without), len(whole)) < _DOUBTING_PAIRS:
            return False
        error = math.sqrt((variance(without) + variance(whole)) / _DOUBTING_PAIRS)
        return fmean(without) - fmean(whole) < _LEAST_WORTH + error

    def _confirming_starts(self) -> int:
        """Returns the starts to keep back. A large gain needs fewer, and the search gets those."""
        own_us = self._runs.first_run_us(self._baseline) or 0
        within = filter(self.is_within_limits, self._results())
        best_us = min((self._runs.first_run_us(each) or own_us for each in within), default=own_us)
        return _CLEAR_STARTS if own_us > _CLEAR_GAIN * best_us else CONFIRMING_STARTS

    def _opening(self) -> Tiling:
        """Returns the cures of all findings, with each other change that is a safe bet."""
        safe = (
            next((at for at, each in enumerate(own, 1) if each.is_safe), 0)
            for own in self._space.guesses
        )
        return tuple(cure or bet for cure, bet in zip(self._space.findings, safe, strict=True))

    def _by_sampler(self) -> None:
        results = self._results()
        if (starts := self._starts_left() - self._confirming_starts()) >= 1:
            costs = [(tiling, each and -each) for tiling, each in results.items()]
            trials = _SAMPLER_TRIALS * int(starts)
            # A long search leaves a third of its starts for the leader's doubtful changes.
            cost = partial(self._cost, spare=starts // 3 * (starts > _MODEL_STARTS / 2))
            search_space(self._template, cost, evaluations=trials, known=costs)

    def _cost(self, tiling: Tiling, spare: float = 0) -> float | None:
        if not (same := self._space.same_as(tiling)):
            return None
        if not self._runs.measurement(same).has_run:
            if self._starts_left() < 1 + spare + self._confirming_starts():
                raise OutOfRunsError
            self._runs.run_once(same)
        speed = self._speed(self._runs.measurement(same), _PENALTY)
        return speed and -speed

    def _results(self) -> dict[Tiling, float | None]:
        return self._results_of(self._runs.measurements)

    def _results_of(
        self, measurements: Iterable[Measurement], penalty: float = _PENALTY
    ) -> dict[Tiling, float | None]:
        return {
            tiling: self._speed(each, penalty)
            for each in measurements
            if each.has_run and (tiling := tiling_of(self._template, each.tiling))
        }

    def _speed(self, known: Measurement, penalty: float) -> float | None:
        if known.failure:
            return None
        times_us = without_other_devices(known).all_samples_us
        return -fmean(map(math.log, times_us)) - penalty * excess(known, self._limits_ms)
