"""The call through which torch runs an op's stock operator, as `tune --on-device` makes it."""

from dataclasses import dataclass
from typing import Any, Literal

from tilefwk.kinds.record import Op


@dataclass(frozen=True)
class TorchCall:
    form: Literal["product", "attention", "function"]  # the harness has a way to run each
    arguments: dict[str, Any]  # JSON values, which that way takes as keywords
    op: Op  # what torch then runs: never a kernel that AutoFuse compiles
