"""The options of measuring on a device, which `tune` and `schedule add` share."""

from typing import Annotated

import typer

from tilefwk.cli.options import described

OnDevice = Annotated[
    bool, typer.Option("--on-device", help="Time stock operators on the NPU, through torch_npu.")
]
Measure = Annotated[
    str | None,
    described("COMMAND", "Time the finalists with it. It gets a JSON file's path, last or for {}."),
]
Check = Annotated[
    str | None,
    described("COMMAND", "Gets the same file after a run; exits with 0 if it was right."),
]
Budget = Annotated[int | None, described("N", "The most device runs in all (1000).")]
Candidates = Annotated[
    int | None, described("N", "Tilings to measure for a kernel (6; a custom kernel, 30).")
]
Repeats = Annotated[int | None, described("N", "Runs of each finalist (3).")]
Timeout = Annotated[float | None, described("SECONDS", "After which a run is killed (300).")]
Device = Annotated[
    str | None, described("IDS", "The device to measure on (0), or several: 0,1,2,3.")
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Measure again the tilings that failed before.")
]
