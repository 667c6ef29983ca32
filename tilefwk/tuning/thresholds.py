"""The study of AutoFuse's process-wide settings over all of a workload's vector kernels."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from tilefwk.autofuse import AutoFuseConfig, dfx_flag_string
from tilefwk.base.caching import cached_property
from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.protocols import AutofuseTiled
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.search.discrete import Point, minimize
from tilefwk.search.settings import USUAL_TRIALS, SearchSettings
from tilefwk.serving.plans.keys import function_key
from tilefwk.serving.plans.results import FlagStudy
from tilefwk.space import Tiling
from tilefwk.storage.search_record import SearchRecord

if TYPE_CHECKING:
    from tilefwk.storage.database import Database

_SWITCH = "att_enable_multicore_ub_tradeoff"
_THRESHOLDS = ("att_ub_threshold", "att_corenum_threshold")
_VALUES: dict[str, Sequence[Any]] = {
    _SWITCH: (False, True),
    "att_ub_threshold": (0, 1, 2, 5, 10, 15, 20, 30, 40, 50, 60, 80, 100),
    "att_corenum_threshold": tuple(range(0, 101, 10)),
    "att_accuracy_level": (0, 1),
    "att_enable_small_shape_strategy": (False, True),
}
_VENDOR = {name: getattr(AutoFuseConfig(), name) for name in _VALUES}
_RECORDED = ("trials", "seed", "seconds", "sampler")  # the settings that this study heeds
_SETTINGS_PER_TRIAL = 3  # one study serves every kernel, so it gets more than a kernel's trials


@dataclass(frozen=True)
class ThresholdJob:
    kernels: tuple[tuple[Op, int], ...]  # with their counts
    target: Target
    search: SearchSettings
    are_autofuse: bool

    @cached_property
    def hash(self) -> str:
        counted = sorted((function_key(op, self.target).hash, n) for op, n in self.kernels)
        return digest(canonical_json(counted))

    @property
    def settings(self) -> dict[str, Any]:
        baseline = self.kernels[0][0].baseline_settings(self.target.config)
        record = self.search.record
        if self.search.seconds == SearchSettings.seconds:
            del record["seconds"]
        return {name: record[name] for name in _RECORDED if name in record} | baseline

    @property
    def search_key(self) -> str:
        return digest(canonical_json(self.settings))


def threshold_job(
    kernels: Sequence[tuple[Op, int]], target: Target, search: SearchSettings
) -> ThresholdJob | None:
    """Plan a study of the kernels that AutoFuse compiles.

    If there are none, over those that ATT can tile.
    """
    if search.trials == 0:
        return None
    steered = [(op, count) for op, count in kernels if op.baseline_settings(target.config)]
    templates = [(template_for(op, target), count) for op, count in steered]
    solved = [
        (each, count)
        for each, count in templates
        if isinstance(each, AutofuseTiled) and each.follows_thresholds
    ]
    compiled = [(each, count) for each, count in solved if each.apply == "flags"]
    chosen = tuple((each.compiled_op(), count) for each, count in compiled or solved)
    return ThresholdJob(chosen, target, search, bool(compiled)) if chosen else None


class DefaultTimes:
    """Times the default tilings that settings lead to. Each distinct tiling is simulated once."""

    def __init__(self, kernels: Sequence[tuple[Op, int]], target: Target) -> None:
        self._templates = [(template_for(op, target), count) for op, count in kernels]
        self._config = target.config
        self.times_us: dict[tuple[int, Tiling], float] = {}

    def total_us(self, settings: Point) -> float:
        config, total_us = replace(self._config, **settings), 0.0
        for index, (template, count) in enumerate(self._templates):
            assert isinstance(template, AutofuseTiled)
            tiling = template.default_tiling_under(config)
            if (index, tiling) not in self.times_us:
                self.times_us[index, tiling] = template.simulate(template.launch(tiling)).time_us
            total_us += count * self.times_us[index, tiling]
        return total_us


def study_thresholds(job: ThresholdJob) -> SearchRecord:
    """Each setting is judged by the default tilings that it leads to. The current ones win ties."""
    config = job.target.config
    times = DefaultTimes(job.kernels, job.target)
    current = {name: getattr(config, name) for name in _VALUES}
    default_us = times.total_us(current)
    best = minimize(
        _VALUES,
        times.total_us,
        constraints={"thresholds act only with the trade-off on": _is_distinct},
        evaluations=_SETTINGS_PER_TRIAL * (job.search.trials or USUAL_TRIALS),
        seed=job.search.seed,
        seconds=job.search.seconds,
        sampler=job.search.new_sampler(),
        known=[(current, default_us)],
        starts=[_VENDOR, _VENDOR | {_SWITCH: True, _THRESHOLDS[0]: 0, _THRESHOLDS[1]: 100}],
    )
    point, time_us = (best.point, best.cost) if best.cost < default_us else (current, default_us)
    study = FlagStudy(
        _flag_string(point, job.target),
        default_us,
        time_us,
        len(job.kernels),
        len(job.kernels) if job.are_autofuse else 0,
    )
    trials = [
        {"number": number, "tiling": trial.point, "time_us": trial.cost, "origin": trial.origin}
        for number, trial in enumerate(best.trials, 1)
    ]
    return SearchRecord(
        job.hash, job.search_key, job.settings, len(times.times_us), asdict(study), trials
    )


def best_stored_study(job: ThresholdJob, database: "Database") -> FlagStudy | None:
    """The best of any budget and seed, among those that started from the current settings."""
    from tilefwk.storage.searches import read_searches  # which a worker never needs

    baseline = job.kernels[0][0].baseline_settings(job.target.config)
    studies = [
        FlagStudy(**record.summary)
        for record in read_searches(database, job.hash)
        if all(record.settings.get(name) == value for name, value in baseline.items())
    ]
    return min(studies, key=lambda study: (study.time_us, study.flags), default=None)


def _is_distinct(point: Point) -> bool:
    return point[_SWITCH] or all(point[name] == _VENDOR[name] for name in _THRESHOLDS)


def _flag_string(point: Point, target: Target) -> str:
    """The string replaces the user's, so it keeps what else they set that shapes the tilings."""
    others = {name: v for name, v in target.changed_settings().items() if name.startswith("force_")}
    acting = {name: v for name, v in point.items() if point[_SWITCH] or name not in _THRESHOLDS}
    return dfx_flag_string(acting | others)
