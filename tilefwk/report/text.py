"""Figures and names as reports print them."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from tilefwk.kinds.registry import kind_named
from tilefwk.serving.plans.gains import gain_of, is_tie, is_worth_measuring
from tilefwk.serving.plans.kernel import UNCHANGED
from tilefwk.serving.plans.results import KernelResult

if TYPE_CHECKING:  # rich is slow to load, and a page or an export draws no table with it
    from rich.table import Table

_WIDEST_PROSE = 120
_NARROWEST_NAME = 32  # a name such as MatMul bf16 4096x1024x151936 fits on a line


def printable(text: str) -> str:
    """Names come from input files: no control character of theirs reaches a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else "?" for each in text)


def _terminal_columns() -> int:
    """0 for a pipe or a file."""
    return shutil.get_terminal_size((0, 0)).columns


def inert_cell(text: str) -> str:
    """Make text safe for a CSV.

    An apostrophe makes a spreadsheet take as text what it would run as a formula.
    """
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def wrapped(sentence: str) -> str:
    """Broken between words to fit a terminal. In a pipe it stays one line, for grep."""
    sentence, columns = printable(sentence), _terminal_columns()
    if not columns:
        return sentence
    return textwrap.fill(
        sentence,
        min(columns, _WIDEST_PROSE),
        subsequent_indent=" " * (2 + len(sentence) - len(sentence.lstrip())),
        break_long_words=False,
        break_on_hyphens=False,
    )


def time_text(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    return f"{time_us:,.0f}" if time_us >= 1000 else f"{time_us:.{1 if time_us >= 10 else 2}f}"


def share_text(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def long_time_text(time_us: float) -> str:
    """Print a sum with its unit. That of a whole run reads better in seconds."""
    return f"{time_text(time_us / 1e6)} s" if time_us >= 1e7 else f"{time_text(time_us)} us"


def gain_text(result: KernelResult) -> str:
    if not result.is_timed or result.source in UNCHANGED:
        return "-"
    if result.is_refuted and not result.is_tie and result.gain > 1:
        return "refuted"
    return _gain_text(result.gain, result.is_tie, result.is_worth_measuring)


def stored_gain_text(
    default_us: float, time_us: float, gain_range: Sequence[float] | None = None
) -> str:
    """Print the gain of the times that an entry or a study holds."""
    ties = is_tie(default_us, time_us, gain_range)
    return _gain_text(gain_of(default_us, time_us), ties, is_worth_measuring(gain_range))


def _gain_text(gain: float, ties: bool, is_uncertain: bool) -> str:
    return "tie" if ties else f"{gain:.2f}x{'?' * is_uncertain}"


def range_text(gain_range: Sequence[float] | None) -> str:
    """Print a gain's range. It is empty for a measured gain, and where both ends read as 1."""
    text = "{:.2f}-{:.2f}".format(*gain_range) if gain_range else ""
    return "" if text == "1.00-1.00" else text


def ratio_text(time_us: float, bound_us: float) -> str:
    """A kernel that is nearly all launch cost is very far from its roofline."""
    if not bound_us:
        return "-"
    if time_us >= 100 * bound_us:
        return ">99x"
    return f"{time_us / bound_us:.{1 if time_us >= 10 * bound_us else 2}f}x"


def stand_in_note(kind: str) -> str:
    if not kind_named(kind).record.has_model:
        return "the middle of its values stands in for a custom kernel's `default`."
    return "the default is our stand-in for the vendor's."


def tiling_text(tiling: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in tiling.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def new_table(*headers: str) -> "Table":
    """A header that starts with `>` makes a right-aligned column. Beside a kernel, none wraps."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        is_figure = header.startswith(">")
        table.add_column(
            header.removeprefix(">"),
            justify="right" if is_figure else "left",
            no_wrap=is_figure or ("kernel" in headers and header != "kernel"),
            overflow="fold",
        )
    return table


def table_of(rows: Sequence[Mapping[str, str]], spare: Sequence[str] = ()) -> "Table":
    """Rows are cells by header. A column of empty cells is left out.

    So are the `spare` ones, in their order, while a terminal has no room for the kernels' names.
    """
    widths = {
        header: max(len(header.removeprefix(">")), *(len(row[header]) for row in rows))
        for header in rows[0]
        if any(row[header] for row in rows)
    }
    widths["kernel"] = min(widths.get("kernel", 0), _NARROWEST_NAME)
    for header in spare:
        if 0 < _terminal_columns() < sum(widths.values()) + 2 * (len(widths) - 1):
            widths.pop(header, None)
    headers = [header for header in rows[0] if header in widths]
    table = new_table(*headers)
    for row in rows:
        add_row(table, *(row[header] for header in headers))
    return table


def add_row(table: "Table", *cells: object) -> None:
    """Cells are plain text, never markup."""
    from rich.text import Text

    table.add_row(*(Text(printable(str(cell))) for cell in cells))
