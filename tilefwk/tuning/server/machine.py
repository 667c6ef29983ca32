"""What this machine offers a server: its NPUs, who uses them, and the installed versions."""

import os
import re
import shutil
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from tilefwk.base.errors import TilefwkError
from tilefwk.base.processes import run_process
from tilefwk.kinds.settings import CPU
from tilefwk.workload.server.command import ServeCommand

_TOOL = "npu-smi"
_TOOL_SECONDS = 60
_PACKAGES = ("vllm", "vllm-ascend", "torch-npu", "xlite")


def device_name() -> str:
    """Returns the chip's name as npu-smi prints it, or `cpu` on a machine without an NPU."""
    if not shutil.which(_TOOL) and not any(Path("/dev").glob("davinci[0-9]*")):
        return CPU
    found = re.search(r"(?m)^\|\s*\d+\s+(\w*[A-Za-z]\w*)\s*\|", _printed("info"))
    return found[1] if found else "npu"


def require_free(cards: Sequence[str], patience_seconds: float = 0) -> None:
    """Raises TilefwkError if a process runs on one of these cards, by the machine's numbers."""
    deadline = time.monotonic() + patience_seconds
    while cards and (busy := {card: pid for card, pid in _users().items() if card in cards}):
        if time.monotonic() >= deadline:
            card, pid = min(busy.items())
            raise TilefwkError(
                f"device {card} is in use by process {pid}; stop that, or name free devices in "
                "the script's ASCEND_RT_VISIBLE_DEVICES"
            )
        time.sleep(1)


def installed_versions(command: ServeCommand) -> dict[str, str]:
    """Returns the versions in the environment of the script's program, as far as it is found."""
    variables = {name: word.text for name, word in command.environment.items()}
    name = command.launch.words[command.program].text
    name = str(command.launch.folder / name) if os.sep in name else name
    program = shutil.which(name, path=variables.get("PATH"))
    folders = variables.get("PYTHONPATH", "").split(os.pathsep)
    if program:
        folders += map(str, Path(program).parents[1].glob("lib*/python3*/*-packages"))
    found = (
        (name, distribution.version)
        for name in _PACKAGES
        for distribution in metadata.distributions(name=name, path=[*folders, *sys.path])
    )
    return dict(reversed(list(found)))  # the first on the path wins


def _users() -> dict[str, str]:
    """Returns a process for each busy card. The tables are read as vllm-ascend reads them."""
    processes = _printed("info").partition("Process id")[2]
    rows = re.findall(r"(?m)^\|\s*(\d+)(?:\s+(\d+))?\s*\|\s*(\d+)\s*\|", processes)
    listed = _printed("info", "-m") if rows else ""
    numbers = re.findall(r"(?m)^\s*(\d+)\s+(\d+)\s+(\d+)\s", listed * ("Chip Logic ID" in listed))
    cards = {(npu, chip): card for npu, chip, card in numbers}
    return {cards.get((npu, chip or "0"), npu): pid for npu, chip, pid in rows}


def _printed(*arguments: str) -> str:
    ended = run_process([_TOOL, *arguments], _TOOL_SECONDS)
    if ended.failure:
        problem = f"{_TOOL} {ended.failure}, so nothing tells whether the devices are free"
        raise TilefwkError(f"{problem}; make `{_TOOL} info` work here")
    return ended.output
