"""Proposes which decode takes which position. A position always owns the same cores: its seat.

`Seats` offers one swap, or a whole new seating. Python runs the seating's loops on lists, and numba
on arrays. Lengths and loads are whole numbers held in floats, so both forms find the same one.
A seating gives each position an index into the ascending lengths.
"""

from heapq import heapify, heappop, heapreplace

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, ceil_div
from tilefwk.base.caching import cached_property
from tilefwk.split import Loop
from tilefwk.split.geometry import Words
from tilefwk.split.loops import zeros

# A seat's words: where its positions lie in `members`, and in `cores` those that it loads more
# than the least; the most rows by which it does; and the seat that `topped_up` fills in this turn.
FIRST_MEMBER, END_MEMBER, FIRST_CORE, END_CORE, HEIGHT, FILLED = range(6)
SEAT_WORDS = 6
_MOST_PAIRS = 2048  # that one swap is chosen among


class Seats:
    """The positions of the decodes of one query length, and the rows of each on each core."""

    def __init__(self, positions: Integers, rows: Floats) -> None:
        self.positions, self.rows = positions, rows
        numbers: dict[bytes, int] = {}
        self._seat_of = np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows])
        self._members = [np.flatnonzero(self._seat_of == at).tolist() for at in numbers.values()]
        self._seats = rows[[members[0] for members in self._members]] - rows.min()
        self._moves: dict[int, tuple[Integers, Integers, Floats, Floats, Floats]] = {}

    @cached_property
    def _words(self) -> tuple[Integers, Integers, Integers, Floats, bool]:
        """The seats as `best_seating` takes them."""
        is_loaded, heights = self._seats > 0, self._seats.max(axis=1)
        sizes, widths = np.bincount(self._seat_of), is_loaded.sum(axis=1)
        members, cores = sizes.cumsum(), widths.cumsum()
        filled = np.lexsort((-sizes, heights))
        words = np.column_stack([members - sizes, members, cores - widths, cores, heights, filled])
        return (
            words.astype(np.int64).ravel(),
            np.concatenate(self._members),
            is_loaded.nonzero()[1].copy(),
            (self._seats + self.rows.min()).ravel(),
            bool(is_loaded.sum(axis=0).max() > 1),
        )

    def best_seating(
        self, keys: Floats, loads: Floats, weights: Floats, tops_up: bool
    ) -> tuple[Integers, Floats, float]:
        """Whose request each position takes, and the loads and cost that this leaves."""
        batch = keys, keys.argsort(kind="stable"), loads, weights
        sources, loads, cost = best_seating(len(keys), *self._words, *batch, tops_up)
        return np.asarray(sources), np.asarray(loads), cost

    def best_swap(
        self, keys: Floats, loads: Floats, weights: Floats | None
    ) -> tuple[int, int] | None:
        """A position on the busiest core and another, by a bound on the cost after their swap.

        The cost is the loads, lightest first, times `weights`. All but the busiest core are taken
        to keep their ranks. Without weights, the swap levels its two seats as far as it can.
        """
        by_load = loads.argsort(kind="stable")
        busiest = int(by_load[-1])
        if busiest not in self._moves:
            self._moves[busiest] = self._moves_from(busiest)
        ones, source, change, masks, most = self._moves[busiest]
        if not len(ones):
            return None
        if (step := ceil_div(len(ones) * len(keys), _MOST_PAIRS)) > 1:
            spread = keys[ones].argsort(kind="stable")[::-step]
            ones, source = ones[spread], source[spread]
        light = np.zeros(len(loads))
        if weights is not None:
            light[by_load[:-1]] = weights[:-1] / weights[-1]
        figures = np.concatenate([(loads + masks).max(-1), most, [change @ light]])
        relieved, alone, burdened, off, on, slope = figures[..., self._seat_of][:, source]
        moved = np.maximum(keys[ones, None] - keys, 0)
        peak = np.maximum(relieved - off * moved, burdened + on * moved)
        if weights is None:
            bound = np.where(off > 0, peak, np.inf)
        else:
            bound = np.maximum(peak, alone) + slope * moved
        one, other = divmod(int(bound.argmin()), len(keys))
        return (int(ones[one]), other) if moved[one, other] else None

    def _moves_from(self, core: int) -> tuple[Integers, Integers, Floats, Floats, Floats]:
        """The positions on a core, and each one's seat among theirs. Then, for a key that goes
        from such a seat to any seat: each core's change of rows; masks of the cores that it
        relieves, leaves alone and burdens; and the most rows that it takes off and puts on."""
        ones = self._seats[self._seat_of, core].nonzero()[0]
        sources, source = np.unique(self._seat_of[ones], return_inverse=True)
        change = self._seats - self._seats[sources, None]
        masks = _mask(np.stack([change < 0, change == 0, change > 0]))
        return ones, source, change, masks, np.stack([-change.min(-1), change.max(-1)])


def _mask(holds: np.ndarray) -> Floats:
    """Return a term to add before a maximum, which then passes over what does not hold."""
    return np.where(holds, 0.0, -np.inf)


