"""From tilings as people write them to legal tilings."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np

from tilefwk.errors import InputError, suggest
from tilefwk.ops.template import Template
from tilefwk.space import Space, Tiling, as_candidates, as_tiling

_LARGEST_VALUE = 2**31 - 1  # tiling structs hold 32-bit words


def parameter_values(space: Space, fields: Mapping[str, int | str]) -> dict[str, int]:
    """Check the names, and turn each label into its value."""
    parameters = {parameter.name: parameter for parameter in space.parameters}
    values = {}
    for name, value in fields.items():
        place = f"tiling.{name[:60]}"
        if name not in parameters:
            raise InputError("unknown tiling parameter", suggest(name, parameters), place)
        if labels := parameters[name].labels:
            if value not in labels:
                fix = suggest(str(value), map(str, labels))
                raise InputError(f"unknown choice {value!r}", fix, place)
            values[name] = labels.index(value)
        elif isinstance(value, int) and 0 <= value <= _LARGEST_VALUE:
            values[name] = value
        else:
            fix = f"give a whole number up to {_LARGEST_VALUE}"
            raise InputError(f"{value!r} is not valid", fix, place)
    return values


def pinned_tiling(template: Template[Any], fields: Mapping[str, int | str]) -> Tiling:
    """The pinned fields with the rest filled in. An illegal pin names its constraints."""
    tiling = template.complete(parameter_values(template, fields))
    if violations := template.violations(tiling):
        nearest = template.describe(nearest_legal(template, tiling))
        shown = ", ".join(f"{name}: {value}" for name, value in nearest.items())
        problem = f"the pinned tiling is illegal ({'; '.join(map(str, violations))})"
        raise InputError(problem, f"the nearest legal one is {{{shown}}}", "tiling")
    return tiling


def nearest_legal(template: Template[Any], tiling: Tiling) -> Tiling:
    """The closest by ratio among the default and the legal changes of one or two parameters."""
    parameters = template.parameters
    blocks = [as_candidates([template.default_tiling()])]
    for count in (1, 2):
        for changed in combinations(range(len(parameters)), count):
            grids = np.meshgrid(*(parameters[index].values for index in changed))
            block = np.tile(as_candidates([tiling]), (grids[0].size, 1))
            block[:, changed] = np.stack([grid.ravel() for grid in grids], axis=1)
            blocks.append(block[template.legal(block)])
    nearby = np.concatenate(blocks)
    distance = np.abs(np.log1p(nearby) - np.log1p(tiling)).sum(axis=1)
    in_order = (as_tiling(nearby[index]) for index in np.argsort(distance, kind="stable"))
    return next(candidate for candidate in in_order if not template.violations(candidate))
