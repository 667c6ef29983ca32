"""Declared options as the flags of a command."""

from functools import partial
from typing import Annotated, Any

import typer

from tilefwk.base.keywords import Help, takes


def _flag(name: str, value_type: Any, described: Help) -> Any:
    """Annotate an option for Typer. What may be an object in Python is a text here."""
    is_parsed = value_type in (bool, bool | None, int | None, float | None, list[str] | None)
    names = [f"--{name.replace('_', '-')}"] if value_type is bool else []  # with no --no- twin
    option = typer.Option(*names, metavar=described.metavar, help=described.text)
    return Annotated[value_type if is_parsed else str | None, option]


takes_flags = partial(takes, annotate=_flag)
