"""The terminal's views of a whole report. Strings are to be printed without markup."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from tilefwk.report.advice_view import action_lines, advice_view, ready_actions
from tilefwk.report.notes import Note, notes_of, total_text, verdict_of
from tilefwk.report.table import RESULT_COLUMNS, kernel_table, legend, marks, terminal_columns
from tilefwk.report.text import counted, printable, time_text, wrapped
from tilefwk.serving.plans.results import KernelResult, Report
from tilefwk.serving.plans.routes import STOCK_ROUTES

_SCREEN_LINES = 24  # for a pipe, which has no height
_LEAST_ROWS, _MOST_ROWS = 3, 10
_LINES_AROUND_ROWS = 6  # the heading, the table's head, what it leaves out, and the next prompt
_MOST_ACTIONS = 3
_MOST_TOTALS = 4
_MOST_NOTE_LINES = 4
_HEADROOM_COLUMNS = (
    *("index", "name", "count", "measured_us", "default_us", "time_us", "gain", "gain_range"),
    *("headroom_us", "busiest", "timing", "source", "apply"),
)
_SHOWS_ALL = "(--top 0 shows all)"


def summary(
    report: Report, *, top: int | None = None, following: Sequence[str] = ()
) -> Iterator[RenderableType]:
    """Show the largest kernels, what to apply and the verdict. `following` are commands to suggest.

    `top` is the number of kernels; 0 shows everything, and None what fits one screen.
    """
    is_whole = top == 0
    words = list(_all_words(report) if is_whole else _few_words(report))
    words += [printable(f"Next: {command}") for command in following]
    words.append(wrapped(verdict_of(report)))
    if top is None:
        taken = [*words, wrapped(" ".join(marks(report.rows[:_MOST_ROWS])))]
        screen_lines = shutil.get_terminal_size((0, _SCREEN_LINES)).lines
        free_lines = screen_lines - _LINES_AROUND_ROWS - sum(t.count("\n") + 1 for t in taken)
        top = min(max(free_lines, _LEAST_ROWS), _MOST_ROWS)
    yield _heading(report)
    yield from _table(report.rows, RESULT_COLUMNS, top, explains=is_whole)
    yield from words


def overview(report: Report, top: int) -> Iterator[RenderableType]:
    """Show all the advice, the wall clock, the kernels by headroom and every note."""
    yield _heading(report)
    if report.advice:
        yield from ("", "What to do first, by the time that it could save:")
        yield from advice_view(report.advice, show_all=not top)
    yield from _wall_clock(report)
    yield ""
    yield from _table(by_headroom(report.rows), _HEADROOM_COLUMNS, top, explains=True)
    yield from _notes(notes_of(report), _MOST_NOTE_LINES if top else None)
    yield ""
    yield from (wrapped(total_text(total)) for total in report.headlines)
    yield wrapped(verdict_of(report))


def by_headroom(rows: Sequence[KernelResult]) -> list[KernelResult]:
    """Sort by headroom. Profiled kernels come first, since theirs is measured."""
    return sorted(rows, key=lambda row: (row.measured_us is None, -(row.headroom_us or 0.0)))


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


def _few_words(report: Report) -> Iterator[str]:
    notes = notes_of(report)
    hints = [note.hint for note in notes if note.hint]
    for note in notes:
        if most := note.urgent_lines:
            yield from (wrapped(f"{note.heading}: {line}") for line in note.lines[:most])
            hints += [counted(len(note.lines) - most, f"more {note.heading.lower()} line")] * bool(
                note.lines[most:]
            )
    actions, totals = ready_actions(report.advice), report.headlines
    shown = max(sum(each.topic in STOCK_ROUTES for each in actions[:_MOST_ACTIONS]), 2)
    hints += [counted(len(actions) - shown, "more action")] * bool(actions[shown:])
    hints += [counted(len(totals) - _MOST_TOTALS, "more step")] * bool(totals[_MOST_TOTALS:])
    if hints:
        yield wrapped(f"Also: {', '.join(hints)} {_SHOWS_ALL}.")
    if actions:
        yield "\nWhat to apply:"
    for number, action in enumerate(actions[:shown], 1):
        yield from action_lines(number, action, is_brief=True)
    yield ""
    yield from (wrapped(total_text(total)) for total in totals[:_MOST_TOTALS])


def _all_words(report: Report) -> Iterator[str]:
    yield from _notes(notes_of(report), None)
    if actions := ready_actions(report.advice):
        yield from ("", "What to apply:")
        yield from advice_view(actions, show_all=True)
    yield ""
    yield from (wrapped(total_text(total)) for total in report.headlines)


def _notes(notes: Sequence[Note], most: int | None) -> Iterator[str]:
    for note in notes:
        yield ""
        if not note.urgent_lines:
            yield wrapped(f"{note.heading}:")
        start = f"{note.heading}: " if note.urgent_lines else "  "
        yield from (wrapped(start + line) for line in note.lines[:most])
        if most and note.lines[most:]:
            yield f"  ... and {len(note.lines) - most} more {_SHOWS_ALL}"


def _wall_clock(report: Report) -> Iterator[str]:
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
    yield f"Wall clock, measured: {time_text(clock.total_us)} us. Tilings change only the compute."
    for name, part_us in parts.items():
        yield f"  {name:22}{time_text(part_us):>12} us {part_us / (clock.total_us or 1):6.1%}"
