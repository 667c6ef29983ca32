"""Gather a user's measured kernels, from workloads and from the store, and calibrate on them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median

from tilefwk.base.errors import DamagedEntryError, InputError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import MEASURED
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kind_named, torch_call_of
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.keys import measurements_hash, problem_of
from tilefwk.serving.reporting import at_op
from tilefwk.serving.targets import Setup
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.storage.measurements import Measurement, read_measurements
from tilefwk.tuning.calibrate.calibration import CalibrationReport, earlier_calibration, improve
from tilefwk.tuning.calibrate.fitting import Observation, observe
from tilefwk.tuning.device.settings import HARNESS_DIGEST
from tilefwk.workload import Workload

log = logging.getLogger(__name__)

_SHORTEST_US = 0.01  # no timer resolves less; profilers write 0 for a task that they missed


def calibrate(
    workloads: Sequence[Workload], name: str | None, setup: Setup, database: Database
) -> CalibrationReport:
    """The store gives the device runs made on the workloads' chips, under the toolchain's tag."""
    chips = list(dict.fromkeys(workload.chip for workload in workloads))
    if not chips:
        raise InputError("there is nothing to calibrate on", "give a profile, or name the chip")
    if len({chip.npu_arch for chip in chips}) > 1:
        problem = f"{' and '.join(chip.name for chip in chips)} have different cores"
        raise InputError(problem, "calibrate each chip family on its own")
    earlier = earlier_calibration(chips[0].name if name is None else name, chips[0].npu_arch)
    setup = replace(setup, calibration=earlier)
    rows = [row for each in workloads for row in _in_workload(each, setup.target(each.chip))]
    rows += [row for chip in chips for row in _in_store(database, setup.target(chip))]
    if not rows:
        fix = (
            "give a profile with shapes or ops with measured_us, or the --toolchain tag "
            "of a `tilefwk tune --measure` or `--on-device`"
        )
        raise InputError(f"there is no measured kernel for {chips[0].name}", fix)
    return improve(earlier, rows)


def _in_workload(workload: Workload, target: Target) -> list[Observation]:
    rows = []
    for index, op in enumerate(workload.ops):
        if op.measured_us and op.measured_us >= _SHORTEST_US and _is_fitted(op):
            with at_op(workload, index):
                rows.append(observe(op, target, op.measured_us))
    if rows and len(rows) < len(workload.ops):
        log.warning(
            "%s: %d of %d ops are left out, as graphs, custom kernels or ops without measured_us",
            workload.path,
            len(workload.ops) - len(rows),
            len(workload.ops),
        )
    return rows


def _in_store(database: Database, target: Target) -> Iterator[Observation]:
    """Every tiling that ran, losers included, of each kernel that has a measured entry."""
    listed = list_entries(database, Selection(soc=target.chip.name), None)
    hashes = sorted(row["hash"] for row in listed if row["timer"].startswith(MEASURED))
    ops = {}
    for entry in read_entries(database, hashes).values():
        if isinstance(entry, Entry):
            with suppress(DamagedEntryError):  # `cache verify` reports those
                op, tuned_for = problem_of(entry)
                if _is_fitted(op) and tuned_for.chip == target.chip:
                    ops[measurements_hash(op, target)] = op
    for kernel_hash, op in ops.items():
        for run in read_measurements(database, kernel_hash):
            samples_us = run.all_samples_us
            if samples_us and not run.failure:
                with suppress(InputError):  # a forcing flag may rule the tiling out by now
                    yield observe(_as_run(op, run), target, median(samples_us))


def _as_run(op: Op, run: Measurement) -> Op:
    """The shipped harness times the stock operator, also of an op that AutoFuse could compile."""
    if run.program == HARNESS_DIGEST and (stock := torch_call_of(op).op) != op:
        return stock
    return op.model_copy(update={"tiling": run.tiling})


def _is_fitted(op: Op) -> bool:
    """A graph's time cannot be shared out, and a share of work is guessed from the time itself."""
    return op.work_share == 1 and bool(kind_named(op.kind).model.declared)
