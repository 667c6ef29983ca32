"""`TILEFWK_ORDER=auto`: a paired trial on live traffic decides whether the order stays.

Steps go in pairs of blocks, and a coin says which block of a pair is ordered. Steps in a row are
alike, so each pair gives one sample. Their number is fixed beforehand, and nobody looks early.
"""

import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.integrations.vllm.recorder import RecordedStep
from tilefwk.integrations.vllm.wishes import log
from tilefwk.storage.recordings import MOST_VERDICTS
from tilefwk.workload.server.verdict import TrialTraffic, Verdict, verdicts_of

BLOCK_STEPS = 16
PAIRS = 200  # which find a gain of 1% where steps spread by 10%
_BURN_IN_STEPS = 3  # of each block; they bear the swaps from the other arm's order
_PATIENCE = 4  # where few steps count, a trial ends after so many times its usual length
_LEAST_PAIRS = 10
_WINDOW_STEPS = 2000  # over which traffic is told from other traffic
_NORMAL_975 = NormalDist().inv_cdf(0.975)


class Arm(NamedTuple):
    pair: int
    is_on: bool
    is_settled: bool


class Row(NamedTuple):
    """A decode step that counts. The order changes nothing in it but its times."""

    pair: int
    is_on: bool
    time_us: float
    own_us: float  # that choosing took. Both arms choose, and one holds its order back
    requests: int
    keys: int
    tokens: int
    padded_tokens: int


def share_saved(rows: Floats) -> tuple[float, float, int]:
    """Gives the share of a step that the order saves, half its 95% interval, and the pairs.

    The share is net of the time spent choosing, as if the device never hid it.
    """
    pair, is_on, time_us, own_us, *load = rows.T
    time_us = np.minimum(time_us, np.quantile(time_us, 0.99))  # one cap for both arms
    terms = np.column_stack([np.ones(len(rows)), *load])
    left_us = time_us - terms @ np.linalg.lstsq(terms, time_us, rcond=None)[0]
    block = 2 * np.unique(pair, return_inverse=True)[1] + is_on.astype(int)
    size = int(block.max()) // 2 * 2 + 2
    sums, counts = (np.bincount(block, each, size).reshape(-1, 2) for each in (left_us, None))
    is_whole = counts.min(axis=1) > 0
    off_us, on_us = (sums[is_whole] / counts[is_whole]).T
    saved = (off_us - on_us - own_us.mean()) / time_us[is_on == 0].mean()
    pairs, z = len(saved), _NORMAL_975
    student = z + (z**3 + z) / (4 * (pairs - 1))  # within 2% of Student's t from ten pairs on
    return float(saved.mean()), float(student * saved.std(ddof=1) / math.sqrt(pairs)), pairs


class _TrafficSums:
    def __init__(self) -> None:
        self.steps = self.requests = self.keys = self.longest_keys = 0

    def add(self, step: RecordedStep) -> None:
        self.steps += 1
        self.requests += step.requests
        self.keys += step.keys
        self.longest_keys += step.longest_keys

    def means(self) -> TrialTraffic:
        steps = self.steps
        return TrialTraffic(
            self.requests / steps, self.keys / self.requests, self.longest_keys / steps
        )


