"""From what people type to a chip: a name, an alias or a platform file, then any overrides."""

import math
import re
from dataclasses import replace
from functools import cache
from pathlib import Path

from tilefwk.base.errors import InputError, suggest
from tilefwk.base.hardware.chip import Chip, known_chips
from tilefwk.base.hardware.platform_file import read_platform_file

_A2_PRODUCTS = tuple(f"Atlas {model} A2" for model in ("", "800I", "800T", "300I", "300T"))
# A family or a product stands for one usual part; reports name the part that was chosen.
_ALIASES = {
    "Ascend910B2": ("A2", "910B", "dav-2201", "376T", *_A2_PRODUCTS),
    "Ascend910B3": ("313T",),
    "Ascend910B4": ("280T",),
    "Ascend910_9382": ("A3", "910_93", "910C", "Atlas A3", "Atlas 800I A3", "Atlas 800T A3"),
    "Ascend950PR_9579": ("950", "950PR", "A5", "910_95", "dav-3510"),
    "Ascend950PR_957b": ("Atlas 350",),
    "Ascend950DT_9581": ("950DT",),
}
_UNMODELLED = {
    r"310.*|atlas300i(duo|pro)?|atlas300v.*|dav2002": "a 310-series chip",
    r"910(a|prob?|proa|premiuma)|dav1001": "a first-generation 910",
}
_SUPPORTED = "tilefwk models Atlas A2 (910B1 to 910B4), A3 (910_93xx) and 950 chips"
# Sources disagree on these for some parts, so users may set them: `910B4,clock_mhz=1650`.
_OVERRIDES = {"clock_mhz": (100, 10_000), "hbm_tbps": (0.01, 100), "l2_tbps": (0.01, 1000)}


def find_chip(soc: str) -> Chip:
    """`soc` is NAME or FILE.ini, then any of `,clock_mhz=N`, `,hbm_tbps=N` and `,l2_tbps=N`."""
    name, *settings = re.split(r",(?=\s*\w+\s*=)", soc)
    name = name.strip()
    if name.lower().endswith(".ini") or Path(name[:255]).is_file():
        chip = read_platform_file(Path(name), chip_named)
    else:
        chip = chip_named(name)
    for setting in settings:
        chip = _override(chip, setting)
    return chip


def chip_named(name: str) -> Chip:
    key = _plain(name)
    if key in _chips_by_plain_name():
        return _chips_by_plain_name()[key]
    if key == "910":
        raise InputError(
            f"{name!r} is a first-generation 910, which tilefwk cannot model, "
            "or what npu-smi prints for any A3",
            "for an A3, join Chip Name and NPU Name of `npu-smi info -t board -i 0 -c 0`, "
            "as in 910_9382",
        )
    for pattern, what in _UNMODELLED.items():
        if re.fullmatch(pattern, key):
            raise InputError(
                f"{name!r} is {what}, whose cube and vector units share a core", _SUPPORTED
            )
    short_names = [chip.removeprefix("Ascend") for chip in known_chips()]
    typed = re.sub(r"(?i)^ascend", "", name)
    raise InputError(f"unknown chip {name[:60]!r}", suggest(typed, short_names))


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower()).removeprefix("ascend")


@cache
def _chips_by_plain_name() -> dict[str, Chip]:
    chips = known_chips()
    aliases = {_plain(alias): chips[name] for name, typed in _ALIASES.items() for alias in typed}
    return aliases | {_plain(name): chip for name, chip in chips.items()}


def _override(chip: Chip, setting: str) -> Chip:
    key, _, text = (part.strip() for part in setting.partition("="))
    if key not in _OVERRIDES:
        raise InputError(f"unknown chip setting {key!r}", suggest(key, _OVERRIDES))
    low, high = _OVERRIDES[key]
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not low <= value <= high:
        raise InputError(f"{key} cannot be {text!r}", f"give a number from {low} to {high}")
    return replace(chip, given=(*chip.given, key), **{key: value})  # type: ignore[arg-type]
