"""The terminal's view of a report: a short table, the totals, and what was assumed or left out."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from tilefwk.cache.key import MEASURED
from tilefwk.report.rows import by_weight
from tilefwk.report.text import (
    add_row,
    counted,
    gain_text,
    new_table,
    printable,
    ratio_text,
    time_text,
)
from tilefwk.serving.results import FlagStudy, KernelResult, Report
from tilefwk.workload import ProfileSummary

_MOST_NOTES = 4
_APPLY = {
    "flags": "AutoFuse compiles it: use the flag string, or its own PGO",
    "own-kernel": "set the tiling in a kernel of your own (Ascend C, PyPTO, Triton)",
    "rebuild": "patch the stock operator's host tiling and rebuild it",
}


def summary(
    report: Report, profile: ProfileSummary | None, *, top: int, show_source: bool = False
) -> Iterator[RenderableType]:
    """`top` 0 shows everything. Strings are to be printed without markup."""
    kernels = by_weight(report)[: top or None]
    most_notes = _MOST_NOTES if top else None
    sources = Counter(kernel.source for kernel in report.kernels)
    origins = ", ".join(f"{count} {source}" for source, count in sources.most_common())
    yield f"{printable(report.soc)}: {counted(len(report.kernels), 'kernel')} ({origins or 'none'})"
    if kernels:
        yield ""
        yield _table(kernels, show_source)
        if rest := len(report.kernels) - len(kernels):
            yield f"... and {rest} more (--top 0 shows all)"
        yield ""
        yield from _totals(report)
        yield from map(printable, _legend(kernels))
        yield from map(printable, _assumptions(report, most_notes))
    yield from map(printable, _skipped(report, profile, most_notes))
    if report.flag_study:
        yield ""
        yield from _flags(report.flag_study)


def _table(kernels: Sequence[KernelResult], show_source: bool) -> Table:
    rows = [
        _cells(each, indent)
        for kernel in kernels
        for each, indent in [(kernel, ""), *((child, "  ") for child in kernel.children)]
    ]
    hidden = set() if show_source else {"source"}
    if all(kernel.measured_us is None for kernel in kernels):
        hidden.add(">profile")
    if all(kernel.executed is None for kernel in kernels):
        hidden.add("in NumPy")
    if all(kernel.source == "default" for kernel in kernels):
        hidden |= {">tuned", ">gain", "apply"}
    headers = [header for header in rows[0] if header not in hidden]
    table = new_table(*headers)
    for row in rows:
        add_row(table, *(row[header] for header in headers))
    return table


def _cells(kernel: KernelResult, indent: str) -> dict[str, str]:
    marks = "*" * (kernel.baseline == "stand-in") + "m" * (kernel.timing == MEASURED)
    return {
        "kernel": indent + kernel.name[:60],
        ">count": str(kernel.count),
        ">profile": time_text(kernel.measured_us),
        ">default": f"{time_text(kernel.default_us)}{marks or ' '}",
        ">tuned": time_text(kernel.time_us),
        ">gain": gain_text(kernel.default_us, kernel.time_us),
        ">roofline": ratio_text(kernel.time_us, kernel.bound_us),
        "apply": kernel.apply,
        "source": kernel.source,
        "in NumPy": kernel.executed or "",
    }


def _totals(report: Report) -> Iterator[str]:
    """Measured and simulated times are never added up."""
    for timing in sorted({kernel.timing for kernel in report.kernels}):
        part = Report(report.soc, tuple(k for k in report.kernels if k.timing == timing), ())
        total = f"Total, {timing}: {time_text(part.default_us)} us by default"
        if any(kernel.source != "default" for kernel in part.kernels):
            gain = part.default_us / part.time_us if part.time_us else 1.0
            is_tie = gain_text(part.default_us, part.time_us) == "tie"
            total += f", {time_text(part.time_us)} us tuned ({gain:.2f}x{', a tie' * is_tie})"
        yield total + "."
    for kernel in by_weight(report):
        if kernel.references_us:
            others = ", ".join(f"{n} {time_text(us)}" for n, us in kernel.references_us.items())
            base = f"fused {time_text(kernel.default_us)}, " if kernel.children else ""
            yield printable(f"{kernel.name}: {others}, {base}tuned {time_text(kernel.time_us)} us.")


def _legend(kernels: Sequence[KernelResult]) -> Iterator[str]:
    timing = "simulated, or measured where marked m"
    if all(kernel.timing != MEASURED for kernel in kernels):
        timing = "simulated"
    yield f"Times are us a launch, {timing}; roofline is that time over the chip's limit."
    if any(kernel.measured_us is not None for kernel in kernels):
        yield "The profile column was measured with the stock kernel, and is the base of no gain."
    if any(kernel.baseline == "stand-in" for kernel in kernels):
        yield "* The vendor's rule is not published, so a strong rule stands in as the default."
    for way, meaning in _APPLY.items():
        if any(kernel.apply == way for kernel in kernels):
            yield f"{way}: {meaning}."


def _assumptions(report: Report, most: int | None) -> Iterator[str]:
    notes = Counter(note for kernel in by_weight(report) for note in kernel.assumed)
    if notes:
        yield ""
        yield "Assumed (`tilefwk import` writes a workload file in which to correct them):"
    lines = [f"  {note} ({counted(count, 'kernel')})" for note, count in notes.items()]
    yield from _first(lines, most)


def _skipped(report: Report, profile: ProfileSummary | None, most: int | None) -> Iterator[str]:
    if not report.skipped:
        return
    skipped_us = sum(each.measured_us for each in report.skipped)
    rows = counted(sum(each.count for each in report.skipped), "row")
    heading = f"Skipped {rows}, {time_text(skipped_us)} us"
    if profile and profile.ai_core_us:
        covered_us = sum(each.count * (each.measured_us or 0) for each in report.kernels)
        heading += f"; the kernels cover {covered_us / profile.ai_core_us:.1%} of AI-core time"
    yield ""
    yield heading + ":"
    reasons: dict[str, tuple[list[str], float]] = {}
    for each in report.skipped:
        ops, time_us = reasons.get(each.reason, ([], 0.0))
        reasons[each.reason] = ([*ops, each.op], time_us + each.measured_us)
    lines = [
        f"  {time_text(time_us)} us, {', '.join(_first(ops, most and 2, '{} more'))}: {reason}"
        for reason, (ops, time_us) in sorted(reasons.items(), key=lambda item: -item[1][1])
    ]
    yield from _first(lines, most)


def _flags(study: FlagStudy) -> Iterator[str]:
    gain = gain_text(study.default_us, study.time_us)
    kernels = counted(study.kernels, "vector kernel")
    yield f"Best AutoFuse flags for the {kernels} (their own simulated gain there: {gain}):"
    yield printable(f"  AUTOFUSE_DFX_FLAGS='{study.flags}'")
    if not study.autofuse_kernels:
        yield "  No kernel here is compiled by AutoFuse, so the flags change nothing until one is."


def _first(lines: list[str], most: int | None, more: str = "  ... and {} more") -> list[str]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], more.format(len(lines) - most)]
