"""Whether the stock operator reads its bank for a shape: a slow record has to change the time."""

from dataclasses import replace
from statistics import median
from typing import Any

from tilefwk.kinds.protocols import BankForm, Modelled
from tilefwk.space import as_candidates
from tilefwk.storage.measurements import UNREAD_BANK
from tilefwk.tuning.device.runner import SCREENING, KernelRunner

CANARY = "canary"  # the series of its run
_LEAST_CHANGE = 1.1  # on a 910B3, the default replayed from a bank was within 2% of its own time
_LEAST_MODELLED_CHANGE = 1.3  # leaves room for the model's error


def has_changed(stock_us: float, time_us: float) -> bool:
    return not 1 / _LEAST_CHANGE < time_us / stock_us < _LEAST_CHANGE


def canary_can_show(template: BankForm[Any]) -> bool:
    """A product of a few microseconds takes about as long under any record."""
    if not isinstance(template, Modelled):
        return True
    pair = as_candidates([template.default_tiling(), template.canary()])
    default_us, canary_us = template.batch_time_us(pair, template.constants)
    return bool(canary_us > _LEAST_MODELLED_CHANGE * default_us)


def bank_is_unread(runner: KernelRunner, template: BankForm[Any]) -> bool:
    """After the baseline's first run. A canary that fails has been read, too."""
    if not canary_can_show(template):
        return False
    baseline, canary = template.default_tiling(), template.canary()
    if runner.has_failed(canary):
        return runner.measurement(canary).is_unread
    stock_us = median(screened := runner.samples_us(baseline, SCREENING))
    if not runner.samples_us(canary, CANARY) and not runner.has_worked:
        runner.take_turns([baseline], SCREENING, [1] * (len(screened) + 1))  # of the same day
        stock_us = runner.samples_us(baseline, SCREENING)[-1]
    runner.take_turns([canary], CANARY, [1])
    if runner.has_failed(canary):
        return False
    canary_us = runner.samples_us(canary, CANARY)[0]
    if has_changed(stock_us, canary_us):
        return False
    reason = (
        f"{UNREAD_BANK}: a record that is slow on purpose took {canary_us:,.1f} us, "
        f"and the stock tiling {stock_us:,.1f}"
    )
    # Its time is the stock tiling's, and must not reach a calibration as its own.
    runner.save(replace(runner.measurement(canary), later_us={}, failure=reason))
    return True
