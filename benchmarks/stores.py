"""Throwaway stores for the benchmarks that run in this process."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import insert

import tilefwk
from benchmarks.comparing import SOC
from benchmarks.kernels import Fields
from benchmarks.processes import write_workload
from tilefwk.cache.entry import Entry
from tilefwk.serving.plans.results import Report
from tilefwk.storage.database import Database
from tilefwk.storage.entries import columns_of
from tilefwk.storage.tables import entries

ENTRIES = 100_000
MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 200, "n": 4096, "k": 4096}


@contextmanager
def tuned_store(ops: Sequence[Fields], soc: str = SOC) -> Iterator[tuple[str, Report]]:
    """The URL of a new store in which these ops are tuned, and the report of that."""
    with TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/tilefwk.db"
        workload = tilefwk.load(write_workload(Path(folder, "ops.json"), ops), soc)
        yield url, tilefwk.tune(workload, direct=True, url=url)


@contextmanager
def large_store(
    ops: Sequence[Fields] = (MATMUL,), **options: object
) -> Iterator[tuple[str, Report]]:
    """Like `tuned_store`, but it begins with 100,000 matmuls of one family."""
    with TemporaryDirectory() as folder:
        url = f"sqlite:///{shutil.copy(Path(_filled_folder().name, 'tilefwk.db'), folder)}"
        workload = tilefwk.make_workload([tilefwk.make_op(**op) for op in ops], SOC)
        yield url, tilefwk.tune(workload, direct=True, url=url, **options)


def copies_of_matmul(url: str, heights: Sequence[int]) -> Iterator[Entry]:
    """Its tuned entry under other values of m. They fill a store, and cannot be served."""
    with tilefwk.open_cache(url, read_only=True) as opened:
        entry = opened.lookup(tilefwk.make_op(**MATMUL), SOC).entry
    for m in heights:
        key = replace(entry.key, problem=entry.key.problem.replace('"m":200', f'"m":{m}'))
        yield replace(entry, key=key)


@cache
def _filled_folder() -> TemporaryDirectory:
    folder = TemporaryDirectory()
    url = f"sqlite:///{folder.name}/tilefwk.db"
    tilefwk.tune(tilefwk.make_workload([tilefwk.make_op(**MATMUL)], SOC), direct=True, url=url)
    copies = copies_of_matmul(url, range(10**6 + 1, 10**6 + ENTRIES))
    rows = [columns_of(each) | {"updated_at": at} for at, each in enumerate(copies)]
    with Database(url) as database, database.writing() as connection:
        connection.execute(insert(entries), rows)
    return folder
