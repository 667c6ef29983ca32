"""The flag string, as a file for a shell to source."""

import shlex

from tilefwk.plans.gains import gain_of, is_tie
from tilefwk.plans.results import FlagStudy
from tilefwk.report.text import counted, printable, time_text


def flags_file(study: FlagStudy, soc: str) -> str:
    times = f"{time_text(study.default_us)} us before, {time_text(study.time_us)} us with them"
    notes = [
        f"AutoFuse flags for {soc}, written by tilefwk export. Source this before compiling.",
        "They replace AUTOFUSE_DFX_FLAGS, and need --enable_autofuse=true in AUTOFUSE_FLAGS.",
        f"Over {counted(study.kernels, 'vector kernel')}, simulated: {times} "
        f"({gain_of(study.default_us, study.time_us):.2f}x).",
    ]
    if is_tie(study.default_us, study.time_us):
        notes.append("That is a tie: there is nothing worth applying.")
    if not study.autofuse_kernels:
        notes.append("AutoFuse compiles none of those kernels, so the flags change nothing yet.")
    comments = "".join(f"# {printable(note)}\n" for note in notes)
    return f"{comments}export AUTOFUSE_DFX_FLAGS={shlex.quote(study.flags)}\n"
