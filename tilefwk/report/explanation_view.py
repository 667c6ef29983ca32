"""The terminal's view of one kernel or graph. Strings are to be printed without markup."""

import math
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table

from tilefwk.report.anatomy import Anatomy, BufferUse
from tilefwk.report.configs import configs_table
from tilefwk.report.explanation import Explanation, GraphExplanation
from tilefwk.report.pins import IllegalPin
from tilefwk.report.table import kernel_table, terminal_columns
from tilefwk.report.text import (
    add_row,
    counted,
    gain_text,
    new_table,
    printable,
    range_text,
    stand_in_note,
    time_text,
    wrapped,
)
from tilefwk.serving.plans.routes import ROUTES

_LEVELS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 72
_GANTT_COLUMNS = 24
_TASK_COLUMNS = ("index", "name", "default_us", "time_us", "gain", "busiest", "timing", "apply")
_TITLES = {"cache": "tuned", "tuned": "tuned", "neighbor": "borrowed"}


def kernel_view(explanation: Explanation) -> Iterator[RenderableType]:
    sides = {"default": explanation.default}
    if explanation.chosen.tiling != explanation.default.tiling:
        title = _TITLES.get(explanation.source, explanation.source)
        sides["ordered" if explanation.order else title] = explanation.chosen
    yield printable(f"{explanation.name} ({explanation.kind}, hash {explanation.hash})")
    yield ""
    yield from map(wrapped, explanation.reasons)
    if route := ROUTES.get(explanation.route):
        yield wrapped(f"To apply it: {route.how}.")
    yield ""
    yield _comparison(sides, explanation.timing)
    if explanation.configs:
        yield from ("", configs_table(explanation.configs))
    if explanation.order:
        yield wrapped(f"The new order: {', '.join(map(str, explanation.order))}")
    if explanation.baseline == "stand-in":
        yield wrapped(f"Note that {stand_in_note(explanation.kind)}")
    if explanation.chosen.core_us:
        yield ""
        yield from _loads(sides)


def pin_view(pin: IllegalPin) -> Iterator[RenderableType]:
    yield "The pinned tiling is illegal:"
    yield from (wrapped(f"  {violation}") for violation in pin.violations)
    yield wrapped(f"The nearest legal one, which is used here in its place, changes {pin.changes}:")
    fields = ", ".join(f"{name}: {value}" for name, value in pin.nearest.items())
    yield printable(f"  tiling: {{{fields}}}")


def graph_view(graph: GraphExplanation) -> Iterator[RenderableType]:
    whole = graph.result
    yield printable(f"{whole.name} ({whole.kind}, hash {whole.hash})")
    yield ""
    times = f"{time_text(graph.unfused_us)} us unfused, {time_text(whole.default_us)} us as "
    times += counted(len(graph.schedule), "fused kernel")
    if whole.source == "default":
        yield f"Simulated: {times}. It has not been tuned."
    else:
        gain = gain_text(whole)
        gain += f", range {spread}" if (spread := range_text(whole.gain_range)) else ""
        yield wrapped(f"Simulated: {times}, {time_text(whole.time_us)} us tuned ({gain}).")
    yield ""
    tasks = [
        {
            ">start": time_text(task.start_us),
            "schedule": _gantt_bar(task.start_us / whole.time_us, task.end_us / whole.time_us),
        }
        for task in graph.schedule
    ]
    if tasks:
        yield kernel_table(graph.children, terminal_columns(graph.children, _TASK_COLUMNS), tasks)
    yield "Kernels that overlap share the memory system, and may take longer than alone."


def _comparison(sides: dict[str, Anatomy], timing: str) -> Table:
    anatomies = list(sides.values())
    chosen = anatomies[-1]
    rows: list[tuple[str, Sequence[object]]] = [
        (f"time, us, {timing}", [time_text(each.time_us) for each in anatomies]),
    ]
    if chosen.path:
        rows.append(("path", [each.path for each in anatomies]))
        rows.append(("most keys on a core", [f"{max(a.keys_per_core):,}" for a in anatomies]))
    else:
        rows += [(name, [a.tiling.get(name, "-") for a in anatomies]) for name in chosen.tiling]
    if chosen.bottleneck:
        rows.append(("bound by", [each.bottleneck for each in anatomies]))
        costs = dict.fromkeys(name for each in anatomies for name in each.costs_us)
        rows += [
            (
                f"{name}{' busy' * (name not in ('launch', 'memory'))}, us",
                [time_text(each.costs_us.get(name)) for each in anatomies],
            )
            for name in costs
        ]
    uses = [{buffer.name: _use_text(buffer) for buffer in each.buffers} for each in anatomies]
    rows += [(f"{name} bytes", [each.get(name, "-") for each in uses]) for name in uses[-1]]
    table = new_table("", *(f">{title}" for title in sides))
    for label, cells in rows:
        add_row(table, label, *cells)
    return table


def _use_text(buffer: BufferUse) -> str:
    return f"{buffer.used_bytes:,} of {buffer.capacity_bytes:,} ({buffer.share:.0%})"


def _loads(sides: dict[str, Anatomy]) -> Iterator[str]:
    tallest_us = max(max(each.core_us, default=0.0) for each in sides.values())
    yield "Simulated load per core, a bar each, before memory contention:"
    for title, each in sides.items():
        least, most = (time_text(pick(each.core_us, default=0.0)) for pick in (min, max))
        cores = counted(len(each.core_us), f"{each.core_type} core")
        yield f"  {title:9}{_bars(each.core_us, tallest_us)}"
        yield f"  {'':9}{cores}, {least} to {most} us"


def _bars(times_us: Sequence[float], tallest_us: float) -> str:
    shares = (time_us / tallest_us if tallest_us else 0.0 for time_us in times_us[:_MOST_BARS])
    bars = "".join(_LEVELS[round(share * (len(_LEVELS) - 1))] for share in shares)
    return bars + "..." * (len(times_us) > _MOST_BARS)


def _gantt_bar(start: float, end: float) -> str:
    """`start` and `end` are shares of the whole."""
    first = min(int(start * _GANTT_COLUMNS), _GANTT_COLUMNS - 1)
    last = min(max(math.ceil(end * _GANTT_COLUMNS), first + 1), _GANTT_COLUMNS)
    return "·" * first + "█" * (last - first) + "·" * (_GANTT_COLUMNS - last)
