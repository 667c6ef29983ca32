"""The tilings that gave a wrong result on a device. None is served, whatever offers it.

Nor is a tiling for a bank that the device does not read.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import product
from statistics import median

from tilefwk.base.errors import InputError, StoreError
from tilefwk.cache.key import MEASURED, canonical_json, digest
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.protocols import UserSpace
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import template_for
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.kernel import KernelPlan, plan_of, untuned_plan
from tilefwk.serving.plans.keys import measurements_hash
from tilefwk.space import TilingFields
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import read_measurements, read_wrong_measurements
from tilefwk.storage.time_sources import read_time_sources

log = logging.getLogger(__name__)


class WrongTilings:
    """As the store knew them when this was made. It is false where there are none."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # By the tiling's fields and by its bytes, since two tilings may give the same launch.
        self._reasons: dict[str, dict[str, str]] = defaultdict(dict)
        self._warned: set[str] = set()
        self._unread_banks: dict[str, str] = {}  # by the kernel's hash: what its canary showed
        for kernel_hash, run in read_wrong_measurements(database):
            if run.is_unread:
                self._unread_banks[kernel_hash] = str(run.failure)
                continue
            for name in (canonical_json(run.tiling), run.candidate_hash):
                self._reasons[name][kernel_hash] = str(run.failure)
        sources = read_time_sources(database) if self else ()
        self._toolchains = {each.partition(":")[2] for each in sources if each.startswith(MEASURED)}

    def __bool__(self) -> bool:
        return bool(self._reasons or self._unread_banks)

    def includes(self, other: "WrongTilings") -> bool:
        """Whether all that was wrong there still is."""
        if self._unread_banks != other._unread_banks:
            return False
        pairs = other._reasons.items()
        return all(kernels.keys() <= self._reasons.get(name, {}).keys() for name, kernels in pairs)

    def of_plan(self, plan: KernelPlan, target: Target) -> str | None:
        """How its tiling failed, if it did."""
        return self.reason(plan.op, target, plan.tiling, plan.launch, plan.timing)

    def reason(
        self, op: Op, target: Target, tiling: TilingFields, launch: LaunchRecord, timing: str
    ) -> str | None:
        if not self._reasons:
            return None
        names = canonical_json(tiling), digest(launch.to_bytes().hex())
        suspects = [self._reasons[name] for name in names if name in self._reasons]
        if not suspects:
            return None
        # What L2 holds changes a kernel's time, but not its result.
        other = op.model_copy(update={"l2": "warm" if op.l2 == "cold" else "cold"})
        alike = [op] if timing == MEASURED else [op, other]
        for kernel, toolchain in product(alike, self._judging(target, timing)):
            kernel_hash = measurements_hash(kernel, replace(target, toolchain=toolchain))
            if reason := next(filter(None, (each.get(kernel_hash) for each in suspects)), None):
                return reason
        return None

    def _judging(self, target: Target, timing: str) -> Iterable[str]:
        """A measured tiling is judged under its own toolchain, and any other under all."""
        others = () if timing == MEASURED else ("", *sorted(self._toolchains))
        return dict.fromkeys([target.toolchain, *others])

    def without_unread_bank(self, plan: KernelPlan, target: Target) -> KernelPlan:
        """Where the bank is not read, the plan loses its route, and a simulated one its gain."""
        if not (self._unread_banks and plan.template.apply == "bank"):
            return plan
        op = plan.op
        for toolchain in self._judging(target, plan.timing):
            kernel_hash = measurements_hash(op, replace(target, toolchain=toolchain))
            if reason := self._unread_banks.get(kernel_hash):
                if plan.timing != MEASURED:
                    source = "default" if plan.source == "neighbor" else plan.source
                    plan = replace(untuned_plan(op, target, plan.key), source=source)
                where = f"the device ({toolchain})" if toolchain else "the device"
                return replace(plan, lost_route=f"No bank reaches it. On {where}, {reason}.")
        return plan

    def in_place_of(self, plan: KernelPlan, target: Target) -> KernelPlan:
        """The default; if that is wrong too, the best tiling that ran without a failure."""
        default = untuned_plan(plan.op, target, plan.key)
        if not (reason := self.of_plan(default, target)):
            return default
        template = template_for(plan.op, target)
        for fields in self._other_tilings(default, target):
            try:
                other = plan_of(template, plan.key, pinned_tiling(template, fields), "neighbor")
            except InputError:
                continue
            if not self.of_plan(other, target):
                return other
        if default.hash not in self._warned:
            self._warned.add(default.hash)
            message = "the default tiling of %s gave a %s, and no other is known to work"
            log.warning(message, plan.op.label, reason)
        return default

    def _other_tilings(self, default: KernelPlan, target: Target) -> Iterable[TilingFields]:
        runs = []
        with suppress(StoreError):  # a lookup outlasts its store
            runs = read_measurements(self._database, measurements_hash(default.op, target))
        working = [each for each in runs if each.samples_us and not each.failure]
        working.sort(key=lambda each: (not each.checked_by, median(each.samples_us)))
        yield from (each.tiling for each in working)
        if isinstance(default.template, UserSpace):
            yield from map(default.template.describe, default.template.baselines)
