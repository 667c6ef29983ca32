"""The folder for `TUNE_BANK_PATH`: a record for each product that gains from one."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from tilefwk.cache.key import MEASURED
from tilefwk.export.kernels import UNTUNED, Exported
from tilefwk.hardware import Chip
from tilefwk.kinds.bank_file import BANK_VARIABLE, BankRecord, bank_path, merge_into_bank, read_bank
from tilefwk.kinds.protocols import BankForm
from tilefwk.plans.results import KernelResult
from tilefwk.report.text import counted, printable

_UNPROVEN = "No bank of tilefwk's has run on an NPU yet. Check the numbers and the gain on yours:"


def write_bank(kernels: Sequence[Exported], chip: Chip, folder: Path) -> str:
    """Returns what was done, as shell comments, and then the line to set."""
    path = bank_path(folder.absolute(), chip)
    earlier = {record.key for record in read_bank(path)}
    products = [each for each in kernels if each.result.kind == "matmul"]
    verdicts = {each: _why_no_record(each) for each in products}
    sharers: dict[bytes, list[Exported]] = defaultdict(list)
    for each in products:
        if each.plan.template.stock.apply == "bank" and (record := _record(each)):
            sharers[record.key].append(each)

    records = []
    for key, group in sharers.items():
        chosen = max((each for each in group if not verdicts[each]), key=_merit, default=None)
        for each in group:
            if chosen is None:
                verdicts[each] += " The file's earlier record for it stays." * (key in earlier)
            elif each is not chosen:
                name = chosen.result.name[:60]
                verdicts[each] = f"It shares its key with {name}, whose record serves both."
        if chosen and (record := _record(chosen)):
            records.append(record)

    notes = [f"{each.result.name[:60]}: {_outcome(each, verdicts[each])}" for each in products]
    if not records:
        return _comments([*notes, f"No record was written{_no_products(products)}."])
    kept = merge_into_bank(path, records)
    notes.append(f"Wrote {counted(len(records), 'record')} to {path}, and kept {kept} that it had.")
    line = f"export {BANK_VARIABLE}={shlex.quote(str(folder.absolute()))}\n"
    proof = f"  tilefwk prove-bank {shlex.quote(str(folder.absolute()))}"
    return _comments([*notes, _UNPROVEN, proof, "Set this before the program starts:"]) + line


def _record(kernel: Exported) -> BankRecord | None:
    """At the default tiling where the kernel's own is not one of the bank's."""
    plan, stock = kernel.plan, kernel.plan.template.stock
    if not isinstance(stock, BankForm):
        return None
    return stock.bank_record(plan.values if stock is plan.template else stock.default_tiling())


def _why_no_record(kernel: Exported) -> str:
    template, result, record = kernel.plan.template, kernel.result, _record(kernel)
    if template.apply != "bank" or not (isinstance(template, BankForm) and record):
        return template.apply_note
    if kernel.plan.lost_route:
        return kernel.plan.lost_route
    if kernel.status == UNTUNED or not isinstance(result, KernelResult):
        return "It was never tuned."
    if result.is_refuted:
        return "the profiled kernel is clearly faster than its tiling"
    if result.is_refuted:
        return result.apply_note
    if result.route != "bank":
        how = "ties with" if result.is_tie else "is slower than"
        return f"Its {kernel.status} tiling {how} the default: {result.gain:.2f}x, {result.timing}."
    faults = template.record_faults(record)
    return f"Its record would not be safe ({faults[0]})." if faults else ""


def _merit(kernel: Exported) -> tuple[bool, float]:
    """A measured gain goes before any simulated one."""
    result = kernel.result
    return result.timing == MEASURED, result.saved_us if isinstance(result, KernelResult) else 0.0


def _outcome(kernel: Exported, refusal: str) -> str:
    if refusal:
        return f"no record. {refusal}"
    result, plan = kernel.result, kernel.plan
    words = [f"a record, {result.gain:.2f}x"]
    words.append("measured" if result.timing == MEASURED else "only simulated")
    words += ["against a stand-in for the default"] * (plan.baseline == "stand-in")
    words += ["and uncertain, so worth measuring"] * result.is_worth_measuring
    return f"{', '.join(words)}. {plan.apply_note}"


def _no_products(products: Sequence[Exported]) -> str:
    return "" if products else ": the input has no matmul"


def _comments(notes: Sequence[str]) -> str:
    return "".join(f"# {printable(note)}\n" for note in notes)
