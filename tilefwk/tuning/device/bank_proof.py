"""A finished bank on the device: whether each record takes effect, is right, and gains."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip
from tilefwk.kinds.bank_file import BankRecord, bank_path, read_bank
from tilefwk.kinds.protocols import BankForm
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import kernels_of, op_from_bank_record, template_for
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.gains import is_tie
from tilefwk.tuning.device.canary import canary_can_show, has_changed
from tilefwk.tuning.device.command import RunFailedError
from tilefwk.tuning.device.device import Device
from tilefwk.tuning.device.replies import WRONG_RESULT
from tilefwk.tuning.device.requests import harness_request
from tilefwk.tuning.device.settings import Request

FASTER, TIE = "faster", "tie"  # the verdicts that pass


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
    """Raises InputError for a file that the operator would not load as it is."""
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
    records: Sequence[BankRecord], folder: Path, ops: Sequence[Op], target: Target, device: Device
) -> Iterator[RecordProof]:
    """A record runs as the first of `ops` that has its key, else as the product of the key."""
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
        proof = _prove(template, {"folder": str(folder.absolute())}, device)
        faults = [f"tilefwk would not write it: {each}" for each in template.record_faults(record)]
        yield replace(proof, note="; ".join(filter(None, [proof.note, *faults[:1]])))


def _bank_template(op: Op, target: Target) -> BankForm[Any] | None:
    template = template_for(op.model_copy(update={"tiling": None}), target)
    return template if isinstance(template, BankForm) else None


def _prove(template: BankForm[Any], bank: Mapping[str, str], device: Device) -> RecordProof:
    """Each run under the bank lies between two of the stock tiling, which have to agree."""
    name, stock = template.op.label, harness_request(template, template.default_tiling())

    def run(request: Request) -> float:
        return device.run(request, check=False, on_start=lambda: None)

    def reads_canary(stock_us: float) -> bool | None:
        if not canary_can_show(template):
            return None
        try:
            canary = harness_request(template, template.canary())
        except RunFailedError:  # no record is safe for this key
            return None
        try:
            return has_changed(stock_us, run(canary))
        except RunFailedError:
            return True

    stock_us: list[float] = []
    pairs_us, took_effect = [], None
    try:
        stock_us.append(run(stock))
        for _ in range(device.settings.repeats):
            try:
                time_us = run(stock | {"bank": bank})
            except RunFailedError as failure:
                run(stock)  # or the device is to blame
                if str(failure).startswith(WRONG_RESULT):
                    return RecordProof(name, "wrong", True, False, stock_us[0], note=str(failure))
                return RecordProof(name, "failed", None, None, stock_us[0], note=str(failure))
            stock_us.append(run(stock))
            if not is_tie(stock_us[-2], stock_us[-1]):
                continue
            pairs_us.append((median(stock_us[-2:]), time_us))
            took_effect = took_effect or has_changed(*pairs_us[-1]) or reads_canary(stock_us[-1])
            if took_effect is False:
                note = "a record that is slow on purpose changes nothing either"
                return RecordProof(name, "ignored", False, True, *pairs_us[-1], note=note)
    except RunFailedError as failure:
        return RecordProof(name, "not run", note=f"the stock tiling failed: {failure}")
    if not pairs_us:
        note = f"the stock tiling took {min(stock_us):,.1f} to {max(stock_us):,.1f} us by turns"
        return RecordProof(name, "unsteady", None, True, note=note)
    default_us, time_us = map(median, zip(*pairs_us, strict=True))
    verdict = TIE if is_tie(default_us, time_us) else FASTER if time_us < default_us else "slower"
    return RecordProof(name, verdict, took_effect, True, default_us, time_us, default_us / time_us)
