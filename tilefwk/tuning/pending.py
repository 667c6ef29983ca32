"""What a tune has to do, worked out from the store as it is at the start."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tilefwk.autofuse import AutoFuseConfig
from tilefwk.cache.key import FunctionKey
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kernels_of, template_for
from tilefwk.kinds.target import Target
from tilefwk.search.settings import SearchSettings
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.keys import function_key
from tilefwk.serving.reporting import at_op
from tilefwk.serving.targets import resolve_setup
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_same_problems
from tilefwk.storage.searches import searches_made
from tilefwk.tuning.kernel import KernelJob
from tilefwk.tuning.options import MeasureOptions, SearchOptions, TuneOptions, picked
from tilefwk.tuning.thresholds import ThresholdJob, threshold_job
from tilefwk.upkeep.composites import composite_ops
from tilefwk.workload import Workload

if TYPE_CHECKING:  # the device loop is loaded only for a tune that measures
    from tilefwk.tuning.device.budget import MeasurePlan
    from tilefwk.tuning.device.settings import MeasureSettings

_PGO = ("algo", "step_max")  # AutoFuse has a flag for each of these
_SEARCH_LIMITS = ("seed", "evaluations", "seconds")


@dataclass(frozen=True)
class PendingWork:
    workload: Workload
    target: Target
    search: SearchSettings
    jobs: tuple[KernelJob, ...]  # the kernels still to search
    damaged: tuple[str, ...]  # the hashes of entries to throw away first
    thresholds: ThresholdJob | None
    thresholds_are_cached: bool
    hashes: tuple[str, ...] = ()  # of all its kernels and graphs, searched or not
    measuring: "MeasurePlan | None" = None
    entries: EntryReader | None = None  # the entries as they were at the start, already checked

    @property
    def kernels_to_search(self) -> int:
        """A kernel counts once for the model, and once for the device."""
        return len(self.jobs) + (len(self.measuring.waiting) if self.measuring else 0)

    @property
    def is_cached(self) -> bool:
        return not self.kernels_to_search and self.thresholds_are_cached


def pending_work(
    workload: Workload,
    database: Database,
    options: TuneOptions,
    settings: Mapping[str, object] | None = None,
    calibration: str | None = None,
    toolchain: str | None = None,
) -> PendingWork:
    """Check a tune's options, and work out what they leave to do."""
    flags = {**(settings or {}), "autofuse_enable_pgo": True}
    flags |= {f"autofuse_pgo_{name}": value for name, value in options.items() if name in _PGO}
    target = resolve_setup(flags, calibration, toolchain).target_for(workload)
    search = search_settings(target.config, **picked(options, SearchOptions, *_SEARCH_LIMITS))
    if options.get("workers", 1) != 1:
        search.require_portable()
    if not (measured := picked(options, MeasureOptions, "retry_failed")):
        return find_pending_work(workload, target, search, database)
    from tilefwk.tuning.device.settings import measure_settings

    search_budget = options.get("evaluations") or options.get("trials")
    measuring = measure_settings(measured.pop("measure", None), search_budget, **measured)
    if measuring and measuring.installation:
        target = measuring.installation.target(target)
    return find_pending_work(workload, target, search, database, measuring)


def search_settings(config: AutoFuseConfig, **options: Any) -> SearchSettings:
    """Return a search's settings, in which an option that is None keeps its default."""
    given = {name: value for name, value in options.items() if value is not None}
    return SearchSettings(config.autofuse_pgo_algo, config.autofuse_pgo_step_max, **given)


def find_pending_work(
    workload: Workload,
    target: Target,
    search: SearchSettings,
    database: Database,
    measuring: "MeasureSettings | None" = None,
) -> PendingWork:
    """Find the kernels that need a search. Bad input fails here, before any server starts."""
    ops: dict[FunctionKey, Op] = {}
    counts: Counter[FunctionKey] = Counter()
    places: dict[FunctionKey, int] = {}
    for index, op in enumerate(workload.ops):
        with at_op(workload, index):
            for kernel in _kernels_to_tune(op, target):
                key = function_key(kernel, target)
                ops.setdefault(key, kernel)
                places.setdefault(key, index)
                counts[key] += op.count

    entries, hashes = EntryReader(database), [key.hash for key in ops]
    entries.fetch(hashes)
    made = searches_made(database, hashes)
    jobs, kernels = [], []
    for key, op in ops.items():
        job = KernelJob(op, target, key, search)
        kernels.append((job, counts[key]))
        with at_op(workload, places[key]):
            if not entries.stored(op, target, key) or (key.hash, job.search_key) not in made:
                template_for(op, target).default_tiling()  # fails if a forcing flag does not fit
                if op.has_model:
                    jobs.append(job)
    on_device = None
    if measuring:
        from tilefwk.tuning.device.budget import plan_measurements

        on_device = plan_measurements(kernels, measuring, database, entries)

    study = threshold_job([(op, counts[key]) for key, op in ops.items()], target, search)
    return PendingWork(
        workload,
        target,
        search,
        _with_warm_starts(jobs, database),
        tuple(sorted(entries.damaged)),
        study,
        not study or (study.hash, study.search_key) in searches_made(database, [study.hash]),
        (*hashes, *(function_key(op, target).hash for op in composite_ops(workload.ops))),
        on_device,
        entries,
    )


def _kernels_to_tune(op: Op, target: Target) -> Iterator[Op]:
    for kernel in kernels_of(op, target):
        if kernel.tiling:
            untuned_plan(kernel, target)  # an illegal pin fails now
        elif kernel.has_tiling:
            yield kernel


def _with_warm_starts(jobs: list[KernelJob], database: Database) -> tuple[KernelJob, ...]:
    """Earlier winners of the same problem, under any model or calibration, start each search."""
    earlier = defaultdict(list)
    for entry in read_same_problems(database, [job.key.problem_hash for job in jobs]):
        earlier[entry.key.problem].append(entry.tiling)
    return tuple(replace(job, warm_starts=tuple(earlier[job.key.problem])) for job in jobs)
