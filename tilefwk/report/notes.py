"""All that a report says in words: its caveats, its totals and its verdict.

The terminal, the dashboard and the HTML file print these same sentences.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilefwk.cache.key import MEASURED
from tilefwk.kinds.registry import kind_named
from tilefwk.report.text import (
    counted,
    long_time_text,
    range_text,
    share_text,
    stored_gain_text,
    tiling_text,
    time_text,
)
from tilefwk.serving.plans.gains import gain_of
from tilefwk.serving.plans.kernel import UNCHANGED
from tilefwk.serving.plans.results import FACTS, DeviceUse, KernelResult, Report, Total
from tilefwk.serving.plans.routes import STOCK_ROUTES
from tilefwk.workload import ProfileSummary

_MOST_LACKS = 3
_MOST_NAMES = 3
_MOST_PRODUCTS = 12
_DOUBTFUL_GAIN = 1.5  # published gains of tuning on real chips are near 1.2x


@dataclass(frozen=True)
class Note:
    topic: str
    heading: str
    lines: Sequence[str]
    urgent_lines: int = 0  # how many of them even the shortest view shows
    hint: str = ""  # by which that view mentions a note that it leaves out


def notes_of(report: Report) -> list[Note]:
    rows = report.rows
    refuted = [row for row in rows if row.is_refuted and not row.graph] or [
        row for row in rows if row.is_refuted
    ]
    assumed = _by_text((text, row) for row in rows for text in row.assumed)
    notes = [
        *(
            Note(name, FACTS[name], fact.text.splitlines(), 2)
            for name, fact in report.facts.items()
        ),
        Note(
            "profile", "Profile", list(_profile_lines(report.profile)) if report.profile else (), 2
        ),
        Note("caveats", "Caveat", _by_text((text, r) for r in rows for text in r.caveats), 3),
        Note("warnings", "Warning", [*report.warnings, *_doubts(rows)], 2),
        Note("tilings", "Tiling", list(_custom_tilings(rows)), 3),
        Note("device", "Device", list(_device_lines(report.device)) if report.device else (), 4),
        Note(
            "refuted",
            "Refuted, and so counted in no total",
            [f"{row.name}: {row.apply_note}" for row in refuted],
            hint=counted(len(refuted), "refuted result"),
        ),
        Note(
            "assumed",
            "Assumed (to correct one, edit the workload file that `tilefwk import` writes)",
            assumed,
            hint=counted(len(assumed), "assumption"),
        ),
        _skipped(report),
        Note("references", "Other yardsticks", list(_references(rows))),
        Note("banks", "Matmuls and the stock operator's knowledge bank", _banks(rows)),
        *_flags(report),
    ]
    return [note for note in notes if note.lines]


def names_text(names: Iterable[str], most: int = _MOST_NAMES) -> str:
    distinct = [name[:60] for name in dict.fromkeys(names)]
    return ", ".join(distinct[:most]) + f" and {len(distinct) - most} more" * bool(distinct[most:])


def _by_text(said: Iterable[tuple[str, KernelResult]], most: int = _MOST_NAMES) -> list[str]:
    """Say each text once, with the kernels that it holds for."""
    names: dict[str, list[str]] = {}
    for text, row in said:
        names.setdefault(text, []).append(row.name)
    return [f"{names_text(own, most)}: {text}" for text, own in names.items()]


def _doubts(rows: Sequence[KernelResult]) -> Iterator[str]:
    if fast := [row.name for row in rows if 0 < (row.measured_us or 0) < row.bound_us]:
        yield (
            f"{names_text(fast)}: a profiled time under the roofline comes from L2, or its shape "
            "or chip is wrong."
        )
    gaining = (row for row in rows if row.saved_us and row.route and row.timing != MEASURED)
    if large := [row.name for row in gaining if row.gain > _DOUBTFUL_GAIN]:
        yield (
            f"{names_text(large, 1)}: gains over {_DOUBTFUL_GAIN}x are rare on real chips; "
            "confirm them with --on-device or --measure."
        )


def _custom_tilings(rows: Sequence[KernelResult]) -> Iterator[str]:
    """List the tilings of custom kernels, which are all that their user needs."""
    for row in rows:
        if not kind_named(row.kind).record.has_model:
            how = row.source + ", untimed" * (not row.is_timed)
            yield f"{row.name} ({how}): {tiling_text(row.tiling)}"


def _device_lines(device: DeviceUse) -> Iterator[str]:
    shares = ", ".join(f"device {name}: {runs:,}" for name, runs in device.runs_by_device.items())
    shares = f" ({shares})" * (len(device.runs_by_device) > 1)
    yield f"{counted(device.runs, 'new run')}, within a budget of {device.budget:,}{shares}."
    if tag := device.toolchain:
        yield (
            f"The times are kept under the toolchain tag {tag}; "
            "give it in --toolchain or TILEFWK_TOOLCHAIN."
        )
    labels: dict[str, list[str]] = {}
    for label, reason in device.unmeasured.items():
        labels.setdefault(reason, []).append(label)
    for reason, names in labels.items():
        yield f"Not measured: {names_text(names, 1)}: {reason}"
    if device.failures:
        yield f"{counted(len(device.failures), 'tiling')} failed (see --retry-failed)."
    counts = Counter((each.kernel, each.reason) for each in device.failures)
    examples = {(each.kernel, each.reason): each.tiling for each in reversed(device.failures)}
    for (kernel, reason), count in counts.most_common():
        more = f" and {count - 1} more" * (count > 1)
        yield f"{kernel}, {tiling_text(examples[kernel, reason])}{more}: {reason}"


def _profile_lines(profile: ProfileSummary) -> Iterator[str]:
    """Say what the profile holds, where that is more than one rank's one step."""
    shown, ranks = profile.shown, profile.ranks
    if ranks[1:]:
        yield f"Counts are of all {len(ranks)} ranks. {profile.why_late or 'No rank is late.'}"
    steps = [
        f"{counted(each.steps, f'{each.name} step'.strip())} of "
        f"{time_text(sum(each.totals_us) / each.steps)} us"
        for each in shown.phases
        if each.steps
    ]
    if shown.steps > 1:
        yield f"It holds {' and '.join(steps)}, as sums of durations."


