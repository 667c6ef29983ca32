"""What `tune --measure` or `tune --on-device` is told."""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from tilefwk.base.errors import InputError
from tilefwk.base.limits import MAX_DEVICE_RUNS
from tilefwk.cache.fingerprint import code_digest
from tilefwk.cache.key import digest
from tilefwk.search.settings import require_integer
from tilefwk.tuning.device.device import machine_name
from tilefwk.tuning.device.installation import HARNESS, Installation, find_installation

Request: TypeAlias = dict[str, Any]
"""One run of one tiling: what a callable is given, and what a command finds in its JSON file."""
Program: TypeAlias = str | Sequence[str] | Callable[[Request], Any]
"""A command line, its words, or a callable."""

ADD_MEASURING = "add --measure COMMAND or --on-device"
HARNESS_DIGEST = digest("on-device")  # the same under any Python's path
_SHELL_WORDS = {"|", "||", "&&", ";", "&", "<", ">", ">>", "2>", "2>&1"}
_MOST_REPEATS = 1000
_DEVICE = re.compile(r"(?!\d*(?:-|\.\.)\d+$)[\w.:-]{1,40}", re.ASCII)  # 0-3 would pass for one name
_MOST_DEVICES = 64
_LARGEST_SCRIPT_BYTES = 2**20
_LONGEST_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class MeasureSettings:
    """Making one fails if a command does not exist."""

    measure: Program
    check: Program | None = None
    budget: int = 1000  # device runs for the whole workload
    candidates: int = 6  # tilings of a modelled kernel, beside its baseline
    custom_candidates: int = 30  # no model narrows a custom kernel's down
    extra_candidates: int = 12  # for a custom kernel whose other shapes have misled its search
    repeats: int = 3
    timeout: float = 300.0  # seconds for one run, which may have to compile the kernel
    device: str = "0"  # or several, with commas between them
    retry_failed: bool = False
    folder: str | None = None  # where commands run, if not in the current one
    installation: Installation | None = None  # where `measure` is the shipped harness

    def __post_init__(self) -> None:
        require_integer("measure_budget", self.budget, 1, MAX_DEVICE_RUNS)
        require_integer("measure_candidates", self.candidates, 1, MAX_DEVICE_RUNS)
        require_integer("measure_candidates", self.custom_candidates, 1, MAX_DEVICE_RUNS)
        require_integer("measure_repeats", self.repeats, 1, _MOST_REPEATS)
        seconds = self.timeout
        if not isinstance(seconds, int | float) or not 0 < seconds <= _LONGEST_SECONDS:
            fix = f"give seconds above 0, up to {_LONGEST_SECONDS:,}"
            raise InputError(f"{seconds!r} is not allowed", fix, "measure_timeout")
        if not all(map(_DEVICE.fullmatch, self.devices)):
            fix = "give one such as 0, or several such as 0,1,2,3"
            raise InputError(f"{self.device[:60]!r} is not valid", fix, "device")
        if len(set(self.devices)) < len(self.devices) or len(self.devices) > _MOST_DEVICES:
            fix = f"name up to {_MOST_DEVICES} devices, each once"
            raise InputError(f"{self.device[:60]!r} is not allowed", fix, "device")
        for place, program in (("measure", self.measure), ("check", self.check)):
            if program is not None and not callable(program):
                command_words(program, place, self.folder)

    @property
    def devices(self) -> list[str]:
        return [each.strip() for each in self.device.split(",")]

    @property
    def measure_digest(self) -> str:
        return HARNESS_DIGEST if self.installation else program_digest(self.measure)

    @cached_property
    def check_digest(self) -> str:
        """Covers the files that the check names too, so a mended script clears what it rejected."""
        check = self.check
        if check is None or callable(check):
            return program_digest(check)
        named = (
            Path(self.folder or "", word) for word in command_words(check, "check", self.folder)
        )
        return digest(repr([check, *map(_contents, named)]))


def command_words(command: object, place: str, folder: str | None) -> list[str]:
    """Splits a command. Raises InputError unless its first word is a program that can be run."""
    if not isinstance(command, str | os.PathLike | list | tuple):
        raise InputError(f"{command!r} is not valid", "give a command or a callable", place)
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise InputError(f"the command cannot be read ({error})", "check it", place) from None
    words = [os.fspath(words)] if isinstance(words, os.PathLike) else list(map(str, words))
    if words and folder and os.sep in words[0]:
        words[0] = str(Path(folder, words[0]))
    if not words or not shutil.which(words[0]):
        problem = f"there is no executable program {''.join(words[:1])!r}"
        fix = "check its path and its execute permission"
        if words and shutil.which(local := f"./{words[0]}"):
            fix = f"write {local} for the one in this folder"
        raise InputError(problem, fix, place)
    if shell_words := _SHELL_WORDS.intersection(words):
        problem = f"no shell runs the command, so {min(shell_words)!r} would be an argument"
        raise InputError(problem, "put the line into a script", place)
    return words


def _contents(script: Path) -> bytes:
    with suppress(OSError):
        if script.is_file() and script.stat().st_size <= _LARGEST_SCRIPT_BYTES:
            return script.read_bytes()
    return b""


def program_digest(program: Program | None) -> str:
    """Tells programs apart by their words or their own code, not by the state that they keep."""
    if program is None:
        return ""
    return code_digest(program) if callable(program) else digest(repr(program))


def measure_settings(
    measure: Program | None,
    search_budget: int | None = None,
    on_device: bool = False,
    **options: Any,
) -> MeasureSettings | None:
    """Reads `tune`'s options, of which those left out are None. Gives None if nothing measures.

    `search_budget` is the search's own, which a custom kernel can only spend on the device.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if on_device:
        if measure is not None or "check" in given:
            problem = "--on-device times and checks by itself"
            raise InputError(problem, "leave one of them out", "measure" if measure else "check")
        measure = HARNESS
    if measure is None:
        if given:
            raise InputError("it acts only on measurements", ADD_MEASURING, min(given))
        return None
    fields = {name.removeprefix("measure_"): value for name, value in given.items()}
    if candidates := fields.get("candidates", search_budget):
        fields |= {"custom_candidates": candidates, "extra_candidates": 0}
    if "device" in fields:
        is_one = isinstance(devices := fields["device"], str) or not isinstance(devices, Iterable)
        fields["device"] = ",".join(map(str, [devices] if is_one else devices))
    settings = MeasureSettings(measure, **fields)
    for name in settings.devices:
        machine_name(name)  # refuses one that is not visible, before any work
    if on_device:
        return replace(settings, installation=find_installation(settings.devices))
    return settings
