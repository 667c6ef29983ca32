"""The folder for `TUNE_BANK_PATH`: a record for each product that gains from one."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tilefwk.base.commands import command_line
from tilefwk.cache.key import MEASURED
from tilefwk.kinds.bank_file import BANK_VARIABLE, BankRecord, bank_path, merge_into_bank, read_bank
from tilefwk.kinds.protocols import BankForm
from tilefwk.kinds.registry import kind_named
from tilefwk.kinds.target import Target
from tilefwk.report.export.kernels import UNTUNED, Exported
from tilefwk.report.text import counted, printable
from tilefwk.serving.device_findings import DeviceFindings

_MOST_NAMED = 5
_UNPROVEN = "No bank of tilefwk's has run on an NPU yet. Check the numbers and the gain on yours:"


def write_bank(
    kernels: Sequence[Exported],
    target: Target,
    wrong: DeviceFindings,
    folder: Path,
    source: str,
    **inputs: str,
) -> str:
    """Returns what was done, as shell comments, and then the line to set."""
    path = bank_path(folder.absolute(), target.chip)
    refuted = [(each, wrong.against_record(each, target)) for each in read_bank(path)]
    withdrawn = [record for record, reason in refuted if reason]
    products = [each for each in kernels if kind_named(each.result.kind).has_bank]
    verdicts = {each: _why_no_record(each) for each in products}
    sharers: dict[bytes, dict[Exported, BankRecord]] = defaultdict(dict)
    for each in products:
        if each.plan.template.apply == "bank" and (record := _record(each)):
            sharers[record.key][each] = record

    records = []
    for group in sharers.values():
        verdicts |= {each: verdicts[each] or _outranked(each, group) for each in group}
        if not (offers := [each for each in group if not verdicts[each]]):
            continue
        chosen = max(offers, key=lambda each: each.result.saved_us)
        records.append(group[chosen])
        shared = f"It shares its key with {chosen.result.name[:60]}, whose record serves both."
        verdicts |= {each: shared for each in group if each is not chosen}

    notes = list(_outcomes(verdicts))
    notes += [
        "{m}x{n}x{k}: ".format_map(record.info) + f"The earlier record for it is removed. {why}"
        for record, why in refuted
        if why
    ]
    kept = merge_into_bank(path, records, withdrawn) if records or withdrawn else 0
    if not records:
        return _comments([*notes, f"No record was written{_no_products(products)}."])
    notes.append(f"Wrote {counted(len(records), 'record')} to {path}, and kept {kept} that it had.")
    line = f"export {BANK_VARIABLE}={shlex.quote(str(folder.absolute()))}\n"
    proof = "  " + command_line("prove-bank", [str(folder.absolute()), source], **inputs)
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
    if kernel.status == UNTUNED:
        return "It was never tuned."
    if result.is_refuted:
        return result.apply_note
    if result.route != "bank":
        how = "ties with" if result.is_tie else "is slower than"
        return f"Its {kernel.status} tiling {how} the default: {result.gain:.2f}x, {result.timing}."
    faults = template.record_faults(record)
    return f"Its record would not be safe ({faults[0]})." if faults else ""


def _outranked(kernel: Exported, sharers: Iterable[Exported]) -> str:
    """Says so if a measured kernel has this simulated one's key, and thus decides it."""
    for each in sharers if kernel.result.timing != MEASURED else ():
        if each.result.timing == MEASURED:
            return f"It shares its key with {each.result.name[:60]}, which was measured."
    return ""


def _outcomes(verdicts: Mapping[Exported, str]) -> Iterator[str]:
    """Yield a line for each product, but one for all if many have no record for the same reason."""
    alike = Counter(verdicts.values())
    for kernel, refusal in verdicts.items():
        name = kernel.result.name[:60]
        if refusal and alike[refusal] > _MOST_NAMED:
            name += f" and {alike.pop(refusal) - 1} more"
        elif refusal not in alike:
            continue
        yield f"{name}: {_outcome(kernel, refusal)}"


def _outcome(kernel: Exported, refusal: str) -> str:
    if refusal:
        return f"no record. {refusal}"
    result, plan = kernel.result, kernel.plan
    words = [f"a record, {result.gain:.2f}x"]
    words.append("measured" if result.timing == MEASURED else "only simulated")
    words += ["against a stand-in for the default"] * (plan.baseline == "stand-in")
    words += ["and uncertain, so worth measuring"] * result.is_worth_measuring
    return " ".join([f"{', '.join(words)}.", *result.caveats, plan.apply_note])


def _no_products(products: Sequence[Exported]) -> str:
    return "" if products else ": the input has no matmul"


def _comments(notes: Sequence[str]) -> str:
    return "".join(f"# {printable(note)}\n" for note in notes)
