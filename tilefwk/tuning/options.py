"""A tune's options, whichever way it was asked for: by command, in Python, or as a flow."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_WORKERS
from tilefwk.serving.targets import resolve_setup
from tilefwk.storage.database import Database
from tilefwk.tuning.device.settings import Program, measure_settings
from tilefwk.tuning.pending import PendingWork, find_pending_work, search_settings
from tilefwk.workload import Workload


@dataclass(frozen=True)
class TuneOptions:
    """`tilefwk.tune` describes them. One that is None keeps its default."""

    algo: str | None
    step_max: int | None
    trials: int | None
    sampler: Any
    refine: bool | None
    seed: int
    evaluations: int | None
    seconds: float | None
    workers: int
    dask: str | None
    settings: Mapping[str, object] | None
    calibration: str | None
    toolchain: str | None
    on_device: bool
    measure: Program | None
    check: Program | None
    measure_budget: int | None
    measure_candidates: int | None
    measure_repeats: int | None
    measure_timeout: float | None
    device: Any
    retry_failed: bool

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "TuneOptions":
        """From a function's `locals()`, so that no front door can leave an option out."""
        return cls(**{field.name: arguments[field.name] for field in fields(cls)})

    def __post_init__(self) -> None:
        if not 1 <= self.workers <= MAX_WORKERS:
            fix = f"give 1 to {MAX_WORKERS}; this machine has {os.cpu_count()} cores"
            raise InputError(f"{self.workers} is not allowed", fix, "workers")
        if self.dask is not None and self.workers > 1:
            problem = "a Dask cluster has its own workers"
            raise InputError(problem, "leave one of them out", "workers")

    def pending_work(self, workload: Workload, database: Database) -> PendingWork:
        pgo = {"autofuse_pgo_algo": self.algo, "autofuse_pgo_step_max": self.step_max}
        flags = {**(self.settings or {}), "autofuse_enable_pgo": True}
        flags |= {name: value for name, value in pgo.items() if value is not None}
        target = resolve_setup(flags, self.calibration, self.toolchain).target_for(workload)
        search = search_settings(
            target.config,
            trials=self.trials,
            sampler=self.sampler,
            refine=self.refine,
            seed=self.seed,
            evaluations=self.evaluations,
            seconds=self.seconds,
        )
        if self.workers > 1:
            search.require_portable()
        measuring = measure_settings(
            self.measure,
            self.evaluations or self.trials,
            self.on_device,
            check=self.check,
            measure_budget=self.measure_budget,
            measure_candidates=self.measure_candidates,
            measure_repeats=self.measure_repeats,
            measure_timeout=self.measure_timeout,
            device=self.device,
            retry_failed=self.retry_failed or None,
        )
        if measuring and measuring.installation:
            target = measuring.installation.target(target)
        return find_pending_work(workload, target, search, database, measuring)