def _best_seating(
    seats: Words,
    members: Words,
    cores: Words,
    rows: Words,
    overlap: bool,
    keys: Words,
    ranked: Words,
    loads: Words,
    weights: Words,
    tops_up: bool,
) -> tuple[Words, Words, float]:
    """Return whose request each position takes, the cores' loads, and their cost.

    `rows` has each seat's rows on each core, and `overlap` says whether seats share cores.
    `ranked` lists the positions by their `keys`.
    """
    lengths, given = [keys[position] for position in ranked], zeros(len(keys))
    for rank in range(len(keys)):
        given[ranked[rank]] = rank
    fixed = with_seated(loads, -1.0, seats, members, rows, lengths, given)
    starts = [top_load(seats, at, cores, fixed) for at in range(0, len(seats), SEAT_WORDS)]
    tops = starts.copy()
    offers = [balanced(seats, members, cores, lengths, tops, fixed[:0])]
    if tops_up:
        offers.append(topped_up(seats, members, lengths, starts, max(tops)))
    if overlap:
        offers.append(balanced(seats, members, cores, lengths, starts, fixed.copy()))
    best, cost = given, cost_of(loads, weights)
    for seating in offers:
        offered = with_seated(fixed, 1.0, seats, members, rows, lengths, seating)
        offered_cost = cost_of(offered, weights)
        if offered_cost < cost:
            best, loads, cost = seating, offered, offered_cost
    for position in range(len(keys)):
        best[position] = ranked[best[position]]
    return best, loads, cost


def cost_of(loads: Words, weights: Words) -> float:
    """The loads, lightest first, times the weights. numba takes seconds to compile a `sort`."""
    ascending, cost = loads.copy(), 0.0
    for core in range(1, len(loads)):
        at = core
        while at > 0 and ascending[at - 1] > loads[core]:
            ascending[at], at = ascending[at - 1], at - 1
        ascending[at] = loads[core]
    for core in range(len(loads)):
        cost += ascending[core] * weights[core]
    return cost


def with_seated(
    loads: Words,
    sign: float,
    seats: Words,
    members: Words,
    rows: Words,
    lengths: list[float],
    seating: Words,
) -> Words:
    """The loads with this seating's keys added, or taken off."""
    loads = loads.copy()
    for seat in range(len(seats) // SEAT_WORDS):
        at, keys = seat * SEAT_WORDS, 0.0
        for member in range(seats[at + FIRST_MEMBER], seats[at + END_MEMBER]):
            keys += sign * lengths[seating[members[member]]]
        for core in range(len(loads)):
            loads[core] += keys * rows[seat * len(loads) + core]
    return loads


def top_load(seats: Words, at: int, cores: Words, loads: Words) -> float:
    top = 0.0
    for index in range(seats[at + FIRST_CORE], seats[at + END_CORE]):
        top = max(top, loads[cores[index]])
    return top


def balanced(
    seats: Words,
    members: Words,
    cores: Words,
    lengths: list[float],
    tops: list[float],
    loads: Words,
) -> Words:
    """Longest first, each to the free seat whose load in `tops` is least, adding to that.

    Given the cores' `loads`, a seat also counts what the seats that overlap it have taken.
    Seats that spread a request over more cores, as the packed path's tail does, fill first.
    """
    heap = [
        (seats[at + HEIGHT], tops[at // SEAT_WORDS], size(seats, at), at)
        for at in range(0, len(seats), SEAT_WORDS)
    ]
    heapify(heap)
    seating, taken, rank = zeros(len(lengths)), zeros(len(tops)), len(lengths) - 1
    while heap:
        height, top, count, at = heap[0]
        seat, added = at // SEAT_WORDS, height * lengths[rank]
        if len(loads):
            now = top_load(seats, at, cores, loads)
            if now > top:
                heapreplace(heap, (height, now, count, at))
                continue
            for index in range(seats[at + FIRST_CORE], seats[at + END_CORE]):
                loads[cores[index]] += added
        seating[members[seats[at + FIRST_MEMBER] + taken[seat]]], rank = rank, rank - 1
        taken[seat] += 1
        if taken[seat] < count:
            heapreplace(heap, (height, top + added, count, at))
        else:
            tops[seat] = top + added
            heappop(heap)
    return seating


def topped_up(
    seats: Words, members: Words, lengths: list[float], starts: list[float], ceiling: float
) -> Words:
    """Fill seat after seat up to the ceiling, the largest first, which leaves the last light.

    A core that ends early leaves its share of the memory's bandwidth to the others.
    """
    seating, left = zeros(len(lengths)), list(range(len(lengths)))
    for turn in range(0, len(seats), SEAT_WORDS):
        seat = seats[turn + FILLED]
        at = seat * SEAT_WORDS
        unfilled = size(seats, at)  # the shortest requests are held back for these
        room = (ceiling - starts[seat]) // max(seats[at + HEIGHT], 1)
        for index in range(unfilled):
            room -= lengths[left[index]]
        for member in range(seats[at + FIRST_MEMBER], seats[at + END_MEMBER]):
            unfilled -= 1
            room += lengths[left[unfilled]]
            fitting, beyond = unfilled, len(left)
            while beyond - fitting > 1:
                middle = (fitting + beyond) >> 1
                if lengths[left[middle]] <= room:
                    fitting = middle
                else:
                    beyond = middle
            seating[members[member]] = rank = left.pop(fitting)
            room -= lengths[rank]
    return seating


def size(seats: Words, at: int) -> int:
    return int(seats[at + END_MEMBER] - seats[at + FIRST_MEMBER])


_HELPERS = (cost_of, with_seated, top_load, balanced, topped_up, size)
best_seating = Loop(_best_seating, _HELPERS)