def _skipped(report: Report) -> Note:
    profile = report.profile
    skipped_us = sum(each.measured_us for each in report.skipped)
    rows = counted(sum(each.count for each in report.skipped), "row" if skipped_us else "op")
    heading = f"Skipped {rows}" + f", {time_text(skipped_us)} us" * bool(skipped_us)
    if profile and profile.ai_core_us:
        covered_us = sum(each.count * (each.measured_us or 0) for each in report.kernels)
        heading += f"; the kernels cover {covered_us / profile.ai_core_us:.1%} of AI-core time"
    reasons: dict[str, tuple[list[str], float]] = {}
    for each in report.skipped:
        ops, time_us = reasons.get(each.reason, ([], 0.0))
        reasons[each.reason] = ([*ops, each.op], time_us + each.measured_us)
    lines = [
        f"{time_text(time_us)} us{_share(reason, time_us, profile)}, " * bool(time_us)
        + f"{names_text(ops, _MOST_PRODUCTS)}: {reason}"
        for reason, (ops, time_us) in sorted(reasons.items(), key=lambda item: -item[1][1])
    ]
    return Note("skipped", heading, lines, hint=f"{rows} skipped")


def _share(reason: str, time_us: float, profile: ProfileSummary | None) -> str:
    if not profile or not time_us:
        return ""
    groups = (each for rank in profile.ranks for each in rank.groups)
    if any(each.on_ai_core for each in groups if each.skip_reason == reason):
        return f" ({time_us / profile.ai_core_us:.1%} of AI-core time)"
    return f" ({time_us / profile.total_us:.1%} of all time)"


def _references(rows: Sequence[KernelResult]) -> Iterator[str]:
    """Set each kernel beside the vendor's other choices, whose gain is not ours to claim."""
    for row in rows:
        if not row.references_us:
            continue
        is_changed = row.source not in UNCHANGED
        times_us = row.references_us | ({"fused": row.default_us} if row.children else {})
        times_us |= {"chosen": row.time_us} if is_changed else {}
        times = ", ".join(f"{name} {time_text(time_us)}" for name, time_us in times_us.items())
        gain = gain_of(min(row.references_us.values()), row.time_us)
        own = f" Over the vendor's best, that is {gain:.2f}x." * (is_changed and not row.children)
        yield f"{row.name}: {times} us.{own}"


def _banks(rows: Sequence[KernelResult]) -> list[str]:
    """Say whether a bank reaches each product, whatever there is to gain."""
    products = (row for row in rows if kind_named(row.kind).has_bank and not row.is_refuted)
    return _by_text(((row.apply_note, row) for row in products), _MOST_PRODUCTS)


