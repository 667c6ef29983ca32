"""What devices have found against tilings. Every plan is held to it, so every view is too.

A tiling that gave a wrong result is not served. One that failed, gained nothing, or stands in a
bank that is not read has no route, and so is not exported, advised or counted. That holds under
every toolchain tag, and for every op that would share its record in a bank. Only later runs under
the tag in use overrule it.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from statistics import median
from typing import Any, NamedTuple

from tilefwk.base.errors import DamagedEntryError, InputError, StoreError
from tilefwk.base.significance import beats
from tilefwk.cache.key import MEASURED, canonical_json, digest
from tilefwk.cache.launch import LaunchRecord
from tilefwk.kinds.bank_file import BankRecord
from tilefwk.kinds.pinning import pinned_tiling, tiling_of
from tilefwk.kinds.protocols import BankForm, UserSpace
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import op_from_bank_record, require_model, template_for
from tilefwk.kinds.target import Target
from tilefwk.kinds.template import Template
from tilefwk.serving.plans.gains import is_tie
from tilefwk.serving.plans.kernel import KernelPlan, plan_of, untuned_plan
from tilefwk.serving.plans.keys import (
    baseline_key,
    measurements_hash,
    measurements_hashes,
    problem_of,
)
from tilefwk.space import Tiling, TilingFields
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import (
    AGAINST,
    PROOF,
    Measurement,
    read_measurements,
    read_run_kernels,
    read_wrong_measurements,
)
from tilefwk.storage.time_sources import read_time_sources

_RATE_MARGIN = 1.25  # a part's clock and memory may be faster than its listed figures

log = logging.getLogger(__name__)


class Objection(NamedTuple):
    text: str  # a whole sentence
    is_harm: bool  # the tiling itself ran, and was wrong, failed or was clearly slower
    is_unread: bool = False


class DeviceFindings:
    """The findings as the store had them when this was made. It is false if nothing has run."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._warned: set[str] = set()
        self._last_runs = read_run_kernels(database)
        sources = read_time_sources(database) if self else ()
        tags = (each.partition(":")[2] for each in sources if each.startswith(MEASURED))
        self._toolchains = sorted({"", *tags})
        # By the tiling's fields and by its bytes, since two tilings may give the same launch.
        self._reasons: dict[str, dict[str, str]] = defaultdict(dict)
        for kernel_hash, run in read_wrong_measurements(database) if self else ():
            for name in (canonical_json(run.tiling), run.candidate_hash) if run.is_wrong else ():
                self._reasons[name][kernel_hash] = str(run.failure)

    def __bool__(self) -> bool:
        return bool(self._last_runs)

    def includes(self, other: "DeviceFindings") -> bool:
        """Tells whether all that was wrong there still is."""
        pairs = other._reasons.items()
        return all(kernels.keys() <= self._reasons.get(name, {}).keys() for name, kernels in pairs)

    # What is not exported, advised or counted

    def judged(self, plan: KernelPlan, target: Target) -> KernelPlan:
        """Takes a refuted plan's route away. A harmful simulated one gives way to the default."""
        if doubt := _why_times_prove_nothing(plan, target):
            return _without_route(plan, Objection(doubt, is_harm=False))
        is_banked = plan.template.apply == "bank"
        if not (self and plan.has_simulation) or (plan.is_default and not is_banked):
            return plan
        # A miss has to be quick, and is never exported.
        is_shared = not plan.is_default and plan.source != "neighbor"
        found = [*self._objections(plan.template, plan.values, target, is_shared)]
        for objection in found:
            if (objection.is_unread and is_banked) or (objection.is_harm and not plan.is_default):
                if plan.timing != MEASURED:
                    source = "default" if plan.source == "neighbor" else plan.source
                    plan = replace(untuned_plan(plan.op, target, plan.key), source=source)
                return _without_route(plan, objection)
        # What a model chose falls with the model's other choices. A pin or a winner does not.
        is_models = plan.timing != MEASURED and plan.source != "pinned" and not plan.is_default
        return _without_route(plan, found[0]) if found and is_models else plan

    def against_record(self, record: BankRecord, target: Target) -> str:
        """Says what harm a record in a bank's file has done on a device; empty if none."""
        if not self:
            return ""
        with suppress(InputError):  # no device has run what tilefwk cannot express
            template = template_for(_unpinned(op_from_bank_record(record)), target)
            tiling = pinned_tiling(template, record.knowledge)
            objections = self._objections(template, tiling, target, is_shared=True)
            return next((each.text for each in objections if each.is_harm), "")
        return ""

    def _run_ops(
        self, template: Template[Any], target: Target, is_shared: bool
    ) -> Iterator[tuple[Op, dict[str, str]]]:
        """Yields the op and those that share its key, if they have runs, with their hashes."""
        ops, sizes = [_unpinned(template.op)], [dict[str, int]()]
        if is_shared and isinstance(template, BankForm) and template.apply == "bank":
            ops, sizes = template.sharers()
        tags = sorted({target.toolchain, *self._toolchains})
        for op in ops:
            by_tag = [measurements_hashes(op, replace(target, toolchain=t), sizes) for t in tags]
            if all(map(self._last_runs.keys().isdisjoint, by_tag)):
                continue
            for size, *hashes in zip(sizes, *by_tag, strict=True):
                if known := self._last_runs.keys() & hashes:
                    newest = sorted(known, key=self._last_runs.__getitem__, reverse=True)
                    yield op.model_copy(update=size), {tags[hashes.index(at)]: at for at in newest}

    def _objections(
        self, template: Template[Any], tiling: Tiling, target: Target, is_shared: bool
    ) -> Iterator[Objection]:
        for op, hashes in self._run_ops(template, target, is_shared):
            try:
                runs = {tag: read_measurements(self._database, at) for tag, at in hashes.items()}
            except StoreError:  # a lookup outlasts its store
                yield Objection("Its runs on the device cannot be read.", is_harm=False)
                continue
            its_template, its_tiling = template, tiling
            if isinstance(template, BankForm) and op != template.op:
                its_template = template_for(op, target)
                try:
                    its_tiling = pinned_tiling(its_template, template.knowledge(tiling))
                except InputError:
                    continue
            is_itself = op.measured_identity() == _unpinned(template.op).measured_identity()
            whose = "" if is_itself else f"{op.summary()} with L2 {op.l2}"
            yield from _of_one_op(its_template, its_tiling, runs, target.toolchain, whose)

    # What is not served

    def of_plan(self, plan: KernelPlan, target: Target) -> str | None:
        """Says how its tiling gave a wrong result, if it did."""
        if not self._reasons:
            return None
        is_vouched = plan.timing == MEASURED and not plan.is_unchecked
        return self.reason(plan.op, target, plan.tiling, plan.launch, is_vouched)

    def reason(
        self, op: Op, target: Target, tiling: TilingFields, launch: LaunchRecord, is_vouched: bool
    ) -> str | None:
        """Says how a tiling gave a wrong result: under any toolchain, unless this one's own check
        has vouched for it."""
        names = canonical_json(tiling), digest(launch.to_bytes().hex())
        suspects = [self._reasons[name] for name in names if name in self._reasons]
        if not suspects:
            return None
        # What L2 holds changes a kernel's time, but not its result.
        other = op.model_copy(update={"l2": "warm" if op.l2 == "cold" else "cold"})
        alike, others = ([op], []) if is_vouched else ([op, other], self._toolchains)
        for kernel, toolchain in product(alike, [target.toolchain, *others]):
            kernel_hash = measurements_hash(kernel, replace(target, toolchain=toolchain))
            if reason := next(filter(None, (each.get(kernel_hash) for each in suspects)), None):
                return reason
        return None

    def in_place_of(self, plan: KernelPlan, target: Target) -> KernelPlan:
        """Returns the default; if that is wrong too, the best tiling that ran without a failure."""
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


