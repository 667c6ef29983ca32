"""Throwaway stores for the benchmarks that run in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import tilefwk
from benchmarks.comparing import SOC
from benchmarks.kernels import Fields
from benchmarks.processes import write_workload
from tilefwk.plans.results import Report


@contextmanager
def tuned_store(ops: Sequence[Fields], soc: str = SOC) -> Iterator[tuple[str, Report]]:
    """The URL of a new store in which these ops are tuned, and the report of that."""
    with TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/tilefwk.db"
        workload = tilefwk.load(write_workload(Path(folder, "ops.json"), ops), soc)
        yield url, tilefwk.tune(workload, direct=True, url=url)
