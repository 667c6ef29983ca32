"""The terminal's views of a whole report. Strings are to be printed without markup."""

import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from rich.console import Console, RenderableType

from tilefwk.base.arithmetic import clamp
from tilefwk.report.advice_view import action_lines, advice_view, from_here, ready_actions
from tilefwk.report.notes import Note, notes_of, total_text, verdict_of
from tilefwk.report.table import (
    RESULT_COLUMNS,
    by_headroom,
    kernel_table,
    legend,
    marks,
    terminal_columns,
)
from tilefwk.report.text import counted, printable, table_of, time_text, wrapped
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.serving.plans.routes import STOCK_ROUTES
from tilefwk.workload.record import Rank

_PIPE_COLUMNS, _PIPE_LINES = 1000, 24  # a pipe has no size, and breaks no line
_MOST_ROWS = 10
_LINES_AROUND_ROWS = 4  # at least: the heading, the table's head and rule, and its marks
_LEAST_ACTIONS = 2  # more are shown only if they need no build
_MOST_TOTALS = 4
_MOST_NOTE_LINES = 4
_HEADROOM_COLUMNS = (
    *("index", "name", "count", "measured_us", "default_us", "time_us", "gain", "gain_range"),
    *("headroom_us", "busiest", "timing", "source", "apply"),
)
_SHOWS_ALL = "(--top 0 shows all)"


class _Brevity(NamedTuple):
    least_rows: int
    note_lines: int
    actions: int
    has_blank_lines: bool
    has_steps: bool  # beside a total of all of them


# The first that fits the screen is taken.
_BREVITIES = (
    _Brevity(5, _MOST_NOTE_LINES, 3, has_blank_lines=True, has_steps=True),
    _Brevity(3, 1, 3, has_blank_lines=False, has_steps=True),
    _Brevity(3, 1, _LEAST_ACTIONS, has_blank_lines=False, has_steps=False),
)


