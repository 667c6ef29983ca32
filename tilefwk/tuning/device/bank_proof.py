"""A finished bank on the device: whether each record takes effect, is right, and gains."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, StoreError
from tilefwk.base.hardware import Chip
from tilefwk.kinds.bank_file import BankRecord, bank_path, read_bank
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.protocols import BankForm
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kernels_of, op_from_bank_record, template_for
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.gains import is_tie
from tilefwk.serving.plans.keys import measured_source, measurements_hash
from tilefwk.space import Tiling, TilingFields
from tilefwk.storage.database import Database
from tilefwk.storage.measurements import (
    AGAINST,
    PROOF,
    announce_findings,
    read_measurements,
    save_measurement,
)
from tilefwk.storage.time_sources import save_time_sources
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.harness import (
    HarnessRunner,
    bank_is_unread,
    canary_can_show,
    has_changed,
    why_unfit,
)
from tilefwk.tuning.device.loop import Finalists, find_winner
from tilefwk.tuning.device.runs import NoBaselineError, Runs
from tilefwk.tuning.device.settings import MeasureSettings, Request

_RECORD: Tiling = ()  # stands for the file's record, which need not be any tiling of ours
FASTER, TIE = "faster", "tie"  # the verdicts that pass

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RecordProof:
    """What the runs could not show is None."""

    name: str
    verdict: str  # also: slower, ignored, wrong, failed, unsteady or not run
    took_effect: bool | None = None
    is_right: bool | None = None
    stock_us: float | None = None
    time_us: float | None = None
    gain: float | None = None
    note: str = ""

    @property
    def passes(self) -> bool:
        return self.verdict in (FASTER, TIE)


def loadable_records(folder: Path, chip: Chip) -> list[BankRecord]:
    """Reads the bank. Raises InputError for a file that the operator would not load as it is."""
    path = bank_path(folder, chip)
    if not (records := read_bank(path)):
        fix = f"write them with `tilefwk export INPUT --soc {chip.name} --format bank`"
        raise InputError("there are no records for this device", fix, file=str(path))
    if not os.access(path, os.W_OK):
        problem = "the operator loads no bank that it cannot write"
        raise InputError(problem, "make the file writable", file=str(path))
    keys: set[bytes] = set()
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.lstrip().startswith(b"{"):
            problem = "the operator's loader stumbles on a blank line or a byte order mark"
            raise InputError(problem, "remove it", f"line {number}", str(path))
        if (key := records[number - 1].key) in keys:
            problem = "an earlier record has the same key, and either may win"
            raise InputError(problem, "delete one of them", f"line {number}", str(path))
        keys.add(key)
    return records


def prove_records(
    records: Sequence[BankRecord],
    folder: Path,
    ops: Sequence[Op],
    target: Target,
    settings: MeasureSettings,
    device: Device,
) -> Iterator[RecordProof]:
    """Runs each record, as the first of `ops` that has its key, else as the key's own product."""
    known: dict[bytes, BankForm[Any]] = {}
    for kernel in (each for op in ops for each in kernels_of(op, target)):
        if template := _bank_template(kernel, target):
            known.setdefault(template.bank_record(template.default_tiling()).key, template)
    for number, record in enumerate(records, 1):
        try:
            template = known.get(record.key) or _bank_template(op_from_bank_record(record), target)
            if template is None:
                raise InputError(f"no bank is read on {target.chip.name}")
        except InputError as error:
            yield RecordProof(f"line {number}", "not run", note=error.problem)
            continue
        runs = Runs(_BankRunner(template, settings, folder), device)
        proof = _prove(template, runs, settings.repeats)
        if proof.verdict not in ("not run", "unsteady"):
            _keep_findings(template, record, runs, target)
        faults = [f"tilefwk would not write it: {each}" for each in template.record_faults(record)]
        yield replace(proof, note="; ".join(filter(None, [proof.note, *faults[:1]])))


def _bank_template(op: Op, target: Target) -> BankForm[Any] | None:
    template = template_for(op.model_copy(update={"tiling": None}), target)
    return template if isinstance(template, BankForm) else None


