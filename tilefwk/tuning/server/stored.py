"""How the store knows a script again, and what it has measured of it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tilefwk.base.errors import DamagedEntryError
from tilefwk.cache.entry import Entry
from tilefwk.cache.key import canonical_json, digest
from tilefwk.kinds.settings import CPU, SettingsOp
from tilefwk.serving.plans.keys import problem_of
from tilefwk.storage.database import Database
from tilefwk.storage.entries import read_entries
from tilefwk.storage.inventory import Selection, list_entries
from tilefwk.tuning.device.device import VISIBLE_DEVICES
from tilefwk.tuning.server.launch import ADDRESS_FLAGS
from tilefwk.workload.options import InputOptions
from tilefwk.workload.server.command import ServeCommand, read_command
from tilefwk.workload.server.model_files import config_path

_SPEED_VARIABLES = ("VLLM_", "HCCL_", "ASCEND_", "PYTORCH_NPU_", "TASK_QUEUE_", "CPU_AFFINITY")
_OTHER_VARIABLES = re.compile(rf".*PATH|VLLM_API_KEY|VLLM_HOST_IP|HF_TOKEN|{VISIBLE_DEVICES}")
_SOURCED = re.compile(r"(?m)^\s*(?:source|\.|conda activate)\s+(\S+)")
_MOST_SHOWN = 3


def script_digest(command: ServeCommand) -> str:
    """Returns a digest of what may change the server's speed, and not of the script's layout."""
    flags = {
        ".".join([flag.name, *flag.keys]): flag.values
        for flag in command.flags
        if flag.name not in (*ADDRESS_FLAGS, "host", "port")
    }
    variables = {
        name: word.text
        for name, word in command.environment.items()
        if (word.line or name.startswith(_SPEED_VARIABLES)) and not _OTHER_VARIABLES.fullmatch(name)
    }
    wrappers = [word.text for word in command.launch.words[: command.program + 1]]
    return digest(canonical_json([flags, variables, wrappers, _SOURCED.findall(command.text)]))


def config_digest(path: Path) -> str:
    return digest(path.read_bytes().hex())


def measured_lines(database: Database, script: Path, options: InputOptions) -> list[str]:
    """Returns the newest verdicts of `tune-server` on a script, each with what it holds for."""
    return list(islice(_verdicts(database, script, options), _MOST_SHOWN))


def _verdicts(database: Database, script: Path, options: InputOptions) -> Iterator[str]:
    hashes = [row["hash"] for row in list_entries(database, Selection(SettingsOp.kind), None)]
    if not hashes:
        return
    command, entries = read_command(script), read_entries(database, hashes)
    ours = script_digest(command), config_digest(config_path(command, options.get("model")))
    for name in hashes:
        if isinstance(entry := entries.get(name), Entry):
            with suppress(DamagedEntryError):
                op, target = problem_of(entry)
                if isinstance(op, SettingsOp) and (op.script, op.config) == ours:
                    place = "CPU" if op.device == CPU else op.device
                    tag = f", toolchain {target.toolchain}" * bool(target.toolchain)
                    limits = "".join(
                        f", {figure[:4].upper()} within {limit:g} ms"
                        for figure, limit in op.limits_ms.items()
                    )
                    yield (
                        f"tune-server ran this script on the {place} "
                        f"(release {op.release}{tag}), with {op.clients:,} clients of that "
                        f"run's traffic{limits}; see `tilefwk explain {name}`. {entry.note}"
                    )
