"""Queued shapes on the user's device, the costliest first, as far as a budget of runs goes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kernels_of
from tilefwk.kinds.target import Target
from tilefwk.schedules.definitions import SearchingJob
from tilefwk.serving.entry_reader import EntryReader
from tilefwk.serving.plans.kernel import untuned_plan
from tilefwk.serving.plans.keys import function_key, measured_key
from tilefwk.storage.database import Database
from tilefwk.storage.usage import Miss
from tilefwk.tuning.device.budget import plan_in_order
from tilefwk.tuning.device.device import open_devices
from tilefwk.tuning.device.dispatch import Dispatcher
from tilefwk.tuning.device.settings import MeasureSettings
from tilefwk.tuning.kernel import KernelJob
from tilefwk.upkeep.states import record_time_sources


@dataclass(frozen=True)
class MeasuredMisses:
    """By bucket. A miss that is in neither was not reached."""

    done: set[str]
    failed: dict[str, str]
    runs: int
    warnings: list[str]


def device_jobs(op: Op, target: Target, job: SearchingJob) -> list[KernelJob]:
    """Raises InputError for an op that cannot be run at all."""
    search, kernels = job.search(target.config), kernels_of(op, target)
    plans = [untuned_plan(kernel, target) for kernel in kernels if not kernel.tiling]
    return [KernelJob(plan.op, target, function_key(plan.op, target), search) for plan in plans]


def priority(miss: Miss, op: Op) -> tuple[float, ...]:
    """Lowest first. Kernels of unknown cost lead, as in a tune: the most asked for, the largest."""
    return -(miss.cost_us or math.inf), -miss.count, -math.prod(op.sizes())


def measure_misses(
    wanted: Mapping[str, list[KernelJob]],
    settings: MeasureSettings,
    deadline: float,
    database: Database,
    run_id: int,
) -> MeasuredMisses:
    """`wanted` has each bucket's kernels, in order."""

    def lacking() -> dict[str, list[KernelJob]]:
        entries = EntryReader(database)
        return {
            bucket: [
                k
                for k in kernels
                if not entries.stored(k.op, k.target, measured_key(k.key, k.target))
            ]
            for bucket, kernels in wanted.items()
        }

    distinct = {measured_key(k.key, k.target): k for kernels in lacking().values() for k in kernels}
    plan = plan_in_order(list(distinct.values()), settings, database, EntryReader(database))
    for target in {k.target.toolchain: k.target for k in distinct.values()}.values():
        record_time_sources(database, target, measures=True)
    with open_devices(settings.devices) as devices:
        work = Dispatcher(replace(plan, deadline=deadline), devices, database)
        work.run(run_id)
    failures = {measured_key(k.key, k.target): reason for k, reason in work.failed}
    left = lacking()
    failed = {
        bucket: reason
        for bucket, kernels in left.items()
        for kernel in kernels
        if (reason := failures.get(measured_key(kernel.key, kernel.target)))
    }
    done = {bucket for bucket in left if not left[bucket]}
    return MeasuredMisses(done, failed, work.runs, work.set_aside_warnings)
