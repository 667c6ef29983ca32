"""Which tilings are worth device time, where a model can choose them."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from tilefwk.base.errors import DamagedEntryError
from tilefwk.kinds.protocols import Modelled
from tilefwk.search.evaluator import rank
from tilefwk.search.kernel import SearchResult
from tilefwk.serving.plans.kernel import check_launch
from tilefwk.space import Tiling, as_tiling
from tilefwk.tuning.device.budget import MeasureJob
from tilefwk.tuning.device.harness import why_unfit
from tilefwk.tuning.device.loop import Finalists
from tilefwk.tuning.device.other_shapes import OtherShape, screenings_needed
from tilefwk.tuning.device.runs import Runs
from tilefwk.tuning.kernel import search_kernel

_BORROWED = 2  # winners of the nearest shapes
_POOL = 4000  # of the model's fastest tilings
_SLOWEST = 1.25  # times the model's best: about twice its median error
_SPEED_WEIGHT = 8  # a tiling that is 9% slower must be twice as far from the others


def modelled_finalists(
    job: MeasureJob,
    template: Modelled[Any],
    runs: Runs,
    favourite: Tiling | None,
    shapes: Sequence[OtherShape],
) -> Finalists:
    """Lists the simulated winner, those of other shapes, and then fast tilings that differ most.

    A larger number of candidates only adds to the end of the list.
    """
    found = search_kernel(job.kernel, template)
    first = [
        favourite or found.best(1)[0],
        *filter(None, (each.winner for each in shapes[:_BORROWED])),
    ]
    first += [*template.reference_tilings().values()]
    seen = {runs.candidate_hash(template.default_tiling())}

    def is_new_and_sound(tiling: Tiling) -> bool:
        if runs.candidate_hash(tiling) in seen:
            return False
        seen.add(runs.candidate_hash(tiling))
        try:
            check_launch(template, template.launch(tiling))
        except DamagedEntryError:
            return False
        return not (job.measuring.installation and why_unfit(template, tiling))

    others = _far_apart(found, [template.default_tiling(), *first])
    offers = chain(first, (each for each in others if not _did_badly(each, shapes)))
    tilings = list(islice(filter(is_new_and_sound, offers), job.candidates))
    return Finalists(tilings, screenings_needed(shapes, job.measuring.repeats), found.rejections)


def _did_badly(tiling: Tiling, shapes: Sequence[OtherShape]) -> bool:
    results = [each.slowdowns[tiling] for each in shapes if tiling in each.slowdowns]
    return bool(results) and all(each is None or each > _SLOWEST for each in results)


def _far_apart(found: SearchResult, taken: Sequence[Tiling]) -> Iterator[Tiling]:
    """Yields fast tilings that lie far apart, as the model's very best are mostly one idea."""
    rows = rank(found.tilings, found.times_us, _POOL)
    rows = rows[found.times_us[rows] <= _SLOWEST * found.times_us[rows[0]]]
    tilings, times_us = found.tilings[rows], found.times_us[rows] + math.ulp(1.0)
    places, promise = np.log1p(tilings), (times_us[0] / times_us) ** _SPEED_WEIGHT
    distances = np.min([np.abs(places - np.log1p(each)).sum(axis=1) for each in taken], axis=0)
    while distances.any():
        row = int((distances * promise).argmax())
        yield as_tiling(tilings[row])
        distances = np.minimum(distances, np.abs(places - places[row]).sum(axis=1))
