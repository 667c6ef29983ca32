"""Comparing a tiling with the baseline in fresh runs, which `base.significance` then judges.

A leader's screening runs are the luckiest of many, so they decide and report nothing more.
"""

from dataclasses import dataclass
from statistics import median

from tilefwk.base.significance import LEAST_PAIRS, beats, block_sizes, noise_of
from tilefwk.space import Tiling
from tilefwk.storage.measurements import AGAINST
from tilefwk.tuning.device.runs import Runs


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
    series = f"{runs.candidate_hash(tiling)}{AGAINST}{runs.candidate_hash(baseline)}"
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
