"""Commands for the user to paste."""

import shlex
from collections.abc import Sequence
from pathlib import Path


def command_line(
    command: str, path: Path | str | list[str], *flags: str, **options: str | Sequence[str] | None
) -> str:
    """Write a command with the options that were given. No path in it reads as an option."""
    paths = path if isinstance(path, list) else [str(path)]
    words = ["tilefwk", command, *("./" * each.startswith("-") + each for each in paths)]
    for name, given in options.items():
        for value in [given] if isinstance(given, str) else given or ():
            words += [f"--{name.replace('_', '-')}", value]
    return shlex.join([*words, *flags])
