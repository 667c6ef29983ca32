"""The terminal's view of an overview. Strings are to be printed without markup."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from tilefwk.cache.key import MEASURED
from tilefwk.report.advice_view import advice_view
from tilefwk.report.explanation_view import pin_view
from tilefwk.report.overview import Overview, RankedKernel
from tilefwk.report.text import (
    UNDER_ROOFLINE_NOTE,
    counted,
    gain_text,
    printable,
    range_text,
    table_of,
    time_text,
    wrapped,
)
from tilefwk.serving.plans.kernel import UNCHANGED
from tilefwk.workload import Skipped
from tilefwk.workload.record import WallClock

_MOST_SKIPPED = 3


def overview_view(overview: Overview, top: int) -> Iterator[RenderableType]:
    """`top` 0 shows every kernel."""
    yield f"{printable(overview.soc)}: {counted(len(overview.kernels), 'kernel')}"
    if overview.advice:
        yield ""
        yield "What to do first, by the time that it could save:"
        yield from advice_view(overview.advice, show_all=not top)
    if overview.wall_clock:
        yield ""
        yield from _wall_clock(overview.wall_clock)
    elif overview.wall_clock_note:
        yield wrapped(f"No split of the wall clock: {overview.wall_clock_note}.")
    if kernels := overview.kernels[: top or None]:
        yield ""
        yield table_of([_cells(kernel) for kernel in kernels], spare=(">range", ">roofline"))
        if rest := len(overview.kernels) - len(kernels):
            yield f"... and {rest} more (--top 0 shows all)"
        yield ""
        yield from map(wrapped, _legend(kernels))
    if overview.skipped:
        yield wrapped(_skipped(overview.skipped))
    for kernel in overview.kernels:
        if kernel.illegal_pin:
            yield ""
            yield printable(f"Kernel {kernel.index}, {kernel.result.name}")
            yield from pin_view(kernel.illegal_pin)


def _wall_clock(clock: WallClock) -> Iterator[str]:
    parts = {
        "compute": clock.compute_us,
        "exposed communication": clock.exposed_communication_us,
        "idle": clock.idle_us,
    }
    yield f"Wall clock, measured: {time_text(clock.total_us)} us. Tilings change only the compute."
    for name, part_us in parts.items():
        yield f"  {name:22}{time_text(part_us):>12} us {part_us / (clock.total_us or 1):6.1%}"


def _cells(kernel: RankedKernel) -> dict[str, str]:
    is_profiled, pipe = kernel.measured_us is not None, kernel.busiest_pipe
    result = kernel.result
    return {
        ">#": kernel.index,
        "kernel": result.name[:60],
        ">count": str(result.count),
        ">profile": time_text(kernel.measured_us) if is_profiled else "",
        ">time": ""
        if is_profiled
        else time_text(result.time_us) + "m" * (result.timing == MEASURED),
        ">roofline": time_text(kernel.bound_us),
        ">headroom": time_text(kernel.headroom_us),
        "busiest pipe": f"{pipe.name} {pipe.share:.0%}" if pipe else "",
        "bound by": "" if pipe else kernel.bottleneck or "",
        ">gain": gain_text(result).strip("-"),
        ">range": range_text(result.gain_range),
    }


def _legend(kernels: Sequence[RankedKernel]) -> Iterator[str]:
    profiled = [kernel for kernel in kernels if kernel.measured_us is not None]
    if profiled:
        yield (
            "Times are us. Headroom is count x (profile - roofline): the most that rewriting a "
            "kernel could save. The profile and busiest pipe columns were measured."
        )
    if len(profiled) < len(kernels):
        yield (
            "Times are us a launch, simulated, or measured where marked m. Headroom is "
            "count x (time - roofline): the most that any change to a kernel could save."
        )
    if any(kernel.headroom_us is not None and kernel.headroom_us < 0 for kernel in kernels):
        yield UNDER_ROOFLINE_NOTE
    if any(kernel.result.source not in UNCHANGED for kernel in kernels):
        yield (
            "Gain is that of the tiling over the default one, never over the profile; range is "
            "that gain under other plausible constants. A tie is not worth applying."
        )
    else:
        yield "None of these kernels has been tuned."


def _skipped(skipped: Sequence[Skipped]) -> str:
    largest = sorted(skipped, key=lambda each: -each.measured_us)
    shown = ", ".join(
        each.op[:40] + f" {time_text(each.measured_us)} us" * bool(each.measured_us)
        for each in largest[:_MOST_SKIPPED]
    )
    rows = counted(sum(each.count for each in skipped), "skipped row")
    total_us = sum(each.measured_us for each in skipped)
    total = f" of {time_text(total_us)} us" * bool(total_us and len(skipped) > 1)
    return f"Not ranked: {rows}{total}: {shown}{', ...' if skipped[_MOST_SKIPPED:] else '.'}"
