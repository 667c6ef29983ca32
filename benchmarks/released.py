"""A whole tune beside the same tune of the first release, which is taken from git."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparing import Row, ratio
from benchmarks.kernels import distinct_kernels
from benchmarks.processes import Finished, first_tune, run, write_workload

RELEASED = "8c7465a"
# With flows/ and storage/ inside the package, no module can come from the installed checkout.
_COMMAND = "import sys; sys.path[0] = sys.argv.pop(1); from tilefwk.cli.main import main; main()"


def check_out(folder: Path) -> None:
    root = Path(__file__).resolve().parents[1]
    names = ("tilefwk", "flows", "storage")
    archive = subprocess.check_output(["git", "archive", RELEASED, *names], cwd=root)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    for name in names[1:]:
        (folder / name).rename(folder / "tilefwk" / name)


def released_tune(folder: Path, *arguments: object) -> Finished:
    with TemporaryDirectory() as home:
        return run(sys.executable, "-c", _COMMAND, folder, "tune", *arguments, TILEFWK_HOME=home)


def tune(count: int = 1000) -> Iterator[Row]:
    with TemporaryDirectory() as name:
        folder, kernels = Path(name), distinct_kernels(count)
        check_out(folder)
        for some in (kernels[:20], kernels):  # the first round compiles bytecode and the splitter
            path = write_workload(folder / "kernels.json", some)
            then, now = released_tune(folder, path, "--direct"), first_tune(path, "--direct")
    what = f"`tune --direct` of {count:,} kernels / the same at {RELEASED}"
    yield ratio(what, now.seconds, then.seconds, at_most=0.4)
