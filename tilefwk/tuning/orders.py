"""The search for an order of requests: swaps of two, for as long as the time falls."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Integers
from tilefwk.kinds.protocols import RequestOrder
from tilefwk.search.kernel import SearchResult, TrialRecord
from tilefwk.search.settings import SearchSettings
from tilefwk.space import Tiling, as_candidates

_PAIRS_AT_ONCE = 512
_LEAST_SHARE_SAVED = 1e-4  # by a swap


def search_orders(
    template: RequestOrder[Any], settings: SearchSettings, starts: Sequence[Tiling]
) -> SearchResult:
    """From the order that a lookup would serve, and then from each of `starts`."""
    budget = settings.evaluations or template.evaluation_budget
    deadline, random = time.monotonic() + settings.seconds, np.random.default_rng(settings.seed)
    starts = list(dict.fromkeys([template.quick_tiling()[0], *starts]))[:budget]
    times_us = template.batch_time_us(as_candidates(starts), template.constants).tolist()
    timed, evaluations = dict(zip(starts, times_us, strict=True)), len(starts)
    trials = [
        TrialRecord(number=number, tiling=template.describe(start), time_us=us, origin="start")
        for number, (start, us) in enumerate(timed.items(), 1)
    ]
    swaps = settings.refines and template.interchangeable
    for order in sorted(starts, key=timed.__getitem__) if swaps else ():
        time_us, best_us = timed[order], min(timed.values())
        while evaluations < budget and time.monotonic() < deadline:
            pairs = _pairs(template.interchangeable, random)[: budget - evaluations]
            swapped_us = template.swapped_time_us(order, pairs)
            evaluations += len(pairs)
            if swapped_us.min() > time_us * (1 - _LEAST_SHARE_SAVED):
                break
            (one, other), swapped = pairs[swapped_us.argmin()], list(order)
            swapped[one], swapped[other] = order[other], order[one]
            order, time_us = tuple(swapped), float(swapped_us.min())
            timed[order] = time_us
        if time_us < best_us:
            fields = template.describe(order)
            trials.append(
                TrialRecord(number=evaluations, tiling=fields, time_us=time_us, origin="refine")
            )
    return SearchResult(evaluations, trials, {}, as_candidates(timed), np.array([*timed.values()]))


def _pairs(groups: Sequence[Integers], random: np.random.Generator) -> Integers:
    """Every pair within a small group of positions, and a sample of those within a large one."""
    pairs = []
    for positions in groups:
        count = len(positions)
        if count * (count - 1) <= 2 * _PAIRS_AT_ONCE:
            pairs.append(positions[np.transpose(np.triu_indices(count, 1))])
        else:
            pairs.append(random.choice(positions, (_PAIRS_AT_ONCE, 2)))
    return np.concatenate(pairs)
