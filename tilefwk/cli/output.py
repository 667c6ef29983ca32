"""Results go to standard output; progress goes to standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilefwk.base.files import write_output

if TYPE_CHECKING:
    from rich.console import RenderableType

_PIPED_COLUMNS = 160


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def show(parts: Iterable["RenderableType"]) -> None:
    """Strings are printed as they are, so that a command in one can be copied."""
    from rich.console import Console

    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else _PIPED_COLUMNS
    console = Console(width=width, markup=False, highlight=False, emoji=False)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str))


def write_file(path: Path, content: bytes, *, source: Path) -> None:
    """`source` is the command's input, which is never overwritten."""
    write_output(path, content, [source])


def moment_text(epoch_seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds):%Y-%m-%d %H:%M:%S}" if epoch_seconds else "-"


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives the function to call with (done, total). A log file gets just the last state."""
    with ExitStack() as stack:

        @cache
        def bar() -> Callable[..., None]:
            """Drawn once there is work, so that a cached tune does not pay for it."""
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

            columns = ("Tuning", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
            progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
            task = progress.add_task("", total=None)
            stack.enter_context(progress)
            # A run that fails before its first result leaves only its error.
            stack.callback(lambda: progress.update(task, visible=progress.tasks[0].completed > 0))
            return partial(progress.update, task)

        yield lambda done, total: bar()(completed=done, total=total) if total else None
