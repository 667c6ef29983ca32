"""Tuning one kernel. It touches no database, so it runs in any process or on any machine."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilefwk.base.errors import InputError, located
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import FunctionKey, canonical_json, digest
from tilefwk.kinds.pinning import parameter_values
from tilefwk.kinds.protocols import Modelled, RequestOrder
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import model_for
from tilefwk.kinds.target import Target
from tilefwk.search.kernel import SearchResult, TrialRecord, search_tilings
from tilefwk.search.settings import SearchSettings
from tilefwk.serving.plans.kernel import KernelPlan, check_launch, plan_of
from tilefwk.space import Tiling, TilingFields, as_candidates
from tilefwk.split import followed_by
from tilefwk.storage.search_record import SearchRecord

_MOST_FINALISTS = 1000  # what `autofuse_pgo_topn=0`, the vendor's "all", is held to
_LARGE_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class KernelJob:
    op: Op
    target: Target
    key: FunctionKey
    search: SearchSettings
    warm_starts: tuple[TilingFields, ...] = ()

    @property
    def settings(self) -> dict[str, Any]:
        """All that makes this search differ from another of the same kernel."""
        config = self.target.config
        unused = () if self.search.algo == "pruning" else ("step_max",)
        search = {name: value for name, value in self.search.record.items() if name not in unused}
        return search | {"topn": config.autofuse_pgo_topn} | self.op.baseline_settings(config)

    @property
    def search_key(self) -> str:
        return digest(canonical_json(self.settings))


@dataclass(frozen=True)
class Outcome:
    entry: Entry
    search: SearchRecord


def tune_batch(jobs: Sequence[KernelJob], later_kinds: Counter[str]) -> list[Outcome]:
    """Tune each job. `later_kinds` counts the jobs of the batches that follow, by op kind."""
    # Once glibc has freed so large a block, it keeps the searches' arrays for reuse, and stops
    # giving their pages back to the system after each batch of candidates.
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
    outcomes = []
    for job in jobs:
        with followed_by(later_kinds[job.op.kind]):
            outcomes.append(tune_kernel(job))
    return outcomes


def tune_kernel(job: KernelJob) -> Outcome:
    """Search in closed form, time the finalists and the baseline again, and check the winner."""
    with located(place=job.op.label):
        template = model_for(job.op, job.target)
        found = search_kernel(job, template)
    default = plan_of(template, job.key, template.default_tiling(), "default")
    best = found.best(job.target.config.autofuse_pgo_topn or _MOST_FINALISTS)
    tilings = dict.fromkeys([*best, *template.reference_tilings().values()])
    finalists = [plan_of(template, job.key, tiling, "tuned") for tiling in tilings]
    # Different tilings often give the same launch, which is simulated once.
    alike = {plan.launch: plan for plan in reversed([default, *finalists])}
    winner = min([default, *finalists], key=lambda plan: _merit(plan, alike[plan.launch].time_us))
    check_launch(template, winner.launch)
    summary = {
        "rejections": found.rejections,
        "finalists": [
            {"tiling": each.tiling, "time_us": alike[each.launch].time_us} for each in finalists
        ],
    }
    trials = [dict(trial) for trial in found.trials]
    return Outcome(
        winner.to_entry(job.target, winner.time_us, default.time_us),
        SearchRecord(
            job.key.hash, job.search_key, job.settings, found.evaluations, summary, trials
        ),
    )


def search_kernel(job: KernelJob, template: Modelled[Any]) -> SearchResult:
    if isinstance(template, RequestOrder):
        return _timed_order(template)
    starts: list[Tiling] = [template.default_tiling(), *template.reference_tilings().values()]
    for fields in job.warm_starts:
        with suppress(InputError):  # its parameters may be those of an older template
            starts.append(template.complete(parameter_values(template, fields)))
    return search_tilings(
        template, lambda rows: template.batch_time_us(rows, template.constants), job.search, starts
    )


def _timed_order(template: RequestOrder[Any]) -> SearchResult:
    """Times the order that a miss and a running server get. No other could be served."""
    order, _ = template.quick_tiling()
    times_us = template.batch_time_us(as_candidates([order]), template.constants)
    time_us, fields = float(times_us[0]), template.describe(order)
    trial = TrialRecord(number=1, tiling=fields, time_us=time_us, origin="start")
    return SearchResult(1, [trial], {}, as_candidates([order]), times_us)


def _merit(plan: KernelPlan, time_us: float) -> tuple[float, bool, bytes]:
    """The baseline wins ties, then the smaller bytes, as in the store."""
    return time_us, not plan.is_default, plan.launch.to_bytes()