def summary(
    report: Report, *, top: int | None = None, following: Sequence[str] = ()
) -> list[RenderableType]:
    """Show the largest kernels, what to apply and the verdict. `following` are commands to suggest.

    `top` is the number of kernels; 0 shows everything, and None what fits one screen.
    """
    ending = [
        *(printable(f"Next: {from_here(each)}") for each in following),
        wrapped(verdict_of(report)),
    ]
    notes = notes_of(report)

    def view(rows: int, words: Iterable[str]) -> list[RenderableType]:
        table = _table(report.rows, RESULT_COLUMNS, rows, explains=not rows)
        return [_heading(report), *table, *words, *ending]

    if top is not None:
        return view(
            top, _few_words(report, notes, _BREVITIES[0]) if top else _all_words(report, notes)
        )
    for brevity in _BREVITIES:
        words, least_rows = list(_few_words(report, notes, brevity)), brevity.least_rows
        room = -_lines_too_many([*words, *ending]) - _LINES_AROUND_ROWS
        rows = clamp(room, least_rows, _MOST_ROWS)  # no more can fit, and a table is slow to draw
        while (extra := _lines_too_many(parts := view(rows, words))) > 0 and rows > least_rows:
            rows = max(rows - (extra + 1) // 2, least_rows)  # a row may take two lines
        if extra <= 0:
            break
    return parts


def _lines_too_many(parts: Sequence[RenderableType]) -> int:
    """Count the lines that do not fit one screen, with a line left for the next prompt."""
    columns, lines = shutil.get_terminal_size((_PIPE_COLUMNS, _PIPE_LINES))
    console = Console(width=columns, markup=False, highlight=False, emoji=False)
    return sum(len(console.render_lines(part, pad=False)) or 1 for part in parts) + 1 - lines


def overview(report: Report, top: int) -> Iterator[RenderableType]:
    """Show all the advice, the wall clock, the kernels by headroom and every note."""
    yield _heading(report)
    notes = notes_of(report)
    if settings := [each for each in report.advice if each.topic == "settings"]:
        yield from ("", "What to set first:", *advice_view(settings, show_all=True))
    of_server = [note for note in notes if note.topic == "server"]
    yield from _notes(of_server, None)
    if others := [each for each in report.advice if each not in settings]:
        yield from (
            "",
            f"What to do {'next' if settings else 'first'}, by the time that it could save:",
        )
        yield from advice_view(others, show_all=not top)
    yield from _wall_clock(report)
    yield ""
    yield from _table(by_headroom(report.rows), _HEADROOM_COLUMNS, top, explains=True)
    yield from _notes(
        [note for note in notes if note not in of_server], _MOST_NOTE_LINES if top else None
    )
    yield ""
    yield from (wrapped(total_text(report, total)) for total in report.headlines)
    yield wrapped(verdict_of(report))


def _heading(report: Report) -> str:
    sources = Counter(row.source for row in report.rows if not row.children)
    origins = ", ".join(f"{count} {source}" for source, count in sources.most_common())
    return f"{printable(report.soc)}: {counted(sources.total(), 'kernel')} ({origins or 'none'})"


def _table(
    rows: Sequence[KernelResult], columns: Sequence[str], top: int, *, explains: bool
) -> Iterator[RenderableType]:
    if not (shown := rows[: top or None]):
        return
    keys = terminal_columns(shown, columns)
    yield kernel_table(shown, keys)
    if rest := len(rows) - len(shown):
        yield f"... and {rest} more {_SHOWS_ALL}"
    yield from map(wrapped, legend(shown, keys) if explains else [" ".join(marks(shown))])


def _few_words(report: Report, notes: Sequence[Note], brevity: _Brevity) -> Iterator[str]:
    left_out: dict[str, int] = {}
    for note in notes:
        if most := min(note.urgent_lines, brevity.note_lines):
            yield from (wrapped(f"{note.heading}: {line}") for line in note.lines[:most])
            left_out[f"{note.heading.lower()} line"] = len(note.lines) - most
    actions, totals = ready_actions(report.advice), report.headlines
    stock = sum(each.topic in STOCK_ROUTES for each in actions[: brevity.actions])
    shown = actions[: max(stock, _LEAST_ACTIONS)]
    whole = [] if brevity.has_steps else [each for each in totals if not each.name]
    headlines = whole or totals[:_MOST_TOTALS]
    left_out |= {"action": len(actions) - len(shown), "step": len(totals) - len(headlines)}
    hints = [note.hint for note in notes if note.hint]
    hints += [counted(count, f"more {what}") for what, count in left_out.items() if count > 0]
    if hints:
        yield wrapped(f"Also: {', '.join(hints)} {_SHOWS_ALL}.")
    gap = [""] * brevity.has_blank_lines
    if shown:
        yield from (*gap, "What to apply:")
    for number, action in enumerate(shown, 1):
        yield from action_lines(number, action, is_brief=True)
    yield from gap
    yield from (wrapped(total_text(report, total)) for total in headlines)


def _all_words(report: Report, notes: Sequence[Note]) -> Iterator[str]:
    yield from _notes(notes, None)
    if actions := ready_actions(report.advice):
        yield from ("", "What to apply:")
        yield from advice_view(actions, show_all=True)
    yield ""
    yield from (wrapped(total_text(report, total)) for total in report.headlines)


def _notes(notes: Sequence[Note], most: int | None) -> Iterator[str]:
    for note in notes:
        yield ""
        if not note.urgent_lines:
            yield wrapped(f"{note.heading}:")
        start = f"{note.heading}: " if note.urgent_lines else "  "
        yield from (wrapped(start + line) for line in note.lines[:most])
        if most and note.lines[most:]:
            yield f"  ... and {len(note.lines) - most} more {_SHOWS_ALL}"


def _wall_clock(report: Report) -> Iterator[RenderableType]:
    if not (profile := report.profile):
        return
    if not (clock := profile.wall_clock):
        yield wrapped(f"No split of the wall clock: {profile.wall_clock_note}.")
        return
    parts = {
        "compute": clock.compute_us,
        "exposed communication": clock.exposed_communication_us,
        "idle": clock.idle_us,
    }
    yield ""
    whose = f" of rank {profile.shown.rank}" * bool(profile.ranks[1:])
    total = time_text(clock.total_us)
    yield f"Wall clock{whose}, measured: {total} us. Tilings change only the compute."
    for name, part_us in parts.items():
        yield f"  {name:22}{time_text(part_us):>12} us {part_us / (clock.total_us or 1):6.1%}"
    if profile.ranks[1:]:
        yield ""
        yield table_of([_rank_cells(each, profile.late_rank) for each in profile.ranks])


def _rank_cells(rank: Rank, late_rank: int | None) -> dict[str, str]:
    times_us = rank.to_json()
    return {
        ">rank": str(times_us.pop("rank")),
        **{f">{name.replace('_', ' ')}": time_text(each) for name, each in times_us.items()},
        "late": "yes" * (rank.rank == late_rank),
    }
