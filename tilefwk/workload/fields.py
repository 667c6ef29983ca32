"""From what a file says to a chip and to ops that can be tiled on it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError
from tilefwk.base.hardware import Chip, find_chip
from tilefwk.base.limits import MAX_OPS
from tilefwk.kinds import registry
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import parse_op
from tilefwk.kinds.target import Target

_LONGEST_SOC = 4096  # a path at most
_SORTED_JSON = json.JSONEncoder(sort_keys=True, check_circular=False)


def op_from_fields(fields: Mapping[str, Any]) -> Op:
    """The one place where fields become an op, whichever format they came from."""
    try:
        return parse_op(fields)
    except InputError as error:
        if "unknown" in error.problem or not _is_number_as_text(fields.get(error.place)):
            raise
        fix = "write numbers without quotes, leading zeros or separators"
        raise InputError(error.problem, fix, error.place) from None


def _is_number_as_text(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and re.fullmatch(r"\d[\d.,:_ ]*", item) for item in items)


def checked(op: Op, chip: Chip) -> Op:
    """The op itself, unless no template can tile it on this chip."""
    registry.require_templates(op, Target(chip))
    return op


def identity_text(op: Op) -> str:
    """Equal for the ops that a reader merges."""
    return _SORTED_JSON.encode(op.identity())


def too_many_ops() -> InputError:
    return InputError(f"there are more than {MAX_OPS:,} different ops", "split the file")


def choose_chip(option: str | None, written: object, file: Path, place: str) -> tuple[Chip, str]:
    """The option's chip, else the one written at `place`; and text that names it from anywhere."""
    if option is not None:
        soc, folder, place = option, Path(), "--soc"
    elif written:
        soc, folder = str(written), file.parent
    else:
        raise InputError("no chip is named", "add `soc` to the file, or pass --soc, as in 910B2")
    if len(soc) > _LONGEST_SOC or not soc.strip().isprintable():
        raise InputError(f"{soc[:60]!r} cannot be a chip", "give a name such as 910B2", place)
    if found := re.fullmatch(r"(?i)(.*?\.ini) *(,.*)?", soc.strip()):
        soc = f"{(folder / found[1]).absolute()}{found[2] or ''}"
    try:
        return find_chip(soc), soc
    except InputError as error:
        if error.file:  # a platform file's own fault
            raise
        raise InputError(error.problem, error.fix, place) from None
