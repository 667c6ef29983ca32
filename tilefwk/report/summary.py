"""The terminal's view of a report: a short table, the totals, and what was assumed or left out."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from rich.console import RenderableType
from rich.table import Table

from tilefwk.cache.key import MEASURED
from tilefwk.kinds.registry import kind_named
from tilefwk.report.advice_view import advice_view
from tilefwk.report.device_use import custom_lines, device_lines
from tilefwk.report.rows import by_weight
from tilefwk.report.text import (
    APPLY_MEANINGS,
    TIE_NOTE,
    UNDER_ROOFLINE_NOTE,
    WORTH_MEASURING_NOTE,
    counted,
    gain_text,
    printable,
    range_text,
    ratio_text,
    stand_in_note,
    stored_gain_text,
    table_of,
    time_text,
    wrapped,
)
from tilefwk.serving.plans.advice import BOUND
from tilefwk.serving.plans.gains import gain_of
from tilefwk.serving.plans.kernel import UNCHANGED
from tilefwk.serving.plans.results import FlagStudy, KernelResult, Report
from tilefwk.workload import ProfileSummary

_MOST_NOTES = 4
_MOST_SAVERS = 3
_MOST_STEPS = 12
_MOST_PRODUCTS = 12
_DOUBTFUL_GAIN = 1.5  # published gains of tuning on real chips are near 1.2x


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
        shown = _with_children(kernels)
        yield ""
        yield (table := _table(shown, show_source and len(sources) > 1))
        headers = {column.header for column in table.columns}
        if rest := len(report.kernels) - len(kernels):
            yield f"... and {rest} more (--top 0 shows all)"
        if all(kernel.is_tie for kernel in shown) and (savers := _best_savers(report)):
            yield ""
            yield "The biggest kernels have nothing to gain. Tuning saves most on these:"
            yield (table := _table(savers, show_source and len(sources) > 1))
            headers |= {column.header for column in table.columns}
            shown += savers
        yield ""
        yield from map(wrapped, _totals(report))
        if report.memory:
            yield wrapped(f"Memory in the largest step: {report.memory.text}.")
        yield from map(wrapped, _legend(shown, headers))
        yield from map(wrapped, _banks(report, _MOST_PRODUCTS if top else None))
        yield from map(wrapped, _refutations(report, most_notes))
        yield from map(wrapped, _assumptions(report, most_notes))
    yield from map(wrapped, _first([f"Warning: {each}" for each in report.warnings], most_notes))
    yield from map(printable, custom_lines(report, top or None))
    if report.device:
        yield from map(wrapped, device_lines(report.device, most_notes))
    yield from map(wrapped, _skipped(report, profile, most_notes))
    if report.flag_study:
        yield ""
        yield from _flags(report.flag_study)
    if gains := [each for each in report.advice if each.basis != BOUND]:
        yield from ("", "What to apply:")
        yield from advice_view(gains, show_all=True)
    if steps := list(_steps(report)):
        yield ""
        yield from map(wrapped, _first(steps, _MOST_STEPS if top else None))


def _with_children(kernels: Sequence[KernelResult]) -> list[KernelResult]:
    return [
        each
        for kernel in kernels
        for each in (kernel, *(replace(k, name=f"  {k.name}") for k in kernel.children))
    ]


def _best_savers(report: Report) -> list[KernelResult]:
    """A graph's kernels stand for themselves here, with their counts in the whole workload."""
    kernels = [kernel for kernel in report.kernels if not kernel.children] + [
        replace(child, count=graph.count * child.count)
        for graph in report.kernels
        for child in graph.children
    ]
    savers = sorted((each for each in kernels if each.saved_us), key=lambda each: -each.saved_us)
    return savers[:_MOST_SAVERS]


def _table(kernels: Sequence[KernelResult], show_source: bool) -> Table:
    hidden = set() if show_source else {"source"}
    if all(kernel.source in UNCHANGED for kernel in kernels):
        hidden |= {">tuned", ">gain", "apply"}
    rows = [_cells(kernel) | dict.fromkeys(hidden, "") for kernel in kernels]
    return table_of(rows, spare=(">range", ">profile", ">count", ">roofline"))


