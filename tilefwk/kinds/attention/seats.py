"""Proposes which decode takes which position. A position always owns the same cores: its seat."""

from bisect import bisect_right
from functools import cached_property
from heapq import heapify, heappop, heapreplace

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, ceil_div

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
    def _blocks(self) -> tuple[Floats, list[list[int]], list[float]]:
        """Cores that every seat loads alike, as masks; each seat's blocks; its rows on each."""
        columns, block_of = np.unique(self._seats, axis=1, return_inverse=True)
        masks = _mask(block_of.ravel() == np.c_[: columns.shape[1]])
        return masks, [np.flatnonzero(row).tolist() for row in columns], columns.max(1).tolist()

    def proposals(self, lengths: list[float], fixed: Floats, tops_up: bool) -> list[list[int]]:
        """Seatings, each as a position's index into the ascending `lengths`."""
        masks, blocks, _ = self._blocks
        loads = (fixed + masks).max(axis=1).tolist()
        tops = [max([loads[at] for at in own], default=0.0) for own in blocks]
        starts = tops.copy()
        proposals = [self._balanced(lengths, tops)]
        if tops_up:
            proposals.append(self._topped_up(lengths, starts, max(tops)))
        if sum(map(len, blocks)) > len(loads):
            proposals.append(self._balanced(lengths, starts, loads))
        return proposals

    def _balanced(
        self, lengths: list[float], tops: list[float], loads: list[float] | None = None
    ) -> list[int]:
        """Longest first, each to the free seat whose load in `tops` is least, adding to that.

        Given the blocks' `loads`, a seat also counts what the seats that overlap it have taken.
        Seats that spread a request over more cores, as the packed path's tail does, fill first.
        """
        _, blocks, heights = self._blocks
        free = [members[::-1] for members in self._members]
        heap = list(zip(heights, tops, map(len, free), range(len(free)), strict=True))
        heapify(heap)
        ranks, rank = [0] * len(lengths), len(lengths) - 1
        while heap:
            height, top, size, seat = heap[0]
            added = height * lengths[rank]
            if loads:
                if (now := max([loads[at] for at in blocks[seat]], default=top)) > top:
                    heapreplace(heap, (height, now, size, seat))
                    continue
                for at in blocks[seat]:
                    loads[at] += added
            ranks[free[seat].pop()], rank = rank, rank - 1
            if free[seat]:
                heapreplace(heap, (height, top + added, size, seat))
            else:
                tops[seat] = top + added
                heappop(heap)
        return ranks

    def _topped_up(self, lengths: list[float], starts: list[float], ceiling: float) -> list[int]:
        """Fill seat after seat up to the ceiling, the largest first, which leaves the last light.

        A core that ends early leaves its share of the memory's bandwidth to the others.
        """
        heights, seats = self._blocks[2], self._members
        ranks, left, their_ranks = [0] * len(lengths), lengths.copy(), list(range(len(lengths)))
        for seat in sorted(range(len(seats)), key=lambda at: (heights[at], -len(seats[at]))):
            unfilled = len(seats[seat])  # the shortest requests are held back for these
            room = (ceiling - starts[seat]) / (heights[seat] or 1.0) - sum(left[:unfilled])
            for position in seats[seat]:
                unfilled -= 1
                room += left[unfilled]
                index = bisect_right(left, room, unfilled + 1) - 1
                ranks[position] = their_ranks.pop(index)
                room -= left.pop(index)
        return ranks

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
    """To add before a maximum, which then passes over the others."""
    return np.where(holds, 0.0, -np.inf)
