"""Comparing a tiling with the baseline in fresh runs, which `base.significance` then judges.

A leader's screening runs are the luckiest of many, so they decide and report nothing more.
"""

from dataclasses import dataclass
from functools import partial
from statistics import median

from tilefwk.base.significance import (
    DEAR_PAIRS,
    LEAST_PAIRS,
    beats,
    beats_in_few,
    block_sizes,
    noise_of,
)
from tilefwk.space import Tiling
from tilefwk.storage.measurements import AGAINST
from tilefwk.tuning.device.runs import OutOfRunsError, Runs


@dataclass(frozen=True)
class DeviceComparison:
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


def compare(
    runs: Runs, baseline: Tiling, tiling: Tiling, repeats: int, *, is_dear: bool = False
) -> DeviceComparison | None:
    """Runs both by turns, and judges those runs alone. Gives None if the tiling fails.

    A tiling that is ahead without yet being clear gets as many runs again. Dear runs are added a
    pair at a time instead, as far as the budget goes.
    """
    series = f"{runs.candidate_hash(tiling)}{AGAINST}{runs.candidate_hash(baseline)}"
    look, comparison = block_sizes(max(LEAST_PAIRS, repeats)), None
    for blocks in ([1] * pairs for pairs in DEAR_PAIRS) if is_dear else (look, look * 2):
        try:
            runs.take_turns([tiling, baseline], series, blocks)
        except OutOfRunsError:
            if is_dear and comparison:
                break
            raise
        if runs.has_failed(tiling):
            return None
        ours, theirs = (runs.samples_us(each, series)[: sum(blocks)] for each in (tiling, baseline))
        rule = beats_in_few if is_dear else partial(beats, blocks=blocks)
        figures = median(ours), median(theirs), noise_of(ours, theirs)
        comparison = DeviceComparison(
            tiling, baseline, *figures, rule(ours, theirs), rule(theirs, ours)
        )
        if comparison.is_faster or comparison.gain <= 1:
            break
    return comparison
