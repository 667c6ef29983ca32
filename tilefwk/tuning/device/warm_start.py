"""A short search around what won at other shapes, and the test of whether that was enough."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.kinds.template import Template
from tilefwk.space import Parameter, Tiling
from tilefwk.tuning.device.other_shapes import OtherShape, always_fails

_FAR = 2.0  # octaves, beyond what the change of size explains
_SMALL_LOSS = 1.03  # a step that lost less is tried again once another parameter has moved
_LEAST_DRIFT = 0.5  # octaves by which the best tiling may move, however near the shapes are
_SURPRISE = 3.0  # times as far behind the best at one shape as at the other
_LEAST_LAG = 0.03  # behind the best; smaller lags say nothing about the lie of the space
_HUMP = 0.1  # steps cannot cross one of this height
_LONGEST_AXIS = 5.0  # octaves, for a parameter whose values have no logarithm


class WarmStart:
    """`run` times a legal tiling and enters it in `times_us`, where None is a failure."""

    def __init__(
        self,
        template: Template[Any],
        shapes: Sequence[OtherShape],
        run: Callable[[Tiling], object],
        times_us: Mapping[Tiling, float | None],
    ) -> None:
        self._template, self._shapes, self._run, self._times_us = template, shapes, run, times_us
        self._grid = TilingGrid(template.parameters)
        self._winners = [shape.winner for shape in shapes if shape.winner]
        # By parameter and value: the time after a step to it, over the time before.
        self._losses: dict[tuple[int, int], float] = {}
        # Those that differ between shapes go first, so that the rest are tried in the right place.
        self._columns = sorted(
            range(len(self._grid.axes)),
            key=lambda at: (-len({each[at] for each in self._winners}), -len(self._grid.axes[at])),
        )

    def search(self) -> None:
        """Tries the winners, steps on from the best of them, and then looks at the far side."""
        if self._winners[1:]:
            offsets = np.array([shape.offset for shape in self._shapes if shape.winner])
            self._time_us(self._grid.along_trend(self._winners, offsets))
        if self._winners:
            self._time_us(self._winners[0])
        self.descend()
        for tiling in self._far_side():
            self._time_us(tiling)
        self.descend()

    def descend(self) -> None:
        """Steps along one parameter at a time, until no step that may pay is left."""
        start = None
        while start != self.best:
            start = self.best
            for column in self._columns:
                self._walk(column)

    def trades(self) -> list[Tiling]:
        """Lists steps along a ridge, which steep parameters make, such as a tile's two sides."""
        grid, best = self._grid, self.best

        def steepness(column: int) -> float:
            losses = (self._losses.get((column, each[column])) for each in grid.steps(best, column))
            return max(filter(None, losses), default=1.0)

        steep = sorted((at for at in self._columns if grid.is_ordered[at]), key=steepness)[-2:]
        found = (each for pair in permutations(steep) for each in grid.trades(best, *pair))
        return [each for each in found if each not in self._times_us and self._may_work(each)]

    def start_afresh(self) -> None:
        """Descends from a new best tiling, about which no earlier step says anything."""
        self._losses.clear()
        self.descend()

    @property
    def is_misled(self) -> bool:
        """Tells whether results carry over badly: to this shape, or to the nearest one."""
        best_us = self._time_us(self.best)
        slowdowns = {each: us and us / best_us for each, us in self._times_us.items()}
        here = OtherShape((0.0,) * len(self._shapes[0].offset), self.best, slowdowns)
        pairs = zip([here, self._shapes[0]], self._shapes, strict=False)
        is_rugged = any(map(self._is_rugged, [here, *self._shapes]))
        return not self._winners or any(self._belies(*pair, is_rugged) for pair in pairs)

    def _belies(self, ours: OtherShape, theirs: OtherShape, is_rugged: bool) -> bool:
        """Tells whether the winner has jumped, or a tiling moved more than a drift explains.

        Steps can be trusted in a smooth space, so there it takes much more to raise a doubt.
        """
        if not ours.winner or not theirs.winner:
            return False
        winners = ours.winner, theirs.winner
        drift = max(_LEAST_DRIFT, math.dist(ours.offset, theirs.offset))
        if self._grid.distance(*winners) > _FAR + drift:
            return True
        for tiling in ours.slowdowns.keys() & theirs.slowdowns.keys():
            lags = [us - 1 for shape in (ours, theirs) if (us := shape.slowdowns[tiling])]
            distance = min(self._grid.distance(tiling, each) for each in winners)
            if lags and distance >= _FAR and max(lags) > _SURPRISE * max(min(lags), _LEAST_LAG):
                return True
            # In a bowl, the lag grows with the square of the distance from its bottom.
            growth = (1 + drift / distance) ** 2 if is_rugged and distance else math.inf
            if lags and max(lags) > growth * max(min(lags), _LEAST_LAG) + _HUMP:
                return True
        return False

    def _is_rugged(self, shape: OtherShape) -> bool:
        """Tells whether some tiling is clearly slower than those on both sides of it."""
        lines = defaultdict(list)
        for tiling, slowdown in sorted(shape.slowdowns.items()):
            for at in range(len(tiling)):
                if slowdown and self._grid.is_ordered[at]:
                    lines[at, tiling[:at], tiling[at + 1 :]].append(slowdown)
        return any(
            line[at] > (1 + _HUMP) * max(min(line[:at]), min(line[at + 1 :]))
            for line in lines.values()
            for at in range(1, len(line) - 1)
        )

    @property
    def best(self) -> Tiling:
        return min(self._times_us, key=lambda each: self._times_us[each] or math.inf)

    def _time_us(self, tiling: Tiling) -> float:
        if tiling not in self._times_us and self._may_work(tiling):
            self._run(tiling)
        return self._times_us.get(tiling) or math.inf

    def _may_work(self, tiling: Tiling) -> bool:
        return not always_fails(tiling, self._shapes) and not self._template.violations(tiling)

    def _walk(self, column: int) -> None:
        """Steps along one parameter for as long as that pays, the likelier way first."""
        start = self.best
        for step in sorted(self._grid.steps(start, column), key=lambda t: self._slowdown(t) or 1):
            if self._losses.get((column, step[column]), 1.0) > _SMALL_LOSS:
                continue
            time_us = self._time_us(step)
            if time_us == math.inf:
                time_us = self._past_limit(step, column)
            self._losses[column, step[column]] = time_us / self._time_us(start)
            if time_us < self._time_us(start) and self._grid.is_ordered[column]:
                self._losses[column, start[column]] = self._time_us(start) / time_us
                self._walk(column)
                return

    def _past_limit(self, step: Tiling, column: int) -> float:
        """Times an illegal or failing step again, with another parameter giving way."""
        others = (at for at in self._columns if at != column)
        around = [each for at in others for each in self._grid.steps(step, at)]
        if not self._template.violations(step):  # only runs can tell; most limits are of size
            around = [each for each in around if each < step]
        times_us = map(self._time_us, sorted(around, key=lambda t: self._slowdown(t) or math.inf))
        return next((each for each in times_us if each < math.inf), math.inf)

    def _far_side(self) -> Iterator[Tiling]:
        """Yields the best that other shapes found far away, then the farthest from all tried."""
        distance = self._grid.distance
        known = [each for shape in self._shapes for each in shape.slowdowns if self._slowdown(each)]
        untried = [each for each in known if each not in self._times_us]
        if far := [each for each in untried if distance(each, self.best) > 1.5 * _FAR]:
            yield min(far, key=lambda each: self._slowdown(each) or math.inf)
        if untried:
            yield max(untried, key=lambda each: min(distance(each, at) for at in self._times_us))

    def _slowdown(self, tiling: Tiling) -> float | None:
        """Returns its time over the best, at the nearest shape that ran it."""
        return next((s.slowdowns[tiling] for s in self._shapes if tiling in s.slowdowns), None)


