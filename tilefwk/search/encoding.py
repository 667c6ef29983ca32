"""A space as Optuna sees it: a distribution for each parameter, and points as trials' params."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from tilefwk.base.arithmetic import Integers
from tilefwk.search.grid import Grid
from tilefwk.search.legality import Legality
from tilefwk.search.values import ValueSpace, are_numbers
from tilefwk.space import Tiling

# TPE does far better on categories than on ordered numbers, until there are too many to try.
MOST_EVEN_CHOICES, MOST_CHOICES = 32, 256
RANGE_STEPS = 1024  # the most that a user's range of numbers is cut into


class _Categories(CategoricalDistribution):
    """Optuna copies and compares distributions in every trial, which took a third of its time."""

    def __deepcopy__(self, memo: object) -> "_Categories":
        return self

    def __eq__(self, other: object) -> bool:
        return self is other or super().__eq__(other)

    __hash__ = CategoricalDistribution.__hash__


class Encoding:
    """`choices` holds, for each value on the grid's axes, what a trial's params call it."""

    def __init__(
        self,
        legality: Legality,
        grid: Grid,
        distributions: dict[str, BaseDistribution],
        choices: Sequence[Sequence[Any]],
    ) -> None:
        self.legality, self.grid, self.distributions = legality, grid, distributions
        self._choices = [
            dict(zip(axis.tolist(), each, strict=True))
            for each, axis in zip(choices, grid.axes, strict=True)
        ]
        self._values = {
            name: dict(zip(each, axis.tolist(), strict=True))
            for name, each, axis in zip(distributions, choices, grid.axes, strict=True)
        }

    @classmethod
    def of_grid(cls, legality: Legality, grid: Grid) -> "Encoding":
        distributions, choices = zip(*map(_distribution, grid.labels), strict=True)
        names = (parameter.name for parameter in legality.space.parameters)
        return cls(legality, grid, dict(zip(names, distributions, strict=True)), choices)

    @classmethod
    def of_distributions(cls, distributions: dict[str, BaseDistribution]) -> "Encoding":
        space = ValueSpace({name: values_of(each) for name, each in distributions.items()})
        grid = Grid(space)
        return cls(Legality(space), grid, distributions, grid.labels)

    def params(self, point: Integers) -> dict[str, Any]:
        """Return a point of the grid as a trial's params."""
        columns = zip(self.distributions, self._choices, point.tolist(), strict=True)
        return {name: choices[value] for name, choices, value in columns}

    def point(self, params: Mapping[str, Any]) -> Tiling | None:
        """None if a parameter is missing. A number between two values counts as the nearer."""
        point = []
        for name, values in self._values.items():
            if name not in params:
                return None
            if (choice := params[name]) not in values:
                if not are_numbers([choice, *values]):
                    return None
                choice = list(values)[np.abs(np.array(list(values)) - choice).argmin()]
            point.append(values[choice])
        return tuple(point)


def values_of(distribution: BaseDistribution) -> Sequence[Any]:
    if isinstance(distribution, CategoricalDistribution):
        return distribution.choices
    assert isinstance(distribution, IntDistribution | FloatDistribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    values = (np.geomspace if distribution.log else np.linspace)(low, high, RANGE_STEPS + 1)
    if step:
        values = low + step * np.round((values - low) / step)
    as_type = int if isinstance(distribution, IntDistribution) else float
    return [min(max(as_type(value), low), high) for value in np.unique(values).tolist()]


def _distribution(labels: Sequence[Any]) -> tuple[BaseDistribution, Sequence[Any]]:
    choices = [_plain(label, index) for index, label in enumerate(labels)]
    if len(choices) > MOST_EVEN_CHOICES and all(type(choice) is int for choice in choices):
        low, high, step = choices[0], choices[-1], choices[1] - choices[0]
        is_exact = step > 0 and max(-low, high) < 2**53  # Optuna holds numbers as floats
        if is_exact and choices == list(range(low, low + step * len(choices), step)):
            return IntDistribution(low, high, step=step), choices
    if len(choices) > MOST_CHOICES:
        return IntDistribution(0, len(choices) - 1), range(len(choices))
    return _Categories(choices), choices


def _plain(label: object, index: int) -> Any:
    """Optuna's categories are of a few types only."""
    if label is None or type(label) in (bool, int, float, str):
        return label
    if isinstance(label, Real):
        return int(label) if isinstance(label, Integral) else float(label)
    return f"{index}: {label!r}"
