"""The one rule that says whether a gain is real: fresh runs must show it beyond chance.

A leader's screening runs are the luckiest of many, so they decide and report nothing more. The
fresh runs are made in blocks, each in an order drawn at random. If two tilings are equally fast,
any half of a block's times is then as likely to be the leader's as any other, however the device
drifts. So the chance of a result is counted exactly, and assumes nothing about the noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, combinations
from statistics import median

import numpy as np

from tilefwk.space import Tiling
from tilefwk.tuning.device.runs import Runs

LEAST_PAIRS = 5  # a clean sweep of five happens by chance once in 252
_SIGNIFICANCE = 0.005  # for each of the two looks at a leader, which makes 1% in all
_LEAST_GAIN = 0.01
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution


@dataclass(frozen=True)
class Comparison:
    """A tiling beside the baseline. It may be neither faster nor slower beyond chance."""

    tiling: Tiling
    baseline: Tiling
    time_us: float
    baseline_us: float
    noise: float  # of one run, as a share of its time
    is_faster: bool = False
    is_slower: bool = False

    @property
    def gain(self) -> float:
        return self.baseline_us / self.time_us


def confirmation_runs(repeats: int) -> int:
    """Returns the runs of one comparison. A close call takes as many again."""
    return 2 * max(LEAST_PAIRS, repeats)


def compare(runs: Runs, baseline: Tiling, tiling: Tiling, repeats: int) -> Comparison | None:
    """Runs both by turns, and judges those runs alone. Gives None if the tiling fails.

    A tiling that is ahead without yet being clear gets as many runs again.
    """
    series = f"{runs.candidate_hash(tiling)} against {runs.candidate_hash(baseline)}"
    look = block_sizes(max(LEAST_PAIRS, repeats))
    for blocks in (look, look * 2):
        runs.take_turns([tiling, baseline], series, blocks)
        if runs.has_failed(tiling):
            return None
        ours, theirs = (runs.samples_us(each, series)[: sum(blocks)] for each in (tiling, baseline))
        if (is_faster := beats(ours, theirs, blocks)) or median(ours) >= median(theirs):
            break
    figures = median(ours), median(theirs), noise_of(ours, theirs)
    return Comparison(tiling, baseline, *figures, is_faster, beats(theirs, ours, blocks))


def block_sizes(pairs: int) -> list[int]:
    """Returns the pairs of runs in each block. Short blocks keep a drift from hiding a gain."""
    blocks = pairs // LEAST_PAIRS
    return [(pairs + index) // blocks for index in range(blocks)]


def beats(
    times_us: Sequence[float], baseline_us: Sequence[float], blocks: Sequence[int] = ()
) -> bool:
    """Tells whether these runs are faster by more than their spread, and beyond chance."""
    gain = median(baseline_us) / median(times_us) - 1
    if gain <= max(_LEAST_GAIN, noise_of(times_us, baseline_us)):
        return False
    return _chance(times_us, baseline_us, blocks or block_sizes(len(times_us))) < _SIGNIFICANCE


def noise_of(*series: Sequence[float]) -> float:
    """Returns the relative spread of one run. As a median, it ignores a stray slow run."""
    deviations = [abs(time_us / median(each) - 1) for each in series for time_us in each]
    return _DEVIATIONS_PER_MAD * median(deviations)


def _chance(ours: Sequence[float], theirs: Sequence[float], blocks: Sequence[int]) -> float:
    """Returns the chance of a sum of ranks as low as ours: van Elteren's test, counted out."""
    chances, observed = np.ones(1), 0
    for size, end in zip(blocks, accumulate(blocks), strict=True):
        times = [*ours[end - size : end], *theirs[end - size : end]]
        ranks = [sum((other < each) + (other <= each) for other in times) for each in times]
        counts = np.bincount(list(map(sum, combinations(ranks, size))))
        chances = np.convolve(chances, counts / counts.sum())
        observed += sum(ranks[:size])
    return float(chances[: observed + 1].sum())
