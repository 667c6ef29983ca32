"""Which device takes which kernel of a tune. This stays in the process that owns the store.

A baseline that fails shows a fault of the kernel or of the device. Another device tells which.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from tilefwk.base.errors import located
from tilefwk.serving.plans.keys import measurements_hash
from tilefwk.serving.plans.results import DeviceUse, Failure
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import read_measurements
from tilefwk.storage.runs import add_progress
from tilefwk.tuning.device.budget import MeasureJob, MeasurePlan, charged_runs, extended
from tilefwk.tuning.device.device import Device, open_devices
from tilefwk.tuning.device.kernel_tune import check_served, measure_kernel
from tilefwk.tuning.device.runs import NoBaselineError, OutOfRunsError, device_of
from tilefwk.tuning.kernel import KernelJob

JobT = TypeVar("JobT")

_MOST_FAILURES = 2  # kernels in a row that fail on a device before it gets no new one
_OVER_BUDGET = "the budget of device runs does not reach this far; raise --measure-budget"

log = logging.getLogger(__name__)


def measure_kernels(
    plan: MeasurePlan, database: Database, run_id: int, on_done: Callable[[int], None]
) -> DeviceUse:
    with open_devices(plan.settings.devices) as devices:
        work = Dispatcher(plan, devices, database)
        work.run(run_id, on_done)
        return work.conclude()


def device_use(plan: MeasurePlan, database: Database) -> DeviceUse:
    """Lists the plan's failures, earlier ones too: no tiling vanishes without its reason."""
    kernels = [*(job.kernel for job in plan.jobs), *plan.left_out]
    ops = {measurements_hash(each.op, each.target): each.op for each in kernels}
    failures = tuple(
        Failure(op.label, each.tiling, each.failure)
        for stored_under, op in ops.items()
        for each in read_measurements(database, stored_under)
        if each.failure
    )
    unmeasured = {each.op.label: _OVER_BUDGET for each in plan.left_out}
    installation = plan.settings.installation
    return DeviceUse(
        0,
        plan.settings.budget,
        failures,
        unmeasured | plan.unreached,
        warnings=tuple(installation.warnings if installation else ()),
        toolchain=next((each.target.toolchain for each in kernels), ""),
    )


class Dispatcher:
    """Each device measures one kernel at a time. Runs that a kernel saves go to further kernels.

    All of this is kept by the calling thread; a device's thread only runs `measure_kernel`.
    """

    def __init__(self, plan: MeasurePlan, devices: list[Device], database: Database) -> None:
        self.failed: list[tuple[KernelJob, str]] = []  # with the reason
        self._done = 0
        self._plan, self._devices, self._database = plan, devices, database
        self._assignments: Assignments[MeasureJob] = Assignments([each.name for each in devices])
        self._running: dict[Future[bool], tuple[Device, int]] = {}  # with its runs at the start
        self._spent: Counter[str] = Counter()  # by kernel, as is the next
        self._granted: dict[str, int] = {}
        self._searched: list[str] = []
        self._out_of_runs: list[KernelJob] = []
        self._admit(plan.waiting)

    @property
    def runs(self) -> int:
        return sum(device.runs for device in self._devices)

    @property
    def _is_over(self) -> bool:
        return not self._assignments.waiting and not self._running

    @property
    def set_aside_warnings(self) -> list[str]:
        return [
            f"Device {name} was set aside, as kernels failed on it that ran on others ({reason})."
            for name, reason in self._assignments.set_aside.items()
        ]

    def run(self, run_id: int, on_done: Callable[[int], None] = lambda _: None) -> None:
        planned, told, recorded_runs = len(self._plan.waiting), 0, 0
        while self._advance():
            # More kernels than were planned may fit the budget.
            done, runs = planned if self._is_over else min(self._done, planned - 1), self.runs
            with self._database.writing() as connection:
                add_progress(connection, run_id, done - told, runs - recorded_runs)
            told, recorded_runs = done, runs
            on_done(done)

    def _advance(self) -> bool:
        """Gives each idle device a kernel, and waits for one to end. False if none is left."""
        is_late = self._done and time.monotonic() > self._plan.deadline
        for device in self._devices:
            is_idle = device.name not in self._assignments.running
            if is_idle and not is_late and (taken := self._assignments.take(device.name)):
                self._start(taken.job, device)
        if not self._running:
            return False
        for future in wait(self._running, return_when=FIRST_COMPLETED).done:
            self._end(future)
        known = len(self._plan.jobs)
        self._plan = extended(self._plan, self._database, is_idle=self._is_over)
        self._admit(filter(self._plan.needs_device, self._plan.jobs[known:]))
        return True

    def conclude(self) -> DeviceUse:
        """Reports the devices' use, after checking what the kernels without a winner are served."""
        plan, set_aside = self._plan, self._assignments.set_aside
        unmeasured = self.failed + [(kernel, _OVER_BUDGET) for kernel in self._out_of_runs]
        warnings = self.set_aside_warnings
        if plan.settings.check is not None:
            device = min(self._devices, key=lambda each: each.name in set_aside)
            for kernel in (*(kernel for kernel, _ in unmeasured), *plan.left_out):
                runs_left = plan.settings.budget - self.runs
                if fault := check_served(kernel, plan.settings, device, self._database, runs_left):
                    warnings.append(f"{kernel.op.label}: the tiling that is served {fault}.")
        use = device_use(plan, self._database)
        return replace(
            use,
            runs=self.runs,
            unmeasured={kernel.op.label: why for kernel, why in unmeasured} | use.unmeasured,
            searched=tuple(self._searched),
            warnings=(*use.warnings, *warnings),
            runs_by_device={each.name: each.runs for each in self._devices},
            set_aside=set_aside,
        )

    def _admit(self, jobs: Iterable[MeasureJob]) -> None:
        for job in jobs:
            self._granted[job.key.hash] = job.most_runs
            card = device_of(job.stored_runs(self._database))
            home = next((each.name for each in self._devices if each.machine_name == card), None)
            self._assignments.waiting.append(Assignment(job, job.key.family_hash, home))

    def _start(self, job: MeasureJob, device: Device) -> None:
        most_runs, runs = self._granted[job.key.hash] - self._spent[job.key.hash], device.runs
        future = device.submit(lambda: measure_kernel(job, device, self._database, most_runs))
        self._running[future] = device, runs

    def _end(self, future: Future[bool]) -> None:
        device, runs_before = self._running.pop(future)
        job, runs = self._assignments.running[device.name].job, device.runs - runs_before
        self._spent[job.key.hash] += runs
        try:
            with located(place=job.kernel.op.label):
                if future.result() and runs:
                    self._searched.append(job.key.hash)
            self._assignments.finish(device.name)
        except OutOfRunsError:
            self._assignments.finish(device.name)
            self._out_of_runs.append(job.kernel)
        except NoBaselineError as failure:
            if self._assignments.fail(device.name, str(failure)):
                lost = min(runs, self._plan.runs_left)  # it starts afresh on the next device
                self._grant(job, self._granted[job.key.hash] + lost)
                return
            reason = f"its baseline failed ({failure}); tune again to retry it"
            log.warning("%s is not measured: %s", job.kernel.op.label, reason)
            self.failed.append((job.kernel, reason))
        self._grant(job, max(self._spent[job.key.hash], charged_runs(job, self._database)))
        self._done += 1

    def _grant(self, job: MeasureJob, runs: int) -> None:
        runs_left = self._plan.runs_left + self._granted[job.key.hash] - runs
        self._plan, self._granted[job.key.hash] = replace(self._plan, runs_left=runs_left), runs


