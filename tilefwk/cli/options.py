"""The arguments and options that several commands share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tilefwk.base.errors import InputError
from tilefwk.base.keywords import Help, takes

Input = Annotated[
    Path,
    typer.Argument(
        metavar="INPUT", help="A serve script, server:NAME, a profile, a config or a workload."
    ),
]
Soc = Annotated[
    str | None,
    typer.Option(metavar="NAME|FILE.ini", help="The chip, such as 910B4; overrides the file's."),
]
Kernel = Annotated[
    str | None,
    typer.Option(metavar="NAME|INDEX|HASH", help="One kernel; `tilefwk explain` lists them."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Direct = Annotated[bool, typer.Option("--direct", help="Run the same steps without Prefect.")]
Top = Annotated[int, typer.Option(min=0, metavar="N", help="Kernels to show; 0 shows all.")]
Rows = Annotated[
    int | None,
    typer.Option(
        "--top", min=0, metavar="N", help="Kernels to show, else what fits; 0 shows everything."
    ),
]
Set = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="An AutoFuse setting; `tilefwk flags` lists them."
    ),
]
Calibration = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Constants saved by `calibrate`, else TILEFWK_CALIBRATION."),
]
Toolchain = Annotated[
    str | None,
    typer.Option(metavar="TAG", help="The tag of measured entries, else TILEFWK_TOOLCHAIN."),
]
DEFAULT_TOP = 10


def described(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description)


def settings_from(assignments: list[str] | None) -> dict[str, object]:
    settings: dict[str, object] = {}
    for assignment in assignments or ():
        key, equals, value = assignment.removeprefix("--").partition("=")
        if not equals:
            raise InputError(f"{assignment!r} has no value", "write KEY=VALUE", "--set")
        settings[key.strip()] = value.strip()
    return settings


def _flag(name: str, value_type: Any, described: Help) -> Any:
    """Annotate an option for Typer. What may be an object in Python is a text here."""
    is_parsed = value_type in (bool, bool | None, int | None, float | None, list[str] | None)
    names = [f"--{name.replace('_', '-')}"] if value_type is bool else []  # with no --no- twin
    option = typer.Option(*names, metavar=described.metavar, help=described.text)
    return Annotated[value_type if is_parsed else str | None, option]


takes_flags = partial(takes, annotate=_flag)
