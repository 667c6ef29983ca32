"""Choosing among noisy times: a screening picks the leader, and fresh runs have to confirm it.

The leader's screening runs are the luckiest of many, so they decide and report nothing more.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import numpy as np

from tilefwk.space import Tiling
from tilefwk.tuning.device.runner import SCREENING, KernelRunner, OutOfRunsError
from tilefwk.tuning.device.significance import LEAST_PAIRS, beats, block_sizes, noise_of


@dataclass(frozen=True)
class Verdict:
    winner: Tiling
    baseline: Tiling
    time_us: float
    baseline_us: float
    noise: float  # of one run, as a share of its time

    @property
    def gain(self) -> float:
        return self.baseline_us / self.time_us


def confirmation_runs(repeats: int) -> int:
    """What confirming one leader takes; a close call takes as many again."""
    return 2 * max(LEAST_PAIRS, repeats)


def confirm_winner(
    runner: KernelRunner,
    baseline: Tiling,
    finalists: Sequence[Tiling],
    holder: Tiling | None,
    repeats: int,
    screenings: int | None = None,
) -> Verdict:
    """`holder` is the winner so far. It stays unless the new leader's confirmed gain is larger."""
    with suppress(OutOfRunsError):
        runner.take_turns([baseline, *finalists], SCREENING, [1] * (screenings or repeats))

    def screened_us(tiling: Tiling) -> float:
        samples_us = runner.samples_us(tiling, SCREENING)
        return median(samples_us) if samples_us else np.inf

    baseline_us = screened_us(baseline)
    noise = noise_of(runner.samples_us(baseline, SCREENING))
    verdicts: list[Verdict | None] = [Verdict(baseline, baseline, baseline_us, baseline_us, noise)]
    with suppress(OutOfRunsError):
        if holder is not None and holder != baseline:
            verdicts.append(_confirm(runner, baseline, holder, repeats))
        for leader in sorted(finalists, key=screened_us):
            if screened_us(leader) < baseline_us and not runner.has_failed(leader):
                verdicts.append(_confirm(runner, baseline, leader, repeats))
                if not runner.has_failed(leader):
                    break
    return max(filter(None, verdicts), key=lambda verdict: verdict.gain)


def _confirm(
    runner: KernelRunner, baseline: Tiling, leader: Tiling, repeats: int
) -> Verdict | None:
    """A leader that is ahead without yet being clear gets as many runs again."""
    series = f"{runner.candidate_hash(leader)} against {runner.candidate_hash(baseline)}"
    look = block_sizes(max(LEAST_PAIRS, repeats))
    for blocks in (look, look * 2):
        runner.take_turns([leader, baseline], series, blocks)
        if runner.has_failed(leader):
            return None
        ours, theirs = (
            runner.samples_us(each, series)[: sum(blocks)] for each in (leader, baseline)
        )
        if beats(ours, theirs, blocks):
            return Verdict(leader, baseline, median(ours), median(theirs), noise_of(ours, theirs))
        if median(ours) >= median(theirs):
            break
    return None