class OrderTrial:
    def __init__(self, clock: Callable[[], int] | None = None) -> None:
        """Engines that are given one clock draw the same coins."""
        self._clock, self._seed = clock, 0 if clock else random.Random().getrandbits(64)
        self._scheduled, self._pair, self._coin = 0, -1, 0
        self.rows: list[Row] = []
        self._arms: dict[int, set[bool]] = defaultdict(set)
        self._whole_pairs, self._traffic = 0, _TrafficSums()
        self._time_us = self._decode_us = 0.0

    def next_arm(self) -> Arm:
        block, age = divmod(self._clock() if self._clock else self._scheduled, BLOCK_STEPS)
        self._scheduled += 1
        if block // 2 != self._pair:
            self._pair = block // 2
            self._coin = random.Random(self._seed + self._pair).getrandbits(1)
        return Arm(self._pair, block % 2 == self._coin, age >= _BURN_IN_STEPS)

    def note_step(self, step: RecordedStep, arm: Arm, own_us: float) -> Verdict | None:
        """Takes a step's result, and gives the verdict after the last."""
        self._traffic.add(step)
        self._time_us += step.time_us
        self._decode_us += step.time_us * (not step.has_prefill)
        if arm.is_settled and not step.has_prefill:
            load = step.requests, step.keys, step.tokens, step.padded_tokens
            self.rows.append(Row(arm.pair, arm.is_on, step.time_us, own_us, *load))
            if arm.is_on not in (arms := self._arms[arm.pair]):
                arms.add(arm.is_on)
                self._whole_pairs += len(arms) == 2
        is_overdue = self._traffic.steps >= _PATIENCE * PAIRS * 2 * BLOCK_STEPS
        return self._verdict() if self._whole_pairs >= PAIRS or is_overdue else None

    def _verdict(self) -> Verdict:
        gain = gain_range = None
        if self._whole_pairs >= _LEAST_PAIRS:
            share, margin, _ = share_saved(np.array(self.rows, float))
            gain, low, high = (1 / max(1 - share - each, 0.01) for each in (0, -margin, margin))
            gain_range = low, high
        own_us = math.fsum(row.own_us for row in self.rows) / max(len(self.rows), 1)
        sizes = self._whole_pairs, self._traffic.steps, self._decode_us / self._time_us
        return Verdict(gain, gain_range, *sizes, own_us, self._traffic.means(), time.time())


class AutoOrder:
    """Follows the verdict for the present traffic, and runs a trial where there is none."""

    def __init__(self, clock: Callable[[], int] | None = None) -> None:
        self._clock = clock
        self.reached: list[Verdict] = []  # by this engine
        self._stored: Sequence[Verdict] | None = None  # until the store has been asked
        self._has_news = False
        self._traffic: TrialTraffic | None = None
        self._window = _TrafficSums()
        self._verdict: Verdict | None = None
        self.trial: OrderTrial | None = None

    @property
    def orders(self) -> bool:
        return bool(self._verdict and self._verdict.is_confirmed)

    def learn(self, stored: Iterable[Mapping[str, Any]]) -> None:
        """Takes the store's verdicts, from any thread."""
        self._stored = verdicts_of(stored) or self._stored or []
        self._has_news = True

    def next_arm(self) -> Arm | None:
        """Gives the next step's part in a trial, if one runs."""
        if self._has_news:
            self._decide()
        return self.trial.next_arm() if self.trial else None

    def note_step(self, step: RecordedStep, arm: Arm | None, own_us: float) -> None:
        self._window.add(step)
        if arm and self.trial and (verdict := self.trial.note_step(step, arm, own_us)):
            self.reached = [*self.reached, verdict][-MOST_VERDICTS:]
            self._traffic, self._window, self._has_news = verdict.traffic, _TrafficSums(), True
        elif self._window.steps >= _WINDOW_STEPS:
            self._traffic, self._window = self._window.means(), _TrafficSums()
            self._has_news = self._stored is not None

    def _decide(self) -> None:
        """Takes the newest verdict that fits. Any fits until the traffic is known."""
        self._has_news, traffic = False, self._traffic
        known = (*(self._stored or ()), *self.reached)
        fitting = [each for each in known if not traffic or each.traffic.is_like(traffic)]
        verdict = max(fitting, key=lambda each: each.ended_at, default=None)
        if verdict and verdict != self._verdict:
            log.info("tilefwk: %s", verdict.sentence)
        elif not verdict and not self.trial:
            log.info("tilefwk tries the order on about %d steps", PAIRS * 2 * BLOCK_STEPS)
        self._verdict, self.trial = (
            verdict,
            None if verdict else self.trial or OrderTrial(self._clock),
        )
