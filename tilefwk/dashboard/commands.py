"""The whole command in which a kernel's page, a miss or a route ends; the rows of misses."""

import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tilefwk.base.commands import command_line
from tilefwk.base.errors import InputError
from tilefwk.base.hardware.chip import known_chips
from tilefwk.kinds.record import Op
from tilefwk.kinds.registry import operator_of, parse_op
from tilefwk.kinds.target import Target
from tilefwk.report.advice.commands import Commands
from tilefwk.serving.plans.results import KernelResult
from tilefwk.storage import browsing
from tilefwk.storage.browsing import Fields, Listing, Page
from tilefwk.storage.database import Database
from tilefwk.workload import Workload

_MISSES_SCHEDULE = "queued-misses"


def kernel_commands(
    result: KernelResult,
    commands: Commands,
    kernel: str,
    measuring: tuple[Commands, str] | None = None,
) -> dict[str, str]:
    """List a result's commands by what they are for, in the order in which to run them.

    `kernel` picks it from the input of `commands`. `measuring` is from `commands_alone`.
    """
    only = ["--kernel", kernel] * bool(kernel)
    lines: dict[str, str] = {}
    for leaf in sorted(result.leaves, key=lambda each: -each.saved_us):
        tuning, prelude = measuring or (commands, "")
        if leaf.is_worth_measuring and (line := tuning.measuring(leaf.apply)):
            lines.setdefault("Measure it first", prelude + line)
        purpose = f"Apply its kernels by {leaf.route}" if result.children else "Apply it"
        lines[purpose] = commands.applying(leaf.route, *only, is_one=not result.children) or ""
    lines["See it in the terminal"] = commands.line("explain", *only) or ""
    return {purpose: line for purpose, line in lines.items() if line}


def commands_alone(op: Op, target: Target, function_hash: str) -> tuple[Commands, str]:
    """Give the commands of an op that no file holds, and a prelude that writes it to one.

    They have no path if a workload cannot say the op, or `--soc` its chip.
    """
    commands = Commands.of(Workload(target.chip, (op,)), target)
    if not op.measured_by_command or known_chips().get(target.chip.name) != target.chip:
        return commands, ""
    path, fields = f"kernel-{function_hash[:8]}.json", op.key_fields() | {"name": op.label}
    if operator := operator_of(op):  # which a key may leave out
        fields["operator"] = operator
    workload = shlex.quote(json.dumps({"ops": [fields]}))
    return replace(commands, path=path), f"printf %s {workload} > {shlex.quote(path)} && "


def miss_command(op: Op, target_fields: Mapping[str, Any], function_hash: str) -> str:
    commands, prelude = commands_alone(op, Target.from_json(target_fields), function_hash)
    measuring = [] if op.has_model else ["--measure", "COMMAND"]
    if line := commands.line("tune", *measuring):
        return prelude + line
    return misses_command(*(measuring if op.measured_by_command else ["--module", "MODULE"]))


def misses_command(*options: str) -> str:
    """Give the command that tunes the whole queue now, and from then on whenever `serve` runs."""
    flags = ("misses", "--every", "1h", "--replace", *options)
    add = command_line("schedule", ["add", _MISSES_SCHEDULE], *flags)
    return f"{add} && {schedule_command(_MISSES_SCHEDULE)}"


def schedule_command(name: str, action: str = "run") -> str:
    return command_line("schedule", [action, name])


def miss_rows(database: Database, listing: Listing) -> Page[Fields]:
    """Read a page of the queued misses, each with the command that tunes it."""
    page = browsing.miss_page(database, listing)
    for row in page.rows:
        row |= {"shape": "", "command": None}
        with suppress(InputError, KeyError, TypeError, ValueError):  # damaged, or of another kind
            op = parse_op(row["request"]["op"])
            row["shape"] = op.summary()
            row["command"] = miss_command(op, row["request"]["target"], row["hash"])
    return page