def _why_times_prove_nothing(plan: KernelPlan, target: Target) -> str:
    """Says why a measured winner's own times show no gain; empty if they do."""
    entry = plan.entry
    if not entry or entry.is_default or plan.timing != MEASURED or not plan.has_simulation:
        return ""
    if entry.time_us < entry.bound_us:
        # A command that leaves L2 warm is under a cold op's roofline, but its gain is real.
        warm = template_for(plan.op.model_copy(update={"l2": "warm"}), target)
        least_us = float(require_model(warm).bound_us())
        if _RATE_MARGIN * entry.time_us < least_us:
            return (
                f"Its measured {entry.time_us:g} us cannot be true: even with L2 warm, this chip "
                f"needs {least_us:,.1f} us."
            )
    if entry.baseline_key != baseline_key(plan.op, target):
        with suppress(DamagedEntryError):
            then = template_for(plan.op, problem_of(entry)[1])
            if then.default_tiling() == plan.template.default_tiling():
                return ""
        return "It was measured against the default of other AutoFuse settings; measure it again."
    return ""


def _without_route(plan: KernelPlan, objection: Objection) -> KernelPlan:
    # It is built anew, since a miss's plan is of a class that cannot be copied.
    own = plan.template, plan.key, plan.source, plan.tiling, plan.launch, plan.is_default
    return KernelPlan(*own, plan.entry, lost_route=objection.text)


