"""The whole command in which a kernel's page, a miss or a route ends."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilefwk.base.commands import command_line
from tilefwk.base.hardware.chip import known_chips
from tilefwk.kinds.record import Op
from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.storage.runs import RunRecord
from tilefwk.workload import Workload

_MISSES_SCHEDULE = "queued-misses"


def commands_of_run(run: RunRecord) -> Commands:
    """A run of format 1 kept only its input and its chip."""
    if stored := run.summary.get("commands"):
        return Commands(**stored)
    path = run.input if run.command == "tune" else ""
    return Commands(path, {"soc": run.soc.removeprefix("Ascend")})


def kernel_commands(
    result: Mapping[str, Any], commands: Commands, prelude: str = ""
) -> dict[str, str]:
    """By what they are for, in the order in which to run them."""
    route, function_hash = result["route"], result["hash"]
    lines = {
        "Measure it first": commands.measuring(result["apply"])
        if result["is_worth_measuring"]
        else None,
        "Apply it": commands.applying(route, function_hash),
        "See it in the terminal": commands.line("explain", "--kernel", function_hash),
    }
    return {
        purpose: prelude * (commands.path in line) + line for purpose, line in lines.items() if line
    }


def commands_alone(op: Op, target: Target, function_hash: str) -> tuple[Commands, str]:
    """For an op that no file holds: its commands, and the start of a line that writes it to one.

    They have no path if a workload cannot say the op, or `--soc` its chip.
    """
    commands = Commands.of(Workload(target.chip, (op,)), target)
    if not op.measured_by_command or known_chips().get(target.chip.name) != target.chip:
        return commands, ""
    path, fields = f"kernel-{function_hash[:8]}.json", op.key_fields() | {"name": op.label}
    workload = shlex.quote(json.dumps({"ops": [fields]}))
    return replace(commands, path=path), f"printf %s {workload} > {shlex.quote(path)} && "


def miss_command(op: Op, target_fields: Mapping[str, Any], function_hash: str) -> str:
    commands, prelude = commands_alone(op, Target.from_json(target_fields), function_hash)
    measuring = [] if op.has_model else ["--measure", "COMMAND"]
    if line := commands.line("tune", *measuring):
        return prelude + line
    return misses_command(*(measuring if op.measured_by_command else ["--module", "MODULE"]))


def misses_command(*options: str) -> str:
    """Tunes the whole queue now, and from then on whenever `serve` runs."""
    flags = ("misses", "--every", "1h", "--replace", *options)
    add = command_line("schedule", ["add", _MISSES_SCHEDULE], *flags)
    return f"{add} && {schedule_command(_MISSES_SCHEDULE)}"


def schedule_command(name: str, action: str = "run") -> str:
    return command_line("schedule", [action, name])
