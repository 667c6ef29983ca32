"""Choosing among noisy times: a screening picks the leader, and fresh runs have to confirm it.

The leader's screening runs are the luckiest of many, so they decide and report nothing more.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import numpy as np

from tilefwk.measure.runner import SCREENING, KernelRunner, OutOfRunsError
from tilefwk.space import Tiling

_LEAST_PAIRS = 5  # with fewer, even a clean sweep happens by chance more than once in 100
_SIGNIFICANCE = 0.01
_LEAST_GAIN = 0.01
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution


@dataclass(frozen=True)
class Verdict:
    winner: Tiling
    time_us: float
    baseline_us: float
    noise: float  # of one run, as a share of its time

    @property
    def gain(self) -> float:
        return self.baseline_us / self.time_us


def confirmation_runs(repeats: int) -> int:
    """What confirming one leader takes; a close call takes as many again."""
    return 2 * _pair_counts(repeats)[0]


def confirm_winner(
    runner: KernelRunner,
    baseline: Tiling,
    finalists: Sequence[Tiling],
    holder: Tiling | None,
    repeats: int,
) -> Verdict:
    """`holder` is the winner so far. It stays unless the new leader's confirmed gain is larger."""
    with suppress(OutOfRunsError):
        runner.take_turns([baseline, *finalists], SCREENING, repeats)

    def screened_us(tiling: Tiling) -> float:
        samples_us = runner.samples_us(tiling, SCREENING)
        return median(samples_us) if samples_us else np.inf

    baseline_us = screened_us(baseline)
    noise = _noise(runner.samples_us(baseline, SCREENING))
    verdicts: list[Verdict | None] = [Verdict(baseline, baseline_us, baseline_us, noise)]
    with suppress(OutOfRunsError):
        if holder is not None and holder != baseline:
            verdicts.append(_confirm(runner, baseline, holder, repeats))
        for leader in sorted(finalists, key=screened_us):
            if screened_us(leader) < baseline_us and not runner.has_failed(leader):
                verdicts.append(_confirm(runner, baseline, leader, repeats))
                if not runner.has_failed(leader):
                    break
    return max(filter(None, verdicts), key=lambda verdict: verdict.gain)


def beats(times_us: Sequence[float], baseline_us: Sequence[float]) -> bool:
    """Faster by more than the spread of the runs, and too steadily for chance."""
    from scipy.stats import mannwhitneyu

    gain = median(baseline_us) / median(times_us) - 1
    if gain <= max(_LEAST_GAIN, _noise(times_us, baseline_us)):
        return False
    return bool(mannwhitneyu(times_us, baseline_us, alternative="less").pvalue < _SIGNIFICANCE)


def _confirm(
    runner: KernelRunner, baseline: Tiling, leader: Tiling, repeats: int
) -> Verdict | None:
    """A leader that is ahead without yet being clear gets as many runs again."""
    series = f"{runner.candidate_hash(leader)} against {runner.candidate_hash(baseline)}"
    for pairs in _pair_counts(repeats):
        runner.take_turns([leader, baseline], series, pairs)
        if runner.has_failed(leader):
            return None
        ours, theirs = (runner.samples_us(each, series)[:pairs] for each in (leader, baseline))
        if beats(ours, theirs):
            return Verdict(leader, median(ours), median(theirs), _noise(ours, theirs))
        if median(ours) >= median(theirs):
            break
    return None


def _pair_counts(repeats: int) -> tuple[int, int]:
    pairs = max(_LEAST_PAIRS, repeats)
    return pairs, 2 * pairs


def _noise(*series: Sequence[float]) -> float:
    """The relative spread of one run, from the median deviation: a stray slow run is ignored."""
    deviations = [abs(time_us / median(each) - 1) for each in series for time_us in each]
    return _DEVIATIONS_PER_MAD * median(deviations)