def _unpinned(op: Op) -> Op:
    return op.model_copy(update={"tiling": None}) if op.tiling else op


def _of_one_op(
    template: Template[Any],
    tiling: Tiling,
    runs_by_tag: Mapping[str, Sequence[Measurement]],
    own_tag: str,
    whose: str,
) -> Iterator[Objection]:
    """Yields what one op's runs, the newest tag's first, have against a tiling."""
    name, default_name = (
        digest(template.launch(each).to_bytes().hex())
        for each in (tiling, template.default_tiling())
    )
    overruling = None
    for tag, runs in runs_by_tag.items():
        by_name = {each.candidate_hash: each for each in runs}
        own, default = by_name.get(name), by_name.get(default_name)
        if overruling and (overruling.checked_by or not (own and own.is_wrong)):
            continue
        place = f"On the device ({tag})" if tag else "On the device"
        place += f", for {whose}, which has the same key" if whose else ""
        pair = _compared(own, default) if own and default else None
        if unread := next((each.failure for each in runs if each.is_unread), None):
            yield Objection(f"No bank reaches it. {place}, {unread}.", False, is_unread=True)
        elif own and own.failure:
            fate = f"gave a {own.failure}" if own.is_wrong else f"failed ({own.failure})"
            yield Objection(f"{place}, that tiling {fate}.", is_harm=True)
        elif pair and (is_tie(*pair) or pair[0] > pair[1]):
            times = f"{pair[0]:,.1f} us, and the default {pair[1]:,.1f}"
            yield Objection(f"{place}, that tiling took {times}.", is_harm=not is_tie(*pair))
        elif default and _nothing_won(template, runs, default):
            yield Objection(f"{place}, no tiling that was tried beat the default.", is_harm=False)
        elif own and tag == own_tag:
            overruling = own


def _fresh_runs(run: Measurement, default: Measurement) -> tuple[list[float], list[float]] | None:
    """Returns both tilings' times in their last proof, else in their comparison."""
    for series in (PROOF, f"{run.candidate_hash}{AGAINST}{default.candidate_hash}"):
        ours, theirs = run.later_us.get(series), default.later_us.get(series)
        if ours and theirs:
            return ours[: len(theirs)], theirs[: len(ours)]
    return None


def _compared(run: Measurement, default: Measurement) -> tuple[float, float] | None:
    ours, theirs = _fresh_runs(run, default) or (run.samples_us, default.samples_us)
    return (median(ours), median(theirs)) if ours and theirs else None


def _nothing_won(
    template: Template[Any], runs: Sequence[Measurement], default: Measurement
) -> bool:
    """Tells whether other tilings of this template were tried, and none was confirmed."""
    rivals = [each for each in runs if each is not default]
    fresh = filter(None, (_fresh_runs(each, default) for each in rivals if not each.failure))
    if any(beats(*each) for each in fresh):
        return False
    return any(each.has_run and tiling_of(template, each.tiling) for each in rivals)
