"""The commands that act on a workload's results, from any folder."""

from dataclasses import dataclass, field
from pathlib import Path

from tilefwk.base.commands import command_line
from tilefwk.kinds.target import Target
from tilefwk.serving.plans.routes import ROUTES
from tilefwk.workload import Workload
from tilefwk.workload.options import input_from_anywhere


@dataclass(frozen=True)
class Commands:
    """Each meets the same entries as the run that it was made for."""

    path: str = ""  # empty for a workload without a file, which no command can name
    options: dict[str, str | list[str] | None] = field(default_factory=dict)

    @classmethod
    def of(cls, workload: Workload, target: Target) -> "Commands":
        settings = target.changed_settings().items()
        options: dict[str, str | list[str] | None] = {
            "soc": workload.soc.removeprefix("Ascend"),
            **workload.options,
            "set": [f"{key}={_text(value)}" for key, value in settings if "_pgo" not in key],
            "calibration": target.calibration.name if target.calibration else None,
            "toolchain": target.toolchain or None,
        }
        return cls(workload.path and input_from_anywhere(workload.path), options)

    def line(self, command: str, *flags: str) -> str | None:
        return command_line(command, self.path, *flags, **self.options) if self.path else None

    def applying(self, name: str, *flags: str, is_one: bool = False) -> str | None:
        """Give the command that takes a route. `is_one` says that it exports a single kernel."""
        route = ROUTES.get(name)
        if not (route and route.export):
            return route.command if route else None
        form, output, output_of_one = route.export
        flags += ("--format", form, *route.export_flags)
        return self.line("export", *flags, "-o", output_of_one if is_one else output)

    def measuring(self, name: str) -> str | None:
        in_torch = name in ROUTES and ROUTES[name].runs_in_torch
        return self.line("tune", *(["--on-device"] if in_torch else ["--measure", "COMMAND"]))

    def comparing(self) -> str | None:
        """Give the command that compares the input with one from after a change."""
        soc, kv_lens = self.options["soc"], self.options.get("kv_lens")
        paths = [self.path, f"AFTER{Path(self.path).suffix}"]
        return command_line("compare", paths, soc=soc, kv_lens=kv_lens) if self.path else None


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
