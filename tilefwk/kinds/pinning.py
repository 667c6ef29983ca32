"""From tilings as people write them to legal tilings."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np

from tilefwk.base.errors import InputError, suggest
from tilefwk.kinds.template import Template
from tilefwk.space import Space, Tiling, TilingFields, as_candidates, as_tiling

_LARGEST_VALUE = 2**31 - 1  # tiling structs hold 32-bit words
DEFAULT_PIN: dict[str, int | str] = {"keep": "default"}


def parameter_values(space: Space, fields: Mapping[str, int | str]) -> dict[str, int]:
    """Check the names, and turn each label into its value."""
    if fields == DEFAULT_PIN:
        return {}
    labels_by_name, values = space.labels, {}
    for spelling, value in space.spelled_out(fields).items():
        name = spelling if spelling in labels_by_name else _meant(spelling, labels_by_name)
        if name in values:
            raise InputError(f"{name} is given twice", "remove one", _place(spelling))
        if labels := labels_by_name[name]:
            if value not in labels:
                fix = suggest(str(value), map(str, labels))
                raise InputError(f"unknown choice {value!r}", fix, _place(spelling))
            values[name] = labels.index(value)
        elif isinstance(value, int) and 0 <= value <= _LARGEST_VALUE:
            values[name] = value
        else:
            fix = f"give a whole number up to {_LARGEST_VALUE}"
            raise InputError(f"{value!r} is not valid", fix, _place(spelling))
    return values


def tiling_of(template: Template[Any], fields: TilingFields) -> Tiling | None:
    """A stored tiling, if it is a legal one of this template."""
    with suppress(InputError, KeyError):
        values = parameter_values(template, fields)
        tiling = tuple(values[name] for name in template.labels)
        if len(values) == len(tiling) and not template.violations(tiling):
            return tiling
    return None


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """What all spellings of one parameter have in common."""
    word = name.replace("_", "").lower()
    return "cores" if word in ("blockdim", "usedcorenum", "corenum") else word


def _meant(spelling: str, names: Collection[str]) -> str:
    """The parameter that the vendor's structs, or another op kind, spell in this way."""
    matches = [name for name in names if plain_name(name) == plain_name(spelling)]
    if len(matches) != 1:
        raise InputError("unknown tiling parameter", suggest(spelling, names), _place(spelling))
    return matches[0]


def _place(spelling: str) -> str:
    return f"tiling.{spelling[:60]}"


def pinned_tiling(template: Template[Any], fields: Mapping[str, int | str]) -> Tiling:
    """The pinned fields with the rest filled in. An illegal pin names its constraints."""
    if fields == DEFAULT_PIN:
        return template.default_tiling()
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
    movable = [index for index, each in enumerate(parameters) if each.values != (tiling[index],)]
    for count in (1, 2):
        for changed in combinations(movable, count):
            grids = np.meshgrid(*(parameters[index].values for index in changed))
            block = np.tile(as_candidates([tiling]), (grids[0].size, 1))
            block[:, changed] = np.stack([grid.ravel() for grid in grids], axis=1)
            blocks.append(block)
    nearby = np.concatenate(blocks)
    nearby = nearby[template.legal(nearby)]
    distance = np.abs(np.log1p(nearby) - np.log1p(tiling)).sum(axis=1)
    in_order = (as_tiling(nearby[index]) for index in np.argsort(distance, kind="stable"))
    return next(candidate for candidate in in_order if not template.violations(candidate))