def _cells(kernel: KernelResult) -> dict[str, str]:
    marks = "*" * (kernel.baseline == "stand-in") + "m" * (kernel.timing == MEASURED)
    return {
        "kernel": kernel.name[:60],
        ">count": str(kernel.count),
        ">profile": "" if kernel.measured_us is None else time_text(kernel.measured_us),
        ">default": f"{time_text(kernel.default_us)}{marks or ' '}",
        ">tuned": time_text(kernel.time_us) + "p" * (kernel.source == "pinned"),
        ">gain": gain_text(kernel),
        ">range": range_text(kernel.gain_range),
        ">roofline": ratio_text(kernel.time_us, kernel.bound_us) if kernel.bound_us else "",
        "apply": _worth_applying(kernel),
        "source": kernel.source,
        "in NumPy": kernel.executed or "",
    }


def _worth_applying(kernel: KernelResult) -> str:
    """A graph leaves the answer to its kernels."""
    return "" if kernel.children else "fixed" if kernel.source == "fixed" else kernel.route


def _steps(report: Report) -> Iterator[str]:
    for name, part in report.by_step.items():
        yield from _sums(f"Step {name[:60]}", part)


def _sums(heading: str, report: Report) -> Iterator[str]:
    """Measured and simulated times are never added up."""
    for timing, part in report.by_timing.items():
        total = f"{heading}, {timing}: {time_text(part.default_us)} us by default"
        if sources := {kernel.source for kernel in part.kernels} - set(UNCHANGED):
            how = "pinned" if sources == {"pinned"} else "tuned"
            total += f", {time_text(part.time_us)} us {how} ({_total_gain(part)})"
        yield total + "."


def _totals(report: Report) -> Iterator[str]:
    yield from _sums("Total", report)
    for kernel in by_weight(report):
        if kernel.references_us:
            others = ", ".join(f"{n} {time_text(us)}" for n, us in kernel.references_us.items())
            base = f", fused {time_text(kernel.default_us)}" if kernel.children else ""
            if kernel.source != "default":
                how = "pinned" if kernel.source == "pinned" else "tuned"
                base += f", {how} {time_text(kernel.time_us)}"
            yield f"{kernel.name}: {others}{base} us.{_own_gain(kernel)}"


def _own_gain(kernel: KernelResult) -> str:
    """What the vendor's other choices gain over its default is not ours to claim."""
    if kernel.children or kernel.source == "default":
        return ""
    gain = gain_of(min(kernel.references_us.values()), kernel.time_us)
    return f" Over the vendor's best, that is {gain:.2f}x."


def _total_gain(report: Report) -> str:
    spread = range_text(report.gain_range)
    verdict = ", a tie" * report.is_tie + ", worth measuring" * report.is_worth_measuring
    return f"{report.gain:.2f}x{f', range {spread}' * bool(spread)}{verdict}"


def _legend(kernels: Sequence[KernelResult], headers: Container[object]) -> Iterator[str]:
    timings = {kernel.timing for kernel in kernels}
    timing = "simulated, or measured where marked m" if len(timings) > 1 else timings.pop()
    roofline = "; roofline is that time over the chip's limit"
    yield f"Times are us a launch, {timing}{roofline * ('roofline' in headers)}."
    if any(kernel.source == "pinned" for kernel in kernels):
        yield "p: at the tiling that the workload pins, which is never searched."
    if any(kernel.source == "fixed" for kernel in kernels):
        yield "fixed: an op that has a time and no tiling, so there is nothing to tune."
    if "profile" in headers:
        yield "The profile column was measured with the stock kernel, and is the base of no gain."
    if any(0 < (k.measured_us or k.time_us) < k.bound_us for k in kernels):
        yield UNDER_ROOFLINE_NOTE
    yield from sorted({f"* {stand_in_note(k.kind)}" for k in kernels if k.baseline == "stand-in"})
    if any(range_text(kernel.gain_range) for kernel in kernels):
        yield "range: the gain under other plausible constants of the cost model."
    if any(kernel.is_tie and kernel.source not in UNCHANGED for kernel in kernels):
        yield TIE_NOTE
    if any(kernel.is_worth_measuring for kernel in kernels):
        yield WORTH_MEASURING_NOTE
    if any(k.timing != MEASURED and k.default_us > _DOUBTFUL_GAIN * k.time_us for k in kernels):
        yield (
            f"Gains over {_DOUBTFUL_GAIN}x are rare on real chips: "
            "confirm them with --on-device or --measure."
        )
    for way, meaning in APPLY_MEANINGS.items():
        if any(_worth_applying(kernel) == way for kernel in kernels):
            yield f"{way}: {meaning}."


