"""The step of a tune that runs on the device. It stays in the process that owns the store."""

import logging
from collections.abc import Callable
from dataclasses import replace

from tilefwk.base.errors import located
from tilefwk.measure.device import Device
from tilefwk.measure.runner import NoBaselineError, OutOfRunsError
from tilefwk.plans.keys import measurements_hash
from tilefwk.plans.results import DeviceUse, Failure
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import read_measurements
from tilefwk.storage.runs import add_progress
from tilefwk.tuning.measure_plan import MeasurePlan
from tilefwk.tuning.measured_kernel import check_served, measure_kernel

_OVER_BUDGET = "the budget of device runs does not reach this far; raise --measure-budget"

log = logging.getLogger(__name__)


def measure_kernels(
    plan: MeasurePlan, database: Database, run_id: int, on_done: Callable[[int], None]
) -> DeviceUse:
    device, unmeasured, searched, unchecked = Device(plan.settings), {}, [], []
    for done, job in enumerate(plan.waiting, 1):
        label, runs_before = job.kernel.op.label, device.runs
        try:
            with located(place=label):
                if measure_kernel(job, device, database) and device.runs > runs_before:
                    searched.append(job.key.hash)
        except OutOfRunsError:
            unmeasured[label] = _OVER_BUDGET
            unchecked.append(job.kernel)
        except NoBaselineError as failure:
            unmeasured[label] = f"its baseline failed ({failure}); tune again to retry it"
            log.warning("%s is not measured: %s", label, unmeasured[label])
            unchecked.append(job.kernel)
        with database.writing() as connection:
            add_progress(connection, run_id, 1, device.runs - runs_before)
        on_done(done)
    warnings = [
        f"{kernel.op.label}: the tiling that is served {fault}."
        for kernel in (*unchecked, *plan.left_out)
        if plan.settings.check is not None
        and (fault := check_served(kernel, device, database, plan.settings.budget - device.runs))
    ]
    use = device_use(plan, database, device.runs, unmeasured)
    return replace(use, searched=tuple(searched), warnings=tuple(warnings))


def device_use(
    plan: MeasurePlan, database: Database, runs: int = 0, unmeasured: dict[str, str] | None = None
) -> DeviceUse:
    """Failures of earlier runs are listed too: a tiling never vanishes without its reason."""
    kernels = [*(job.kernel for job in plan.jobs), *plan.left_out]
    ops = {measurements_hash(each.op, each.target): each.op for each in kernels}
    failures = tuple(
        Failure(op.label, each.tiling, each.failure)
        for stored_under, op in ops.items()
        for each in read_measurements(database, stored_under)
        if each.failure
    )
    reasons = (unmeasured or {}) | {each.op.label: _OVER_BUDGET for each in plan.left_out}
    return DeviceUse(runs, plan.settings.budget, failures, reasons)
