"""Borrowing a tiling from the nearest tuned shapes."""

import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from operator import sub
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilefwk.base.arithmetic import Floats
from tilefwk.base.errors import InputError
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.protocols import Modelled
from tilefwk.kinds.template import Template
from tilefwk.serving.plans.deferred import DeferredPlan
from tilefwk.serving.plans.kernel import KernelPlan, plan_of
from tilefwk.space import Tiling, as_candidates

MOST_RELATIVES = 2000  # of one family that are held in memory; the newest
_RELATIVES_LOOKED_AT = 16
_SORTED_WHOLE = 128
_MOST_OFFERS = 16
# Timing an offer takes the host about 50 us. Where no neighbour saved this much, one is enough.
_SMALL_SAVING_US = 3.0
_LIKE_SIZES = 1.0  # the sum of their logarithms' differences
_LEAST_GAIN = 1.005  # below it, the two forms of the model may disagree on which is faster
_UNUSABLE = InputError, ValueError, TypeError, AttributeError  # what a damaged tiling may raise

# Its hash, tiling as JSON, time_us and default_us. The garbage collector passes over such tuples.
Relative: TypeAlias = tuple[str, str, float, float]


class Agreement(NamedTuple):
    """A place among the shapes, around which all that are near enough won with a few tilings."""

    log_sizes: list[float]
    reach: float  # no shape within this distance has another tiling among its nearest
    tilings_json: set[str]
    saved_us: float  # the least of any relative that such a shape has among its nearest

    def reaches(self, sizes: Sequence[float]) -> bool:
        differences = map(sub, map(math.log1p, sizes), self.log_sizes)
        return bool(sum(map(abs, differences)) < self.reach)


class Family:
    """The tuned entries whose tilings mean the same for an op."""

    def __init__(self, rows: Sequence[Sequence[str]], dimensions: int) -> None:
        """Build it from the rows of `read_family`."""
        self.dimensions = dimensions
        self._relatives: list[Relative] = []
        self._values: dict[tuple[type, str], dict[str, int]] = {}
        sizes = []
        for row in rows:
            with suppress(ValueError):  # these columns have no checksum
                function_hash, sizes_json, tiling_json, time_text, default_text = row
                size = [float(each) for each in sizes_json.strip("[]").split(",") if each]
                time_us, default_us = float(time_text), float(default_text)
                if len(size) == dimensions and time_us >= 0 and default_us >= 0:
                    sizes += size
                    tiling_json = sys.intern(tiling_json)
                    self._relatives.append((function_hash, tiling_json, time_us, default_us))
        by_relative = np.abs(np.reshape(sizes, (len(self), dimensions)))
        self._log_sizes = np.ascontiguousarray(np.nan_to_num(np.log1p(by_relative), nan=np.inf).T)
        self._wins = np.array([_is_winner(each) * hash(each[1]) for each in self._relatives])
        self._savings_us = np.array([each[3] - each[2] for each in self._relatives])
        self.has_winners = any(map(_is_winner, self._relatives))
        self.agreement: Agreement | None = None  # the last one: a server's batches drift slowly

    def __len__(self) -> int:
        return len(self._relatives)

    def nearest(self, sizes: Sequence[float]) -> tuple[list[Relative], float]:
        """Gives the nearest relatives, and the last one's distance. Newer ones win ties."""
        distances = self._distances(sizes)
        if len(distances) <= _SORTED_WHOLE:
            order = distances.argsort(kind="stable")
        else:
            farthest = np.partition(distances, _RELATIVES_LOOKED_AT)[_RELATIVES_LOOKED_AT]
            (near,) = (distances <= farthest).nonzero()
            order = near[distances[near].argsort(kind="stable")]
        chosen = order[:_RELATIVES_LOOKED_AT].tolist()
        return [self._relatives[index] for index in chosen], distances[chosen[-1]]

    def note_agreement(self, sizes: Sequence[float], distance: float, texts: set[str]) -> None:
        """Remember that the nearest relatives, up to this distance, won with these tilings."""
        distances = self._distances(sizes)
        dissents = np.logical_and.reduce([self._wins != hash(each) for each in texts])
        first_dissent = distances[dissents].min(initial=math.inf)
        reach = float(min((first_dissent - distance) / 2, _LIKE_SIZES - distance))
        in_sight = (distances <= distance + 2 * reach) & ~dissents
        saved_us = float(self._savings_us[in_sight].min(initial=math.inf))
        self.agreement = Agreement(list(map(math.log1p, sizes)), reach, texts, saved_us)

    def _distances(self, sizes: Sequence[float]) -> Floats:
        differences = self._log_sizes - np.log1p(sizes)[:, None]
        distances: Floats = np.add.reduce(np.abs(differences, out=differences))
        return distances

    def values(self, template: Template[Any], tiling_json: str) -> dict[str, int]:
        """Decoded once, but for a user's own kernel, whose relatives may have other choices."""
        key = type(template), tiling_json
        if key not in self._values or not template.op.has_model:
            self._values[key] = parameter_values(template, json.loads(tiling_json))
        return self._values[key]


