"""A better order of a batch's requests, found quickly enough for every decode step.

Orders are judged by a fit to the stock kernel's published timings, in which a core reads keys at
one rate until so many cores are at work that they share the memory's. Nothing here depends on a
clock, a random number or a calibration, so every rank of a server finds the same order.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.kinds.attention.order.dealing import ROW_QUERIES, Dealer, Path
from tilefwk.kinds.attention.order.seats import Seats
from tilefwk.kinds.attention.record import DECODE_TOKENS

# In units of 100 bytes a microsecond, what one core reads and what all do: with one KV head, and
# with more. They are fitted to decodes of over 250 MB on 24 cores.
_RATES = {True: (1070, 13_870), False: (605, 10_300)}
_LAUNCH_US = {True: 69.0, False: 62.5}
_LEAST_SHARE_SAVED = 0.003  # of the call, by a swap: it costs a running server some 50 us
_LEVEL_ENOUGH = 1.5  # the busiest core over the mean
_MOST_CACHED_REQUESTS = 1024


class Reordering(NamedTuple):
    order: list[int]
    saved_us: float
    time_us: float  # of the call in that order; 0 where there is no order to choose


@dataclass(frozen=True, eq=False)
class BatchLayout:
    """All about a batch that its key lengths do not change."""

    dealer: Dealer
    request: Integers  # of each run
    first_token: Integers
    queries: Integers
    rows: Floats  # of each run on each core
    groups: tuple[tuple[Seats, Integers], ...]  # with the run of each position
    reads_whole: bool  # each request is one run, which reads all its keys
    weights: Floats  # of the cores' loads, lightest first, in the call's time


def layout_of(
    dealer: Dealer, q_lens: tuple[int, ...], kv_lens: Integers, held: tuple[int, ...] = ()
) -> BatchLayout | None:
    """None where there is no order to choose. A whole prompt, and so padding, is no decode."""
    keys = kv_lens.tolist()  # NumPy is slower at so few
    path = dealer.path(q_lens, max(keys))
    if path == "cut" or not dealer.page_size:
        return None
    if min(keys) <= DECODE_TOKENS:
        held += tuple(np.flatnonzero(kv_lens <= q_lens).tolist())
    build = _layout if len(q_lens) <= _MOST_CACHED_REQUESTS else _layout.__wrapped__
    layout = build(dealer, path, q_lens, held)
    return layout if layout.groups else None


@lru_cache(maxsize=64)
def _layout(
    dealer: Dealer, path: Path, q_lens: tuple[int, ...], held: tuple[int, ...]
) -> BatchLayout:
    queries = np.array(q_lens, np.int64)
    runs = dealer.runs(queries)
    rows, decodes = dealer.rows_per_core(runs, path), queries.copy()
    decodes[list(held)] = 0
    groups = []
    for q in sorted(set(q_lens) & set(range(1, DECODE_TOKENS + 1))):
        own = np.flatnonzero(decodes[runs.request] == q)
        if (rows[own] != rows[own[:1]]).any():
            seats = _seats if len(own) <= _MOST_CACHED_REQUESTS else _seats.__wrapped__
            groups.append((seats(runs.request[own].tobytes(), rows[own].tobytes()), own))
    # While `busy` cores are at work, each takes this long for a key, in units of 1 / (core * all).
    core, shared = _RATES[dealer.kv_heads == 1]
    pace = np.maximum(shared, core * np.arange(1.0, dealer.cores + 1))
    weights = np.diff(pace, prepend=0.0)[::-1].copy()
    reads_whole = not dealer.window and min(q_lens) >= 1 and max(q_lens) <= ROW_QUERIES
    per_run = runs.request, runs.first_token, queries[runs.request], rows
    return BatchLayout(dealer, *per_run, tuple(groups), reads_whole, weights)


@lru_cache(maxsize=64)
def _seats(positions: bytes, rows: bytes) -> Seats:
    """The decodes keep their seats from step to step, while the prefills behind them change."""
    places = np.frombuffer(positions, np.int64)
    return Seats(places, np.frombuffer(rows).reshape(len(places), -1))


def reorder(
    dealer: Dealer,
    q_lens: tuple[int, ...],
    kv_lens: Integers,
    max_swaps: int | None = None,
    held: tuple[int, ...] = (),
) -> Reordering:
    """The given order stands unless another is faster. The positions in `held` stay as they are."""
    layout = layout_of(dealer, q_lens, kv_lens, held)
    if layout is None:
        return Reordering(list(range(len(q_lens))), 0.0, 0.0)
    batch = _Batch(layout, kv_lens)
    given = batch.cost
    if max_swaps is None or max_swaps >= len(q_lens) - 1:
        if len(layout.groups) > 1:  # or one would fill up to a peak that the next takes away
            for seats, runs in layout.groups:
                batch.seat_anew(seats, runs, tops_up=False)
        for seats, runs in layout.groups:
            batch.seat_anew(seats, runs, tops_up=True)
    else:
        batch.swap_up_to(max_swaps)
    saved_us = (given - batch.cost) * batch.us_per_cost
    time_us = (batch.launch_cost + batch.cost) * batch.us_per_cost
    return Reordering(batch.order.tolist(), saved_us, time_us)


class _Batch:
    """A batch in its present order."""

    def __init__(self, layout: BatchLayout, kv_lens: Integers) -> None:
        dealer, self.layout = layout.dealer, layout
        core, shared = _RATES[dealer.kv_heads == 1]
        self.us_per_cost = 4 * dealer.head_dim / (100 * core * shared)
        self.launch_cost = _LAUNCH_US[dealer.kv_heads == 1] / self.us_per_cost
        keys = kv_lens
        if not layout.reads_whole:
            _, keys = dealer.key_span(layout.first_token, layout.queries, kv_lens[layout.request])
        self.keys: Floats = keys.astype(float)  # of each run
        self.order = np.arange(len(kv_lens))
        self.loads: Floats = self.keys.dot(layout.rows)
        self.cost = self.cost_of(self.loads)

    def cost_of(self, loads: Floats) -> float:
        ascending = loads.copy()
        ascending.sort()
        return float(ascending.dot(self.layout.weights))

    def seat_anew(self, seats: Seats, runs: Integers, *, tops_up: bool) -> None:
        keys = self.keys[runs]
        weights, positions = self.layout.weights, seats.positions
        sources, self.loads, self.cost = seats.best_seating(keys, self.loads, weights, tops_up)
        self.keys[runs], self.order[positions] = keys[sources], self.order[positions][sources]

    def swap_up_to(self, most: int) -> None:
        """Each swap must be worth its cost."""
        least = _LEAST_SHARE_SAVED * (self.cost + self.launch_cost)
        while most and self._swap(self.cost - least, self.layout.weights):
            most -= 1
        if most < 2 or self.loads.max() < _LEVEL_ENOUGH * self.loads.mean():
            return
        # Where several cores are the busiest, it takes a swap for each before the time falls.
        trial, due = deepcopy(self, {id(self.layout): self.layout}), self.cost
        for _ in range(min(most, len(self.loads))):
            if not trial._swap(np.inf, None):
                return
            if trial.cost < (due := due - least):
                self.order, self.cost, due = trial.order.copy(), trial.cost, trial.cost

    def _swap(self, highest_cost: float, weights: Floats | None) -> bool:
        """Make the best swap that relieves the busiest core, unless it leaves a higher cost."""
        for seats, runs in self.layout.groups:
            keys = self.keys[runs]
            if not (pair := seats.best_swap(keys, self.loads, weights)):
                continue
            one, other = pair
            loads = self.loads + (keys[one] - keys[other]) * (seats.rows[other] - seats.rows[one])
            if (cost := self.cost_of(loads)) <= highest_cost:
                self.loads, self.cost = loads, cost
                for values, places in ((self.keys, runs), (self.order, seats.positions)):
                    first, second = places[one], places[other]
                    values[first], values[second] = values[second], values[first]
                return True
        return False
