"""Searching on the device itself, with one run for each tiling, where no model can choose."""

from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.protocols import UserSpace
from tilefwk.kinds.template import Template
from tilefwk.measure.runner import KernelRunner, OutOfRunsError
from tilefwk.search.discrete import Constraint, Point, minimize
from tilefwk.space import Tiling
from tilefwk.tuning.finalists import tiling_of
from tilefwk.tuning.measure_plan import CUSTOM_FINALISTS, MeasureJob


def searched_finalists(
    job: MeasureJob, template: Template[Any], runner: KernelRunner, baseline: Tiling
) -> tuple[list[Tiling], dict[str, int]]:
    """The best of a search with one run for each point. Every earlier run is reused free."""

    def tried() -> list[Tiling]:
        stored = (tiling_of(template, each.tiling) for each in runner.measurements if each.has_run)
        return list(filter(None, stored))

    known = tried()
    spent = sum(runner.is_ours(tiling) for tiling in known if tiling != baseline)
    rejections: dict[str, int] = {}
    with suppress(OutOfRunsError):
        rejections = minimize(
            {each.name: each.labels or each.values for each in template.parameters},
            lambda point: runner.run_once(_tiling(template, point)),
            constraints=_constraints(template),
            evaluations=max(0, job.candidates - spent),
            seed=job.kernel.search.seed,
            seconds=job.kernel.search.seconds,
            known=[(template.describe(tiling), runner.first_run_us(tiling)) for tiling in known],
            starts=[m.tiling for m in runner.measurements if tiling_of(template, m.tiling)],
        ).rejections
    working = [each for each in tried() if each != baseline and not runner.has_failed(each)]
    working.sort(key=lambda tiling: (runner.first_run_us(tiling), tiling))
    # Free, unless a point was measured before there was a check: that runs now.
    right = (tiling for tiling in working if runner.run_once(tiling) is not None)
    return list(islice(right, min(job.candidates, CUSTOM_FINALISTS))), rejections


def _tiling(template: Template[Any], point: Point) -> Tiling:
    return tuple(parameter_values(template, point).values())


def _constraints(template: Template[Any]) -> dict[str, Constraint]:
    if isinstance(template, UserSpace):
        return dict(template.constraints)
    return {"legality": partial(tiling_of, template)}