@dataclass(eq=False)
class Assignment(Generic[JobT]):
    job: JobT
    family: str  # kernels of one family learn from each other
    home: str | None  # the device that has its earlier runs
    failures: dict[str, str] = field(default_factory=dict)  # by device: why its baseline failed


class Assignments(Generic[JobT]):
    def __init__(self, devices: Sequence[str]) -> None:
        self.waiting: list[Assignment[JobT]] = []
        self.running: dict[str, Assignment[JobT]] = {}
        # Since the device's last success, less those that turned out to fail everywhere.
        self._failed: dict[str, list[Assignment[JobT]]] = {device: [] for device in devices}

    @property
    def set_aside(self) -> dict[str, str]:
        """Gives the suspect devices, each with its last failure. It is final once all is done."""
        return {
            device: failed[-1].failures[device]
            for device, failed in self._failed.items()
            if self._is_suspect(device)
        }

    def take(self, device: str) -> Assignment[JobT] | None:
        """Takes one of its own kernels, else one that has no running relative to learn from."""
        families = {each.family for each in self.running.values()}
        allowed = (each for each in self.waiting if self._may_take(device, each))
        taken = min(allowed, key=lambda a: (a.home != device, a.family in families), default=None)
        if taken:
            self.waiting.remove(taken)
            self.running[device] = taken
        return taken

    def finish(self, device: str) -> None:
        del self.running[device]
        self._failed[device].clear()

    def fail(self, device: str, reason: str) -> bool:
        """Records a failed baseline, and tells whether its kernel now waits for another device."""
        failed = self.running.pop(device)
        failed.failures[device], failed.home = reason, None
        self._failed[device].append(failed)
        if len(failed.failures) < len(self._failed):
            self.waiting.insert(0, failed)
            return True
        for others in self._failed.values():
            others[:] = [each for each in others if each is not failed]
        return False

    def _may_take(self, device: str, waiting: Assignment[JobT]) -> bool:
        """Tells whether it may. A suspect device tries a kernel last, and so may be cleared."""
        untried = self._failed.keys() - waiting.failures.keys()
        if self._is_suspect(device):
            return (
                device in untried and bool(waiting.failures) and all(map(self._is_suspect, untried))
            )
        home = waiting.home
        return device in untried and (
            home == device or home not in untried or self._is_suspect(home)
        )

    def _is_suspect(self, device: str) -> bool:
        return len(self._failed[device]) >= _MOST_FAILURES