def _banks(report: Report, most: int | None) -> Iterator[str]:
    """Whether a bank reaches each product, whatever there is to gain."""
    names: dict[str, list[str]] = {}
    for kernel in _with_children(by_weight(report)):
        if kind_named(kernel.kind).has_bank and not kernel.is_refuted:
            names.setdefault(kernel.apply_note, []).append(kernel.name.strip()[:60])
    if names:
        yield ""
        yield "Matmuls and the stock operator's knowledge bank:"
    for note, products in names.items():
        yield f"  {', '.join(_first(products, most, '{} more'))}"
        yield f"    {note}"


def _refutations(report: Report, most: int | None) -> Iterator[str]:
    refuted = [kernel for kernel in by_weight(report) if kernel.is_refuted]
    if not refuted:
        return
    claimed_us = sum(each.count * (each.default_us - each.time_us) for each in refuted)
    heading = f"The profile refutes the result for {counted(len(refuted), 'kernel')}"
    yield ""
    yield (
        heading + f", and {time_text(claimed_us)} us of the total's saving" * (claimed_us > 0) + ":"
    )
    yield from _first([f"  {each.name}: {each.apply_note}" for each in refuted], most)


def _assumptions(report: Report, most: int | None) -> Iterator[str]:
    notes = Counter(note for kernel in by_weight(report) for note in kernel.assumed)
    if notes:
        yield ""
        yield "Assumed (to correct one, edit the workload file that `tilefwk import` writes):"
    lines = [f"  {note} ({counted(count, 'kernel')})" for note, count in notes.items()]
    yield from _first(lines, most)


def _skipped(report: Report, profile: ProfileSummary | None, most: int | None) -> Iterator[str]:
    if not report.skipped:
        return
    skipped_us = sum(each.measured_us for each in report.skipped)
    rows = counted(sum(each.count for each in report.skipped), "row" if skipped_us else "op")
    heading = f"Skipped {rows}" + f", {time_text(skipped_us)} us" * bool(skipped_us)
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
        f"  {f'{time_text(time_us)} us{_share(reason, time_us, profile)}, ' * bool(time_us)}"
        f"{', '.join(_first(ops, most and 2, '{} more'))}: {reason}"
        for reason, (ops, time_us) in sorted(reasons.items(), key=lambda item: -item[1][1])
    ]
    yield from _first(lines, most)


def _share(reason: str, time_us: float, profile: ProfileSummary | None) -> str:
    if not profile or not time_us:
        return ""
    if any(each.on_ai_core for each in profile.launches.groups if each.skip_reason == reason):
        return f" ({time_us / profile.ai_core_us:.1%} of AI-core time)"
    return f" ({time_us / profile.total_us:.1%} of all time)"


def _flags(study: FlagStudy) -> Iterator[str]:
    gain = stored_gain_text(study.default_us, study.time_us)
    kernels = counted(study.kernels, "vector kernel")
    yield f"Best AutoFuse flags for {kernels} (simulated gain: {gain}):"
    yield printable(f"  AUTOFUSE_DFX_FLAGS='{study.flags}'")
    if not study.autofuse_kernels:
        yield wrapped("  No kernel here is compiled by AutoFuse, so the flags change nothing.")
    yield wrapped("  `export --format flags` writes them with the switches that turn AutoFuse on.")


def _first(lines: list[str], most: int | None, more: str = "  ... and {} more") -> list[str]:
    if most is None or len(lines) <= most:
        return lines
    return [*lines[:most], more.format(len(lines) - most)]
