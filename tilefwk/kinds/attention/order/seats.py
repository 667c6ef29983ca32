"""Proposes which decode takes which position. A position always owns the same cores: its seat."""

from functools import cached_property

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers, ceil_div
from tilefwk.kinds.attention.order.seating import best_seating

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
    """To add before a maximum, which then passes over the others."""
    return np.where(holds, 0.0, -np.inf)
