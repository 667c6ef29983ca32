"""A command's input with the options that decide its hashes: to load it, and to repeat it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilefwk.base.commands import command_line
from tilefwk.cli.options import settings_from

if TYPE_CHECKING:
    from tilefwk.kinds.target import Target
    from tilefwk.storage.database import Database
    from tilefwk.workload import Workload


@dataclass(frozen=True)
class Request:
    path: Path
    soc: str | None
    inputs: Mapping[str, Any]  # of InputOptions
    assignments: list[str] | None
    calibration: str | None
    toolchain: str | None

    def workload(self) -> "Workload":
        from tilefwk.workload import load

        return load(self.path, self.soc, **self.inputs)

    def target_for(self, workload: "Workload") -> "Target":
        from tilefwk.serving.targets import resolve_setup

        setup = resolve_setup(settings_from(self.assignments), self.calibration, self.toolchain)
        return setup.target_for(workload)

    def workload_or_entry(self, database: "Database") -> tuple["Workload", "Target"]:
        """Load the input. Where there is no such file, it may name a stored entry."""
        from tilefwk.upkeep.stored_kernels import stored_workload

        is_file = os.path.lexists(self.path)
        if is_file or not (stored := stored_workload(database, str(self.path), self.soc)):
            workload = self.workload()
            return workload, self.target_for(workload)
        workload, target = stored
        return workload, replace(target, toolchain=self.toolchain or target.toolchain)

    def command(self, name: str, *flags: str, **more: str | None) -> str:
        """A command to paste, which meets the same entries as this one."""
        return command_line(
            name,
            self.path,
            *flags,
            soc=self.soc,
            **{name: str(value) for name, value in self.inputs.items()},
            set=self.assignments,
            calibration=self.calibration,
            toolchain=self.toolchain,
            **more,
        )
