"""The table of kernels inside a profiler's output folder."""

from pathlib import Path

from tilefwk.base.errors import InputError

# The PyTorch profiler writes the first from the second, so it is the same run.
_TABLES = ("kernel_details*.csv", "op_summary*.csv")
_MAX_DEPTH = 5  # msprof's deepest is RUN/PROF_*/device_0/summary/


def profile_in(folder: Path) -> Path:
    for table in _TABLES:
        found = sorted(
            path for depth in range(_MAX_DEPTH) for path in folder.glob("*/" * depth + table)
        )
        if len(found) == 1:
            return found[0]
        if found:
            shown = ", ".join(str(path.relative_to(folder)) for path in found[:3])
            problem = f"the folder holds {len(found)} profiles"
            raise InputError(problem, f"name one of them: {shown}{', ...' * (len(found) > 3)}")
    raise InputError(
        "the folder holds no kernel_details.csv or op_summary.csv",
        "name a file, or export the raw data first with `msprof --export=on --output=FOLDER`",
    )
