"""Borrowing a tiling from the nearest tuned shapes."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from tilefwk.base.errors import InputError
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.protocols import Modelled
from tilefwk.kinds.template import Template
from tilefwk.plans.kernel import KernelPlan, plan_of
from tilefwk.space import Tiling, as_candidates
from tilefwk.storage.entries import Relative

MOST_RELATIVES = 2000  # of one family that are held in memory; the newest
_RELATIVES_LOOKED_AT = 16
_MOST_OFFERS = 16
# Timing an offer takes the host about 50 us. Where no neighbour saved this much, one is enough.
_SMALL_SAVING_US = 3.0
_LEAST_GAIN = 1.005  # below it, the two forms of the model may disagree on which is faster


class Family:
    """The tuned entries whose tilings mean the same for an op."""

    def __init__(self, relatives: Sequence[Relative], dimensions: int) -> None:
        self.is_whole = len(relatives) < MOST_RELATIVES
        self.hashes = {relative.hash for relative in relatives}
        self._relatives: list[Relative] = []
        self._values: dict[tuple[type, str], dict[str, int]] = {}
        sizes = []
        for relative in relatives:
            with suppress(ValueError, TypeError):  # these columns have no checksum
                size = np.array(json.loads(relative.sizes_json), float).reshape(dimensions)
                if relative.time_us >= 0 and relative.default_us >= 0:
                    sizes.append(size)
                    self._relatives.append(relative)
        self._log_sizes = np.log1p(np.abs(np.reshape(sizes, (len(sizes), dimensions))))

    def nearest(self, sizes: Sequence[float]) -> list[Relative]:
        distances = np.abs(self._log_sizes - np.log1p(sizes)).sum(axis=1)
        order = distances.argsort(kind="stable")[:_RELATIVES_LOOKED_AT]
        return [self._relatives[index] for index in order.tolist()]

    def values(self, template: Template[Any], tiling_json: str) -> dict[str, int]:
        """Decoded once, but for a user's own kernel, whose relatives may have other choices."""
        key = type(template), tiling_json
        if key not in self._values or not template.op.has_model:
            self._values[key] = parameter_values(template, json.loads(tiling_json))
        return self._values[key]


def borrowed_plan(template: Template[Any], key: FunctionKey, family: Family) -> KernelPlan:
    """The best of the neighbours' parameters, planned anew for this shape; else the default."""
    default = template.default_tiling()
    own_hash = key.hash  # if it has a row, that is damaged
    relatives = [each for each in family.nearest(template.op.sizes()) if each.hash != own_hash]
    if not isinstance(template, Modelled):  # nothing ranks the offers: the nearest legal one stands
        offers = _offers(template, family, relatives)
        nearest = next((each for each in offers if not template.violations(each)), None)
        return plan_of(template, key, nearest or default, "neighbor" if nearest else "default")
    winners = [each for each in relatives if each.time_us * _LEAST_GAIN < each.default_us]
    saving_us = max((each.default_us - each.time_us for each in winners), default=0.0)
    worth_timing = 1 if saving_us < _SMALL_SAVING_US else _MOST_OFFERS
    tilings = {default: None}
    for tiling in _offers(template, family, winners):
        tilings[tiling] = None
        if len(tilings) > worth_timing:
            break
    if len(tilings) > 1:
        candidates = as_candidates(tilings)
        candidates = candidates[template.legal(candidates)]
        default_us, *times_us = template.batch_time_us(candidates, template.constants).tolist()
        time_us, best = min(zip(times_us, candidates[1:].tolist(), strict=True), default=_NONE)
        if time_us * _LEAST_GAIN < default_us:
            return plan_of(template, key, tuple(best), "neighbor", default_us - time_us)
    return plan_of(template, key, default, "default")


_NONE: tuple[float, list[int]] = (math.inf, [])


def _offers(
    template: Template[Any], family: Family, relatives: Sequence[Relative]
) -> Iterator[Tiling]:
    """First what the template carries over from each, then each one's parameters as they are."""
    texts = dict.fromkeys(each.tiling_json for each in relatives)
    for take_over, text in product((template.adapt, template.complete), texts):
        with suppress(InputError, ValueError, TypeError, AttributeError):
            yield take_over(family.values(template, text))
