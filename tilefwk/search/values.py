"""A space given as lists of values and Python constraints, searched by the values' indices."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_PARAMETER_VALUES
from tilefwk.space import Candidates, Check, Parameter, Space, Tiling

Point: TypeAlias = dict[str, Any]
Constraint: TypeAlias = Callable[[Point], object]
Constraints: TypeAlias = Iterable[Constraint] | Mapping[str, Constraint]


class ValueSpace(Space):
    """Values may be of any hashable type. Numbers are put in order first."""

    def __init__(
        self, values: Mapping[str, Sequence[Hashable]], constraints: Constraints = ()
    ) -> None:
        if not isinstance(values, Mapping) or not values:
            raise InputError("no parameters", "map each name to a list of its values", "values")
        self._values = {name: _distinct(name, choices) for name, choices in values.items()}
        self._indices = {
            name: {value: index for index, value in enumerate(choices)}
            for name, choices in self._values.items()
        }
        self._parameters = tuple(
            Parameter(name, tuple(range(len(choices))), tuple(choices))
            for name, choices in self._values.items()
        )
        self._constraints = _named(constraints)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self._parameters

    def checks(self, candidates: Candidates) -> Iterator[Check]:
        points = self._points(candidates) if self._constraints else []
        for name, holds in self._constraints.items():
            broken = np.array([not _is_true(holds, point) for point in points], np.int64)
            yield Check(name, broken, 0, "does not hold")

    def locate(self, point: Mapping[str, Any]) -> Tiling | None:
        """The indices of a point's values; None if it is not of this space."""
        if not isinstance(point, Mapping):
            raise InputError(f"{point!r} is not a point", "map each parameter to a value")
        is_hashable = all(isinstance(value, Hashable) for value in point.values())
        if point.keys() != self._indices.keys() or not is_hashable:
            return None
        found = tuple(indices.get(point[name], -1) for name, indices in self._indices.items())
        return None if -1 in found else found

    def _points(self, rows: Candidates) -> list[Point]:
        columns = [
            [choices[index] for index in indices]
            for choices, indices in zip(self._values.values(), rows.T.tolist(), strict=True)
        ]
        return [dict(zip(self._values, row, strict=True)) for row in zip(*columns, strict=True)]


def are_numbers(values: Iterable[object]) -> bool:
    return all(issubclass(each, Real) for each in set(map(type, values)))


def _distinct(name: str, choices: Sequence[Hashable]) -> list[Any]:
    place = f"values, {name}"
    if isinstance(choices, str | set | frozenset):  # a set's order differs between processes
        raise InputError(f"a {type(choices).__name__} is not a list of values", place=place)
    try:
        distinct: list[Any] = list(dict.fromkeys(islice(choices, MAX_PARAMETER_VALUES + 1)))
    except TypeError as error:
        raise InputError(str(error), "give a list of hashable values", place) from error
    if len(distinct) > MAX_PARAMETER_VALUES:
        raise InputError(f"more than {MAX_PARAMETER_VALUES:,} values", "use a coarser step", place)
    if not distinct:
        raise InputError("no values", "give at least one", place)
    return sorted(distinct) if are_numbers(distinct) else distinct


def _named(constraints: Constraints) -> dict[str, Constraint]:
    if isinstance(constraints, Mapping):
        named = dict(constraints)
    else:
        named = {f"constraint {number}": rule for number, rule in enumerate(constraints, 1)}
    for name, rule in named.items():
        if not callable(rule):
            raise InputError(f"{rule!r} is not callable", "give a function of a point", name)
    return named


def _is_true(constraint: Constraint, point: Point) -> bool:
    try:
        return bool(constraint(point))
    except ZeroDivisionError:  # as in `n % tile == 0`, where another constraint rules out 0
        return False
