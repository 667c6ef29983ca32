"""From what a file says to a chip and to ops that can be tiled on it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilefwk.errors import InputError
from tilefwk.hardware import Chip, find_chip
from tilefwk.limits import MAX_OPS
from tilefwk.ops import registry
from tilefwk.ops.record import Op
from tilefwk.ops.target import Target


def op_from_fields(fields: Mapping[str, Any], chip: Chip) -> Op:
    """The one place where fields become an op, whichever format they came from."""
    return checked(registry.parse_op(fields), chip)


def checked(op: Op, chip: Chip) -> Op:
    registry.template_for(op, Target(chip))
    return op


def too_many_ops() -> InputError:
    return InputError(f"there are more than {MAX_OPS:,} different ops", "split the file")


def choose_soc(option: str | None, written: object, folder: Path) -> str:
    """The option wins over what the file says. A platform file's path is made absolute."""
    if option is not None:
        return _anchored(option, Path())
    if written is None or written == "":
        raise InputError("no chip is named", "add `soc` to the file, or pass --soc, as in 910B2")
    return _anchored(str(written), folder)


def _anchored(soc: str, folder: Path) -> str:
    if found := re.fullmatch(r"(?is)\s*(.*?\.ini)\s*(,.*)?", soc[:4096]):
        return f"{(folder / Path(found[1]).expanduser()).absolute()}{found[2] or ''}"
    return soc


def chip_for(soc_text: str, place: str) -> Chip:
    """`place` is where the name was given; a platform file's own errors keep their place."""
    try:
        return find_chip(soc_text)
    except InputError as error:
        if error.file:
            raise
        raise InputError(error.problem, error.fix, place) from None