def borrowed_plan(template: Template[Any], key: FunctionKey, family: Family) -> KernelPlan:
    """The best of the neighbours' parameters, planned anew for this shape; else the default."""
    last = family.agreement
    is_near = last and last.reaches(template.op.sizes())
    if last and is_near and (agreed := _agreed_offer(template, family, last.tilings_json)):
        return DeferredPlan(template, key, agreed, last.saved_us)
    default = template.default_tiling()
    is_modelled = isinstance(template, Modelled)
    if not (family.has_winners if is_modelled else len(family)):
        return DeferredPlan(template, key, default)
    own_hash = key.hash  # if it has a row, that is damaged
    nearby, distance = family.nearest(sizes := template.op.sizes())
    relatives = [each for each in nearby if each[0] != own_hash]
    if not isinstance(template, Modelled):  # nothing ranks the offers: the nearest legal one stands
        offers = _offers(template, family, relatives)
        nearest = next((each for each in offers if not template.violations(each)), None)
        return plan_of(template, key, nearest or default, "neighbor" if nearest else "default")
    winners = list(filter(_is_winner, relatives))
    savings_us = [default_us - time_us for _, _, time_us, default_us in winners]
    is_surrounded = len(winners) == _RELATIVES_LOOKED_AT and distance < _LIKE_SIZES
    texts = {tiling_json for _, tiling_json, _, _ in winners}
    if is_surrounded and (agreed := _agreed_offer(template, family, texts)):
        family.note_agreement(sizes, distance, texts)
        return DeferredPlan(template, key, agreed, min(savings_us))
    worth_timing = 1 if max(savings_us, default=0.0) < _SMALL_SAVING_US else _MOST_OFFERS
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
            return DeferredPlan(template, key, tuple(best), default_us - time_us)
    return DeferredPlan(template, key, default)


_NONE: tuple[float, list[int]] = (math.inf, [])


def _is_winner(relative: Relative) -> bool:
    return relative[2] * _LEAST_GAIN < relative[3]


def _agreed_offer(template: Template[Any], family: Family, texts: Iterable[str]) -> Tiling | None:
    """Gives the tiling that all these carry over to this shape, which then needs no timing."""
    try:
        offers = {template.sure_offer(family.values(template, text)) for text in texts}
    except _UNUSABLE:
        return None
    return offers.pop() if len(offers) == 1 else None


def _offers(
    template: Template[Any], family: Family, relatives: Sequence[Relative]
) -> Iterator[Tiling]:
    """First what the template carries over from each, then each one's parameters as they are."""
    texts = dict.fromkeys([tiling_json for _, tiling_json, _, _ in relatives])
    for take_over, text in product((template.adapt, template.complete), texts):
        with suppress(*_UNUSABLE):
            yield take_over(family.values(template, text))
