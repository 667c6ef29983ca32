"""Steps and distances among the tilings of a space that has no model."""

from collections.abc import Sequence

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.space import Parameter, Tiling

_LONGEST_AXIS = 5.0  # octaves, for a parameter whose values have no logarithm


class TilingGrid:
    """Places are in octaves, since doubling a tile matters about as much at any size."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.axes = [each.values for each in parameters]
        self.is_ordered = [not any(isinstance(v, str) for v in each.labels) for each in parameters]
        self._places = list(map(_places, parameters))

    def steps(self, start: Tiling, column: int) -> list[Tiling]:
        """To the next value up and the next down; for a choice by name, to every other one."""
        axis, value = self.axes[column], start[column]
        above, below = [v for v in axis if v > value], [v for v in axis if v < value]
        values = above[:1] + below[-1:] if self.is_ordered[column] else above + below
        return [(*start[:column], each, *start[column + 1 :]) for each in values]

    def trades(self, start: Tiling, up: int, down: int) -> list[Tiling]:
        """One step up in one parameter, for one step down in another; none at an end."""
        raised = (each for each in self.steps(start, up) if each[up] > start[up])
        return [each for at in raised for each in self.steps(at, down) if each[down] < start[down]]

    def distance(self, ours: Tiling, theirs: Tiling) -> float:
        gaps = self._place(ours) - self._place(theirs)
        return float(np.linalg.norm(np.where(self.is_ordered, gaps, gaps != 0)))

    def along_trend(self, tilings: Sequence[Tiling], offsets: Floats) -> Tiling:
        """Where a straight line through these tilings, one at each row of offsets, is at 0."""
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
