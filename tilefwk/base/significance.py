"""The one rule that says whether a gain on a device is real: runs must show it beyond chance.

The runs are made in blocks, each in an order drawn at random. If two tilings are equally fast, any
half of a block's times is then as likely to be the leader's as any other, however the device
drifts. So the chance of a result is counted exactly, and assumes nothing about the noise.

That takes five pairs. Where one run takes many minutes, as a server's start does, a gain that is
far beyond the spread may end the comparison sooner, at the price of assuming a bell-shaped noise.
"""

from collections.abc import Sequence
from itertools import accumulate, combinations
from statistics import median

import numpy as np

LEAST_PAIRS = 5  # a clean sweep of five happens by chance once in 252
_SIGNIFICANCE = 0.005  # for each of the two looks at a leader, which makes 1% in all
DEAR_PAIRS = range(2, 9)  # dear runs are judged after each pair
_DEAR_SIGNIFICANCE = {2: 0.002, 3: 0.008}  # by pairs; with the later looks, about 1% in all
_LATER_SIGNIFICANCE = 0.002
_LEAST_DEAR_NOISE = 0.005  # two runs may agree by luck
# Two pairs say little of the noise, so Student's test wants a gain of 16 times it. This gap between
# all runs of the two arises by chance in under 0.5% of comparisons, even with 10% of noise.
_CLEAR_GAP = 1.25
_LEAST_GAIN = 0.01
_DEVIATIONS_PER_MAD = 1.4826  # for a normal distribution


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


def beats_in_few(times_us: Sequence[float], baseline_us: Sequence[float]) -> bool:
    """Tells the same of a few pairs of dear runs, by Student's test of their logarithms."""
    from scipy.special import stdtr

    if min(baseline_us) > _CLEAR_GAP * max(times_us):
        return True
    ours, theirs, pairs = np.log(times_us), np.log(baseline_us), len(times_us)
    noise = max(np.sqrt((ours.var(ddof=1) + theirs.var(ddof=1)) / 2), _LEAST_DEAR_NOISE)
    gain = theirs.mean() - ours.mean()
    chance = stdtr(2 * pairs - 2, -gain / noise * np.sqrt(pairs / 2))
    significance = _DEAR_SIGNIFICANCE.get(pairs, _LATER_SIGNIFICANCE)
    return bool(gain > max(_LEAST_GAIN, noise) and chance < significance)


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
