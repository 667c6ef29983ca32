"""The terminal's view of a comparison. Strings are to be printed without markup."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType

from tilefwk.report.comparison import Comparison, KernelChange, SliceChange
from tilefwk.report.text import counted, table_of, time_text, wrapped
from tilefwk.workload.record import WallClock

_WALL_CLOCK = {
    "compute": "compute_us",
    "exposed communication": "exposed_communication_us",
    "idle": "idle_us",
    "wall clock": "total_us",
}


def comparison_view(comparison: Comparison, top: int) -> Iterator[RenderableType]:
    """`top` 0 shows every kernel that changed."""
    yield wrapped(headline(comparison))
    steps = f"{comparison.old_steps} and {comparison.new_steps} {comparison.phase}".strip()
    if comparison.is_per_step:
        yield wrapped(f"The inputs hold {steps} steps, so all times and counts are of one step.")
    elif comparison.old_steps and comparison.new_steps:
        yield wrapped(f"Each input holds {counted(comparison.new_steps, 'step')}.")
    yield from map(wrapped, comparison.notes)
    if comparison.subject:
        yield wrapped(f"The figures are those of {comparison.subject}, which grew most.")
        yield ""
        slices = sorted(comparison.slices, key=lambda each: -(each.change_percent or 0.0))
        yield table_of(list(map(_slice_cells, slices[: top or None])))
    if comparison.old_wall_clock and comparison.new_wall_clock:
        yield ""
        yield _wall_clock(comparison.old_wall_clock, comparison.new_wall_clock)
    changed = [each for each in comparison.kernels if each.change != "same"]
    yield ""
    if not changed:
        yield "No kernel changed."
        return
    yield table_of([_cells(each) for each in changed[: top or None]], spare=("part",))
    if rest := len(changed[top:] if top else ()):
        yield f"... and {rest} more (--top 0 shows all)"
    counts = Counter(each.change for each in comparison.kernels)
    yield ""
    tally = ", ".join(f"{count:,} {change}" for change, count in counts.most_common())
    yield wrapped(f"{counted(len(comparison.kernels), 'kernel')}: {tally}.")
    yield wrapped("Old and new are us a launch. The change is in us over all launches.")


def headline(comparison: Comparison) -> str:
    old, new, percent = comparison.old_us, comparison.new_us, comparison.change_percent
    share = "" if percent is None else f", {percent:+.2f}%"
    return (
        f"Sum of all durations, {comparison.timing}: {time_text(old)} us, then {time_text(new)} us "
        f"({_signed(comparison.change_us)} us{share})."
    )


def _wall_clock(old: WallClock, new: WallClock) -> RenderableType:
    parts = ((name, getattr(old, at), getattr(new, at)) for name, at in _WALL_CLOCK.items())
    return table_of(
        [
            {
                "part": name,
                ">old us": time_text(old_us),
                ">new us": time_text(new_us),
                ">change": _signed(new_us - old_us),
            }
            for name, old_us, new_us in parts
        ]
    )


def _slice_cells(each: SliceChange) -> dict[str, str]:
    return {
        ">rank": str(each.rank),
        "steps": each.phase,
        ">old us": time_text(each.old_us),
        ">new us": time_text(each.new_us),
        ">change": "" if each.change_percent is None else f"{each.change_percent:+.2f}%",
    }


def _cells(kernel: KernelChange) -> dict[str, str]:
    counts = dict.fromkeys(f"{round(each, 2):,}" for each in (kernel.old_count, kernel.new_count))
    return {
        "kernel": kernel.name[:60],
        ">count": " to ".join(each.removesuffix(".0") for each in counts),
        ">old": time_text(kernel.old_us),
        ">new": time_text(kernel.new_us),
        ">change": _signed(kernel.change_us),
        "why": kernel.change,
        "part": "" if kernel.part == "kernel" else kernel.part,
    }


def _signed(change_us: float) -> str:
    return f"{'-' if change_us <= -0.005 else '+'}{time_text(abs(change_us))}"
