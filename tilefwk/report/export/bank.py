"""The folder for `TUNE_BANK_PATH`: a record for each product that gains from one."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from tilefwk.base.commands import command_line
from tilefwk.base.errors import InputError
from tilefwk.cache.key import MEASURED
from tilefwk.kinds.bank_file import BANK_VARIABLE, BankRecord, bank_path, merge_into_bank, read_bank
from tilefwk.kinds.pinning import pinned_tiling
from tilefwk.kinds.protocols import BankForm
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.report.export.kernels import UNTUNED, Exported
from tilefwk.report.text import counted, printable
from tilefwk.serving.plans.results import KernelResult
from tilefwk.serving.wrong_tilings import WrongTilings

_UNPROVEN = "No bank of tilefwk's has run on an NPU yet. Check the numbers and the gain on yours:"


def write_bank(
    kernels: Sequence[Exported], target: Target, wrong: WrongTilings, folder: Path, source: str
) -> str:
    """Returns what was done, as shell comments, and then the line to set."""
    path = bank_path(folder.absolute(), target.chip)
    earlier = read_bank(path)
    products = [each for each in kernels if kind_named(each.result.kind).has_bank]
    verdicts = {each: _why_no_record(each) for each in products}
    sharers: dict[bytes, dict[Exported, BankRecord]] = defaultdict(dict)
    for each in products:
        if each.plan.template.apply == "bank" and (record := _record(each)):
            sharers[record.key][each] = record

    records, withdrawn = [], []
    for key, group in sharers.items():
        why_wrong = partial(_why_wrong, group, target, wrong)
        for each, record in group.items():
            verdicts[each] = verdicts[each] or why_wrong(record) or _outranked(each, group)
        if offers := [each for each in group if not verdicts[each]]:
            chosen = max(offers, key=_saved_us)
            records.append(group[chosen])
            shared = f"It shares its key with {chosen.result.name[:60]}, whose record serves both."
            verdicts |= {each: shared for each in group if each is not chosen}
            continue
        for record in (each for each in earlier if each.key == key):
            reason = why_wrong(record)
            withdrawn += [record] * bool(reason)
            fate = f"is removed. {reason}" if reason else "stays."
            verdicts[next(iter(group))] += f" The file's earlier record for it {fate}"

    notes = [f"{each.result.name[:60]}: {_outcome(each, verdicts[each])}" for each in products]
    kept = merge_into_bank(path, records, withdrawn) if records or withdrawn else 0
    if not records:
        return _comments([*notes, f"No record was written{_no_products(products)}."])
    notes.append(f"Wrote {counted(len(records), 'record')} to {path}, and kept {kept} that it had.")
    line = f"export {BANK_VARIABLE}={shlex.quote(str(folder.absolute()))}\n"
    proof = "  " + command_line("prove-bank", [str(folder.absolute()), source])
    return _comments([*notes, _UNPROVEN, proof, "Set this before the program starts:"]) + line


def _record(kernel: Exported) -> BankRecord | None:
    template = kernel.plan.template
    return template.bank_record(kernel.plan.values) if isinstance(template, BankForm) else None


def _why_no_record(kernel: Exported) -> str:
    template, result, record = kernel.plan.template, kernel.result, _record(kernel)
    if template.apply != "bank" or not (isinstance(template, BankForm) and record):
        return template.apply_note
    if kernel.plan.lost_route:
        return kernel.plan.lost_route
    if kernel.status == UNTUNED or not isinstance(result, KernelResult):
        return "It was never tuned."
    if result.is_refuted:
        return result.apply_note
    if result.route != "bank":
        how = "ties with" if result.is_tie else "is slower than"
        return f"Its {kernel.status} tiling {how} the default: {result.gain:.2f}x, {result.timing}."
    faults = template.record_faults(record)
    return f"Its record would not be safe ({faults[0]})." if faults else ""


def _why_wrong(
    sharers: Iterable[Exported], target: Target, wrong: WrongTilings, record: BankRecord
) -> str:
    """A record serves all that share its key, whether it was pinned, tuned or written earlier."""
    for each in sharers if wrong else ():
        plan, stock = each.plan, each.plan.template
        with suppress(InputError):  # no device has run what this product cannot be pinned to
            tiling = pinned_tiling(stock, record.knowledge)
            op = plan.op.model_copy(update={"tiling": None})
            fields, launch = stock.describe(tiling), stock.launch(tiling)
            if reason := wrong.reason(op, target, fields, launch, plan.timing):
                return f"That tiling gave a {reason} for {each.result.name[:60]}."
    return ""


def _outranked(kernel: Exported, sharers: Iterable[Exported]) -> str:
    """What a device has found for a key stands, also where that is to keep the default."""
    for each in sharers if kernel.result.timing != MEASURED else ():
        if each.result.timing == MEASURED and isinstance(each.plan.template, BankForm):
            return f"It shares its key with {each.result.name[:60]}, which was measured."
    return ""


def _saved_us(kernel: Exported) -> float:
    return kernel.result.saved_us if isinstance(kernel.result, KernelResult) else 0.0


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
