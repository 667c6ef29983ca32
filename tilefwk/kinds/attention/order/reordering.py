"""A better order of a batch's requests, found quickly enough for every decode step.

Orders are judged by a fit to the stock kernel's published timings, in which a core reads keys at
one rate until so many cores are at work that they share the memory's. This is the only search for
an order: a tune, a miss, `order_requests` and the vLLM plugin all call it.
"""

from copy import deepcopy
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.kinds.attention.order.dealing import ROW_QUERIES, Dealer, Path
from tilefwk.kinds.attention.order.seating import Seats
from tilefwk.kinds.attention.record import DECODE_TOKENS

# In units of 100 bytes a microsecond, what one core reads and what all do: with one KV head, and
# with more. They are fitted to decodes of over 250 MB on 24 cores.
_RATES = {True: (1070, 13_870), False: (605, 10_300)}
_FITTED_HBM_TBPS = 1.75  # of that chip. The rate of all cores follows another one's
_LAUNCH_US = {True: 69.0, False: 62.5}
_LEAST_SHARE_SAVED = 0.003  # of the call, by a swap: it costs a running server some 50 us
_LEAST_SAVED_US = 3.0  # by a new order: two rows' overhead, which the fit does not see
# The timings hold no prefill, so these follow the simulator. In nanoseconds: a decode's key, with
# one KV head and with more; and a prefill's key and row, with no queries and with all 128.
_DECODE_KEY_NS = {True: 5.3, False: 9.6}
_PREFILL_KEY_NS, _PREFILL_ROW_NS = (5.0, 9.6), (1400.0, 6000.0)
_PREFILL_MEMORY_SHARE = 0.25  # of a decode's, for each key: its rows find each other's keys in L2
_LEAST_SHARE_WITH_PREFILL = 0.01  # below it, the fit and the simulator may disagree
_LEVEL_ENOUGH = 1.5  # the busiest core over the mean
_MOST_CACHED_REQUESTS = 1024


class Reordering(NamedTuple):
    order: list[int]
    saved_us: float
    time_us: float  # of the call in that order; 0 where there is no order to choose


class BatchLayout(NamedTuple):
    """All about a batch that its key lengths do not change."""

    dealer: Dealer
    request: Integers  # of each run
    first_token: Integers
    queries: Integers
    rows: Floats  # of each run on each core
    groups: tuple[tuple[Seats, Integers], ...]  # with the run of each position
    has_prefill: bool
    weights: Floats  # of the cores' loads, lightest first, in the call's time


def layout_of(dealer: Dealer, q_lens: tuple[int, ...], kv_lens: Integers) -> BatchLayout | None:
    """Gives None if there is no order to choose. A whole prompt, and so padding, is no decode."""
    keys = kv_lens.tolist()  # NumPy is slower at so few
    path = dealer.path(q_lens, max(keys))
    if path == "cut" or not dealer.page_size:
        return None
    held = tuple(np.flatnonzero(kv_lens <= q_lens).tolist()) if min(keys) <= DECODE_TOKENS else ()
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
    per_run = runs.request, runs.first_token, queries[runs.request], rows
    has_prefill = max(q_lens) > DECODE_TOKENS
    return BatchLayout(dealer, *per_run, tuple(groups), has_prefill, _weights(dealer, 1.0))


def _rates(dealer: Dealer) -> tuple[float, float]:
    core, shared = _RATES[dealer.kv_heads == 1]
    return core, shared * dealer.hbm_tbps / _FITTED_HBM_TBPS


def _weights(dealer: Dealer, memory_share: float) -> Floats:
    """Weighs the cores' loads, lightest first, where that share of them comes from memory."""
    # While so many cores are at work, each takes this long for a key, in units of 1 / (core * all).
    core, shared = _rates(dealer)
    pace = np.maximum(shared, memory_share * core * np.arange(1.0, dealer.cores + 1))
    return np.diff(pace, prepend=0.0)[::-1].copy()


def _with_prefills(layout: BatchLayout, keys: Floats) -> tuple[Floats, Floats]:
    """Gives a row of each run as the keys that a decode reads in its time, and the weights."""
    dealer, rows = layout.dealer, layout.rows.sum(axis=1)
    tokens = np.minimum(layout.queries - layout.first_token, ROW_QUERIES)
    height = tokens * dealer.kv_heads * dealer.group / rows
    key_ns, row_ns = (
        np.interp(height, (0, ROW_QUERIES), ends) for ends in (_PREFILL_KEY_NS, _PREFILL_ROW_NS)
    )
    is_prefill = layout.queries > DECODE_TOKENS
    as_keys = np.round((keys * key_ns + row_ns) / _DECODE_KEY_NS[dealer.kv_heads == 1])
    loads = np.where(is_prefill, as_keys, keys)
    from_memory = np.where(is_prefill, _PREFILL_MEMORY_SHARE * keys, keys)
    return loads, _weights(dealer, float(from_memory @ rows / (loads @ rows)))


@lru_cache(maxsize=64)
def _seats(positions: bytes, rows: bytes) -> Seats:
    """The decodes keep their seats from step to step, while the prefills behind them change."""
    places = np.frombuffer(positions, np.int64)
    return Seats(places, np.frombuffer(rows).reshape(len(places), -1))


def reorder(
    dealer: Dealer, q_lens: tuple[int, ...], kv_lens: Integers, max_swaps: int | None = None
) -> Reordering:
    """Finds a faster order. The given one stands unless the saving is clear."""
    layout = layout_of(dealer, q_lens, kv_lens)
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
    least_share = _LEAST_SHARE_WITH_PREFILL if layout.has_prefill else _LEAST_SHARE_SAVED
    if saved_us < max(_LEAST_SAVED_US, least_share * time_us):
        return Reordering(list(range(len(q_lens))), 0.0, time_us + saved_us)
    return Reordering(batch.order.tolist(), saved_us, time_us)


class _Batch:
    """A batch in its present order."""

    def __init__(self, layout: BatchLayout, kv_lens: Integers) -> None:
        dealer, self.layout = layout.dealer, layout
        core, shared = _rates(dealer)
        self.us_per_cost = 4 * dealer.head_dim / (100 * core * shared)
        self.launch_cost = _LAUNCH_US[dealer.kv_heads == 1] / self.us_per_cost
        keys = kv_lens
        if dealer.window or layout.has_prefill or len(layout.request) < len(kv_lens):
            _, keys = dealer.key_span(layout.first_token, layout.queries, kv_lens[layout.request])
        self.keys: Floats = keys.astype(float)  # of each run
        self.weights = layout.weights
        if layout.has_prefill:
            self.keys, self.weights = _with_prefills(layout, self.keys)
        self.order = np.arange(len(kv_lens))
        self.loads: Floats = self.keys.dot(layout.rows)
        self.cost = self.cost_of(self.loads)

    def cost_of(self, loads: Floats) -> float:
        ascending = loads.copy()
        ascending.sort()
        return float(ascending.dot(self.weights))

    def seat_anew(self, seats: Seats, runs: Integers, *, tops_up: bool) -> None:
        keys = self.keys[runs]
        weights, positions = self.weights, seats.positions
        sources, self.loads, self.cost = seats.best_seating(keys, self.loads, weights, tops_up)
        self.keys[runs], self.order[positions] = keys[sources], self.order[positions][sources]

    def swap_up_to(self, most: int) -> None:
        """Each swap must be worth its cost."""
        least = _LEAST_SHARE_SAVED * (self.cost + self.launch_cost)
        while most and self._swap(self.cost - least, self.weights):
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
