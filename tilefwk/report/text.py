"""Figures and names as reports print them."""

from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from tilefwk.serving.gains import gain_of, is_tie


def printable(text: str) -> str:
    """Names come from input files: no control character of theirs reaches a terminal."""
    return "".join(each if each.isprintable() else "?" for each in text)


def time_text(time_us: float | None) -> str:
    if time_us is None:
        return "-"
    return f"{time_us:,.0f}" if time_us >= 1000 else f"{time_us:.{1 if time_us >= 10 else 2}f}"


def gain_text(default_us: float, time_us: float, gain_range: Sequence[float] | None = None) -> str:
    is_noise = is_tie(default_us, time_us, gain_range)
    return "tie" if is_noise else f"{gain_of(default_us, time_us):.2f}x"


def range_text(gain_range: Sequence[float] | None) -> str:
    return "{:.2f}-{:.2f}".format(*gain_range) if gain_range else "-"


def ratio_text(time_us: float, bound_us: float) -> str:
    """A kernel that is nearly all launch cost is very far from its roofline."""
    if not bound_us:
        return "-"
    if time_us >= 100 * bound_us:
        return ">99x"
    return f"{time_us / bound_us:.{1 if time_us >= 10 * bound_us else 2}f}x"


def tiling_text(tiling: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in tiling.items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def new_table(*headers: str) -> Table:
    """A header that starts with `>` makes a right-aligned column."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        is_figure = header.startswith(">")
        table.add_column(
            header.removeprefix(">"),
            justify="right" if is_figure else "left",
            no_wrap=is_figure,
            overflow="fold",
        )
    return table


def add_row(table: Table, *cells: object) -> None:
    """Cells are plain text, never markup."""
    table.add_row(*(Text(printable(str(cell))) for cell in cells))
