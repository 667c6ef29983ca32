"""CANN's platform files: `<CANN home>/<arch>-linux/data/platform_config/<SoC>.ini`.

Counts, sizes and the clock come from the file. Rates do not: every A2 and A3 file repeats those of
the first-generation chip, so they are looked up by SoC, then by family.
"""

import configparser
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilefwk.base.errors import InputError, located
from tilefwk.base.files import note_input
from tilefwk.base.hardware.chip import Chip
from tilefwk.base.text import decoded

_MAX_FILE_BYTES = 2**20  # real ones have about 20 KB
# Chip field: (section, key, smallest, largest)
_FIGURES = {
    "cube_cores": ("SoCInfo", "cube_core_cnt", 1, 256),
    "vector_cores": ("SoCInfo", "vector_core_cnt", 1, 512),
    "l2_bytes": ("SoCInfo", "l2_size", 2**20, 2**36),
    "clock_mhz": ("AICoreSpec", "cube_freq", 100, 10_000),
    "ub_bytes": ("AICoreSpec", "ub_size", 2**15, 2**26),
    "l1_bytes": ("AICoreSpec", "l1_size", 2**16, 2**26),
    "l0a_bytes": ("AICoreSpec", "l0_a_size", 2**13, 2**26),
    "l0b_bytes": ("AICoreSpec", "l0_b_size", 2**13, 2**26),
    "l0c_bytes": ("AICoreSpec", "l0_c_size", 2**14, 2**26),
}
_FIX = "use a file from CANN's platform_config folder, and save it as UTF-8"
_Entries = dict[tuple[str, str], tuple[str, int]]  # (section, key): (value, line)


def read_platform_file(path: Path, chip_named: Callable[[str], Chip]) -> Chip:
    note_input(path)
    with located(file=str(path)):
        entries = _entries(path)
        name, _ = _required(entries, "version", "SoC_version")
        rates = _closest_known(entries, name, chip_named)
        figures: dict[str, Any] = {field: _figure(entries, *at) for field, at in _FIGURES.items()}
        figures["clock_mhz"] = float(figures["clock_mhz"])
        if ("socinfo", "memory_size") in entries:
            size = _figure(entries, "SoCInfo", "memory_size", 0, 2**50)
            rates = replace(rates, memory_bytes=size or rates.memory_bytes)
        return replace(rates, name=name, given=tuple(figures), **figures)


class _NumberedKeys(configparser.RawConfigParser):
    """Each key gets its line's number, so that errors can name it and no key replaces another."""

    line = 0

    def lines(self, text: str) -> Iterator[str]:
        for self.line, words in enumerate(text.splitlines(), 1):
            yield words.strip()  # an indented line would continue the value above it

    def optionxform(self, optionstr: str) -> str:
        return f"{self.line} {optionstr.lower()}"


def _entries(path: Path) -> _Entries:
    """CANN's own reading: the first of two equal keys wins, and an empty value is absent."""
    parser = _NumberedKeys(strict=False, allow_no_value=True, inline_comment_prefixes=("#", ";"))
    try:
        with path.open("rb") as file:
            parser.read_file(parser.lines(decoded(file.read(_MAX_FILE_BYTES))))
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})", "check the path") from None
    except configparser.ParsingError as error:
        line = getattr(error, "lineno", None) or error.errors[0][0]
        problem = "this is no `key=value` under a `[section]`"
        raise InputError(problem, _FIX, f"line {line}") from None
    entries: _Entries = {}
    for section in parser.sections():
        for numbered_key, written in parser.items(section):
            number, key = numbered_key.split(" ", 1)
            if value := re.split("[#;]", written or "")[0].strip(" \t\"'\u2018\u2019\u201c\u201d"):
                entries.setdefault((section.strip().lower(), key), (value, int(number)))
    return entries


def _required(entries: _Entries, section: str, key: str) -> tuple[str, int]:
    if found := entries.get((section.lower(), key.lower())):
        return found
    raise InputError(f"{key} is missing", f"add the key, or {_FIX}", f"section [{section}]")


def _figure(entries: _Entries, section: str, key: str, smallest: int, largest: int) -> int:
    text, line = _required(entries, section, key)
    if text.isdecimal() and len(text) < 20 and smallest <= int(text) <= largest:
        return int(text)
    fix = f"give a whole number from {smallest} to {largest}"
    raise InputError(f"{key} cannot be {text[:40]!r}", fix, f"line {line}")


def _closest_known(entries: _Entries, name: str, chip_named: Callable[[str], Chip]) -> Chip:
    """The chip that lends its rates: the one of this name, else the usual one of its family."""
    arch, _ = entries.get(("version", "npuarch"), ("", 0))
    family, _ = entries.get(("version", "short_soc_version"), ("", 0))
    # In a platform file, plain Ascend910B is the first-generation chip, not the A2 family.
    if arch not in ("", "2201", "3510") or name.lower() == "ascend910b":
        problem = f"tilefwk cannot model {name}, whose cube and vector units share a core"
        raise InputError(problem, "use the file of an Atlas A2, A3 or 950 chip")
    for known in (name, family, f"dav-{arch}"):
        with suppress(InputError):
            return chip_named(known)
    return chip_named(name)  # raises, with the closest names
