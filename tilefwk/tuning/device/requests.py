"""What a run is told, and which kernels the shipped harness can run."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.kinds.bank_file import bank_path
from tilefwk.kinds.protocols import BankForm, RequestOrder
from tilefwk.kinds.registry import torch_call_of
from tilefwk.kinds.template import Template
from tilefwk.space import Tiling
from tilefwk.tuning.device.command import RunFailedError
from tilefwk.tuning.device.settings import Request


def request_for(template: Template[Any], tiling: Tiling) -> Request:
    op, launch = template.op, template.launch(tiling)
    return {
        "name": op.label,
        "op": op.identity(),
        "chip": asdict(template.chip),
        "tiling": template.describe(tiling),
        "order": list(template.order(tiling)) if isinstance(template, RequestOrder) else None,
        "is_default": tiling == template.default_tiling(),
        "launch": asdict(launch) | {"tiling_data": launch.tiling_data.hex()},
    }


def harness_request(template: Template[Any], tiling: Tiling) -> Request:
    """With torch's call, and the one record of the run's bank. The default runs without any."""
    if fault := why_unfit(template, tiling):
        raise RunFailedError(f"was not run, as {fault}")
    call, bank = torch_call_of(template.op), {}
    if isinstance(template, BankForm) and tiling != template.default_tiling():
        record = template.bank_record(tiling).to_line().decode()
        bank = {"file": str(bank_path(Path(), template.chip)), "record": record}
    own = {"call": {"form": call.form, "arguments": call.arguments}, "bank": bank}
    return request_for(template, tiling) | own


def why_unfit(template: Template[Any], tiling: Tiling) -> str:
    """Why the harness may not run this tiling of a kernel that it reaches; empty if it may."""
    if tiling == template.default_tiling() or isinstance(template, RequestOrder):
        return ""
    if not isinstance(template, BankForm):
        return "torch cannot set this kernel's tiling"
    faults = template.record_faults(template.bank_record(tiling))
    return f"its record would not be safe ({faults[0]})" if faults else ""


def why_unreached(template: Template[Any]) -> str:
    """Why the harness spends no run on this kernel; empty if it does."""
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
    """A batch runs in the given order and in the best; what has no route, only as it is."""
    return wanted if isinstance(template, BankForm) else int(isinstance(template, RequestOrder))