def _flags(report: Report) -> Iterator[Note]:
    if not (study := report.flag_study):
        return
    gain = stored_gain_text(study.default_us, study.time_us)
    kernels = counted(study.kernels, "vector kernel")
    if not study.autofuse_kernels:
        lines = ["No kernel here is compiled by AutoFuse, so its flags change nothing."]
    elif gain == "tie":
        lines = [f"No setting of them gains anything on {kernels}."]
    else:
        lines = [
            f"They alone gain {gain} on {kernels}, simulated; `export --format flags` writes them.",
            f"AUTOFUSE_DFX_FLAGS='{study.flags}'",
        ]
    yield Note(
        "flags",
        "AutoFuse's flags",
        lines,
        hint=f"AutoFuse flags that gain {gain}" * bool(lines[1:]),
    )


def total_gain_text(gain: float) -> str:
    """Print a total's gain, with a third digit where two would hide or distort it."""
    return f"{gain:.{3 if 0.0005 <= abs(gain - 1) < 0.02 else 2}f}x"


def lacks_text(report: Report, total: Total) -> str:
    """Return the clause that names the skipped ops of a model's step, if it has any."""
    names = list(dict.fromkeys(each.op[:40] for each in report.skipped if total.name in each.steps))
    more = f" and {len(names) - _MOST_LACKS} more" * (len(names) > _MOST_LACKS)
    return f", without the skipped {', '.join(names[:_MOST_LACKS])}{more}" if names else ""


def total_text(report: Report, total: Total) -> str:
    """Describe a total, and lead with what stock software gets."""
    heading = f"{f'Step {total.name[:60]}' if total.name else 'Total'}, {total.timing}"
    default = f"{long_time_text(total.default_us)} by default{lacks_text(report, total)}"
    if total.is_untuned:
        return f"{heading}: {default}."
    gains = f"{total_gain_text(total.stock_gain)} stock"
    if total_gain_text(total.gain) != total_gain_text(total.stock_gain):
        gains += f", {total_gain_text(total.gain)} in all"
    if spread := range_text(total.gain_range):
        gains += f" ({spread}{', worth measuring' * total.is_worth_measuring})"
    return f"{heading}: {gains}; {default}."


def verdict_of(report: Report) -> str:
    """Say in one sentence what the user gets with no build of any kind."""
    totals = [each for each in report.headlines if not each.name] or report.headlines
    settings = sum(each.topic == "settings" for each in report.advice)
    first = f"correct {counted(settings, 'setting')} of the serve command; beyond that, "
    trial = report.recording and report.recording.trial
    measured = ""
    if trial and trial.gain and trial.is_confirmed:
        measured = f"its trial measured {trial.gain:.3f}x on decode steps, by order; "
    if report.server and report.server.measured:
        measured = "tune-server has measured its settings, as above; of its kernels, "
    return f"Verdict: {first * bool(settings)}{measured}{_gains_verdict(report, totals)}."


def _gains_verdict(report: Report, totals: Sequence[Total]) -> str:
    if not totals:
        return "no kernel has a time"
    # A server's orders are pinned, so its totals never look untuned.
    is_waiting = "server" in report.facts and report.missed and report.stock_gain == 1
    if is_waiting or all(each.is_untuned for each in totals):
        return "nothing is tuned yet" if report.missed else "there is nothing to tune"
    # Measured gains lead, since they are the ones that are known.
    best = max(totals, key=lambda t: (t.stock_gain > 1 and t.timing == MEASURED, t.stock_gain))
    if best.stock_gain > 1:
        verdict = f"a stock server gains {_gain_in(best, best.stock_gain, totals)}"
        if "server" in report.facts:
            verdict = f"the whole run gains {best.stock_gain:.3f}x, {best.timing}"
        verdict += f", by {' and '.join(best.stock_routes)}"
        if report.profile and report.profile.wall_clock:
            share = sum(each.share for each in report.advice if each.topic in STOCK_ROUTES)
            verdict += f"; that is {share_text(share)} of the wall clock"
        is_unsure = any(r.is_worth_measuring and r.route in STOCK_ROUTES for r in report.rows)
        return verdict + "; measure it first" * is_unsure
    best = max(totals, key=lambda each: each.gain)
    built = f"; new builds would gain {_gain_in(best, best.gain, totals)}"
    return "a stock server has nothing to apply" + built * (total_gain_text(best.gain) != "1.00x")


def _gain_in(total: Total, gain: float, among: Sequence[Total]) -> str:
    is_best = len({each.name for each in among}) > 1
    where = f" in step {total.name[:60]}" * bool(total.name)
    is_part = sum(each.name == total.name for each in among) > 1
    timing = f" on the {total.timing} kernels" if is_part else f", {total.timing}"
    return f"{'up to ' * is_best}{total_gain_text(gain)}{where}{timing}"