class TilingGrid:
    """Steps and distances in octaves, since doubling a tile matters about as much at any size."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.axes = [each.values for each in parameters]
        self.is_ordered = [not any(isinstance(v, str) for v in each.labels) for each in parameters]
        self._places = list(map(_places, parameters))

    def steps(self, start: Tiling, column: int) -> list[Tiling]:
        """Lists the next value up and the next down; for a choice by name, every other one."""
        axis, value = self.axes[column], start[column]
        above, below = [v for v in axis if v > value], [v for v in axis if v < value]
        values = above[:1] + below[-1:] if self.is_ordered[column] else above + below
        return [(*start[:column], each, *start[column + 1 :]) for each in values]

    def trades(self, start: Tiling, up: int, down: int) -> list[Tiling]:
        """Lists a step up in one parameter with a step down in another; none at an end."""
        raised = (each for each in self.steps(start, up) if each[up] > start[up])
        return [each for at in raised for each in self.steps(at, down) if each[down] < start[down]]

    def distance(self, ours: Tiling, theirs: Tiling) -> float:
        gaps = self._place(ours) - self._place(theirs)
        return float(np.linalg.norm(np.where(self.is_ordered, gaps, gaps != 0)))

    def along_trend(self, tilings: Sequence[Tiling], offsets: Floats) -> Tiling:
        """Fits a line through these tilings, one at each offset, and returns its tiling at 0."""
        places = np.array(list(map(self._place, tilings)))
        centre, middle = offsets.mean(axis=0), places.mean(axis=0)
        slopes = np.linalg.lstsq(offsets - centre, places - middle, rcond=0.1)[0]
        wanted = np.where(self.is_ordered, middle - centre @ slopes, places[0])
        columns = zip(self.axes, self._places, wanted, strict=True)
        return tuple(axis[np.abs(each - place).argmin()] for axis, each, place in columns)

    def _place(self, tiling: Tiling) -> Floats:
        columns = zip(tiling, self.axes, self._places, strict=True)
        return np.array([np.interp(value, axis, places) for value, axis, places in columns])


def _places(parameter: Parameter) -> Floats:
    values = parameter.labels or parameter.values
    if all(not isinstance(each, str) and each > 0 for each in values):
        return np.asarray(np.log2(np.array(values, float)))
    return np.linspace(0, min(len(values) - 1, _LONGEST_AXIS), len(values))
