"""The runner of `--on-device`: what the shipped harness can run, and whether a bank is read."""

from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.kinds.bank_file import bank_path
from tilefwk.kinds.protocols import BankForm, Modelled, RequestOrder
from tilefwk.kinds.registry import torch_call_of
from tilefwk.kinds.template import Template
from tilefwk.space import Tiling, as_candidates
from tilefwk.storage.measurements import UNREAD_BANK
from tilefwk.tuning.device.program import ProgramRunner
from tilefwk.tuning.device.runner import RunFailedError
from tilefwk.tuning.device.runs import SCREENING, Runs
from tilefwk.tuning.device.settings import Request

_CANARY = "canary"  # the series of its run
_LEAST_CHANGE = 1.1  # on a 910B3, the default replayed from a bank was within 2% of its own time
_LEAST_MODELLED_CHANGE = 1.3  # leaves room for the model's error


class HarnessRunner(ProgramRunner):
    def request(self, tiling: Tiling) -> Request:
        """Adds torch's call, and the one record of the run's bank. The default runs without any."""
        template = self.template
        if fault := why_unfit(template, tiling):
            raise RunFailedError(f"was not run, as {fault}")
        call, bank = torch_call_of(template.op), {}
        if isinstance(template, BankForm) and tiling != template.default_tiling():
            record = template.bank_record(tiling).to_line().decode()
            bank = {"file": str(bank_path(Path(), template.chip)), "record": record}
        own = {"call": {"form": call.form, "arguments": call.arguments}, "bank": bank}
        return super().request(tiling) | own


def why_unfit(template: Template[Any], tiling: Tiling) -> str:
    """Says why the harness may not run this tiling of a kernel that it reaches; empty if it may."""
    if tiling == template.default_tiling() or isinstance(template, RequestOrder):
        return ""
    if not isinstance(template, BankForm):
        return "torch cannot set this kernel's tiling"
    faults = template.record_faults(template.bank_record(tiling))
    return f"its record would not be safe ({faults[0]})" if faults else ""


def why_unreached(template: Template[Any]) -> str:
    """Says why the harness spends no run on this kernel; empty if it does."""
    try:
        call = torch_call_of(template.op)
    except InputError as error:
        return f"{error.problem}; --measure COMMAND can time it"
    if call.form == "function" or template.apply == "bank":
        return ""
    if isinstance(template, RequestOrder) and template.interchangeable:
        return ""
    return template.apply_note or "torch can change neither its tiling nor its order"


def harness_candidates(template: Template[Any], wanted: int) -> int:
    """Returns how many candidates it runs: one order of a batch, and none without a route."""
    return wanted if isinstance(template, BankForm) else int(isinstance(template, RequestOrder))


def has_changed(stock_us: float, time_us: float) -> bool:
    return not 1 / _LEAST_CHANGE < time_us / stock_us < _LEAST_CHANGE


def canary_can_show(template: BankForm[Any]) -> bool:
    """Tells whether a slow record would show: a tiny product takes as long under any."""
    if not isinstance(template, Modelled):
        return True
    pair = as_candidates([template.default_tiling(), template.canary()])
    default_us, canary_us = template.batch_time_us(pair, template.constants)
    return bool(canary_us > _LEAST_MODELLED_CHANGE * default_us)


def bank_is_unread(runs: Runs, template: BankForm[Any]) -> bool:
    """Runs a record that is slow on purpose, the canary, and tells whether it changed nothing.

    The baseline must have run before. A canary that fails has been read, too.
    """
    if not canary_can_show(template):
        return False
    baseline, canary = template.default_tiling(), template.canary()
    if runs.has_failed(canary):
        return runs.measurement(canary).is_unread
    stock_us = median(screened := runs.samples_us(baseline, SCREENING))
    if not runs.samples_us(canary, _CANARY) and not runs.has_worked:
        runs.take_turns([baseline], SCREENING, [1] * (len(screened) + 1))  # of the same day
        stock_us = runs.samples_us(baseline, SCREENING)[-1]
    runs.take_turns([canary], _CANARY, [1])
    if runs.has_failed(canary):
        return False
    canary_us = runs.samples_us(canary, _CANARY)[0]
    if has_changed(stock_us, canary_us):
        return False
    reason = (
        f"{UNREAD_BANK}: a record that is slow on purpose took {canary_us:,.1f} us, "
        f"and the stock tiling {stock_us:,.1f}"
    )
    # Its time is the stock tiling's, and must not reach a calibration as its own.
    runs.save(replace(runs.measurement(canary), later_us={}, failure=reason))
    return True
