"""The commands that act on a workload's results, from any folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from tilefwk.base.commands import command_line
from tilefwk.kinds.target import Target
from tilefwk.workload import Workload

ORDER_COMMAND = "TILEFWK_ORDER=1 vllm serve MODEL"
_EXPORTS = {
    "bank": ("bank", "bank"),
    "flags": ("flags", "flags.sh"),
    "own-kernel": ("header", "tilings.h"),
    "rebuild": ("header", "tilings.h"),
}


@dataclass(frozen=True)
class Commands:
    """Each meets the same entries as the run that it was made for."""

    path: str  # empty for a workload without a file, which no command can name
    options: dict[str, str | list[str] | None]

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
        return cls(workload.path and os.path.abspath(workload.path), options)  # noqa: PTH100

    def line(self, command: str, *flags: str) -> str | None:
        return command_line(command, self.path, *flags, **self.options) if self.path else None

    def applying(self, route: str, kernel_hash: str = "") -> str | None:
        """A bank or a file of flags serves a whole process, so it is never of one kernel."""
        if route not in _EXPORTS:
            return ORDER_COMMAND if route == "order" else None
        form, output = _EXPORTS[route]
        only = ["--kernel", kernel_hash] if kernel_hash and form == "header" else []
        return self.line("export", *only, "--format", form, "-o", output)

    def measuring(self, route: str) -> str | None:
        is_stock = route in ("order", "bank")  # torch reaches those without a harness
        return self.line("tune", *(["--on-device"] if is_stock else ["--measure", "COMMAND"]))

    def comparing(self) -> str | None:
        """With an input of the same form, from after the change."""
        soc, kv_lens = self.options["soc"], self.options.get("kv_lens")
        paths = [self.path, f"AFTER{Path(self.path).suffix}"]
        return command_line("compare", paths, soc=soc, kv_lens=kv_lens) if self.path else None


def _text(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