class _BankRunner(HarnessRunner):
    """Runs the user's own bank folder as it is."""

    def __init__(self, template: BankForm[Any], settings: MeasureSettings, folder: Path) -> None:
        super().__init__(template, settings)
        self._bank = {"folder": str(folder.absolute())}

    def request(self, tiling: Tiling) -> Request:
        if tiling == _RECORD:
            return super().request(self.template.default_tiling()) | {"bank": self._bank}
        return super().request(tiling)

    def describe(self, tiling: Tiling) -> TilingFields:
        return {} if tiling == _RECORD else super().describe(tiling)

    def candidate_hash(self, tiling: Tiling) -> str:
        return "record" if tiling == _RECORD else super().candidate_hash(tiling)


def _prove(template: BankForm[Any], runs: Runs, repeats: int) -> RecordProof:
    """Judges the record as a tune judges the winner that it holds."""
    name, stock = template.op.label, template.default_tiling()
    try:
        runs.start_with([stock])
        stock_us = runs.first_run_us(stock)
        took_effect = _takes_effect(template, runs)
        if took_effect is False:
            note = "a record that is slow on purpose changes nothing either"
            time_us = runs.first_run_us(_RECORD)
            return RecordProof(name, "ignored", False, True, stock_us, time_us, note=note)
        outcome = find_winner(
            runs, [stock], lambda _: Finalists([], 1), holder=_RECORD, repeats=repeats
        )
    except NoBaselineError as failure:
        return RecordProof(name, "not run", note=f"the stock tiling failed: {failure}")
    if why := runs.measurement(_RECORD).failure:
        if runs.is_wrong(_RECORD):
            return RecordProof(name, "wrong", True, False, stock_us, note=why)
        return RecordProof(name, "failed", None, None, stock_us, note=why)
    (made,) = outcome.comparisons
    if is_tie(made.baseline_us, made.time_us):
        verdict = TIE
    else:
        verdict = FASTER if made.is_faster else "slower" if made.is_slower else "unsteady"
    note = f"runs vary by {made.noise:.0%}, so that may be chance" * (verdict == "unsteady")
    times = made.baseline_us, made.time_us, made.gain
    return RecordProof(name, verdict, took_effect, True, *times, note)


def _takes_effect(template: BankForm[Any], runs: Runs) -> bool | None:
    """Tells whether the record, or else a canary, changes the time. None if no run can show it."""
    stock_us, time_us = runs.run_once(template.default_tiling()), runs.run_once(_RECORD)
    if not (stock_us and time_us) or has_changed(stock_us, time_us):
        return True
    if not canary_can_show(template) or why_unfit(template, template.canary()):
        return None
    return not bank_is_unread(runs, template)


def _keep_findings(template: BankForm[Any], record: BankRecord, runs: Runs, target: Target) -> None:
    """Stores the proof beside a tune's runs, so that no export writes a refuted record again."""
    try:
        tiling = pinned_tiling(template, record.knowledge)
    except InputError:  # no export would write it
        return
    if tiling == template.default_tiling() or template.knowledge(tiling) != record.knowledge:
        return
    own_hash, fields = runs.candidate_hash(tiling), template.describe(tiling)
    stored_under = measurements_hash(template.op, target)
    try:
        with Database(upgrades=True) as database:
            known = {run.candidate_hash: run for run in read_measurements(database, stored_under)}
            with database.writing() as connection:
                for run in runs.measurements:
                    run = (
                        run if run.tiling else replace(run, candidate_hash=own_hash, tiling=fields)
                    )
                    compared = [us for name, us in run.later_us.items() if AGAINST in name]
                    fresh = {PROOF: compared[0]} if compared else {}
                    old = known.get(run.candidate_hash, replace(run, samples_us=[], later_us={}))
                    failure, later_us = run.failure or old.failure, old.later_us | fresh
                    kept = replace(old, failure=failure, later_us=later_us)
                    save_measurement(connection, stored_under, kept)
                save_time_sources(connection, [measured_source(target)])
                announce_findings(connection)
    except StoreError as error:
        log.warning("the proof of %s is not stored: %s", template.op.label, error)
