"""Opening a store of 100,000 entries for one lookup, beside Kernel Tuner's cache of that size."""

import json
import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from kernel_tuner.util import read_cache
from sqlalchemy import insert

import tilefwk
from benchmarks.comparing import SOC, Row, cpu_seconds, in_turn, ratio
from benchmarks.stores import tuned_store
from tilefwk.cache.entry import Entry
from tilefwk.storage.database import Database
from tilefwk.storage.entries import columns_of, read_entries
from tilefwk.storage.tables import entries

ENTRIES = 100_000
MATMUL = {"kind": "matmul", "dtype": "bf16", "m": 200, "n": 4096, "k": 4096}


def add_relatives(url: str, function_hash: str) -> None:
    """Copies of one entry under other values of m. All are of its family, the worst case."""
    with Database(url) as database:
        entry = read_entries(database, [function_hash])[function_hash]
        assert isinstance(entry, Entry)
        rows = []
        for m in range(1000, 1000 + ENTRIES - 1):
            key = replace(entry.key, problem=entry.key.problem.replace('"m":200', f'"m":{m}'))
            rows.append(columns_of(replace(entry, key=key)) | {"updated_at": m})
        with database.writing() as connection:
            connection.execute(insert(entries), rows)


def write_peer_cache(path: Path) -> None:
    """As Kernel Tuner writes it, with its default of seven timings an entry."""
    draw, names, lines = random.Random(0), "abcde", []
    spent = ("compile_time", "verification_time", "benchmark_time", "framework_time")
    for point in product(range(10), repeat=len(names)):
        record = dict(zip(names, point, strict=True)) | {name: draw.random() for name in spent}
        record |= {"time": draw.random(), "times": [draw.random() for _ in range(7)]}
        lines.append(f'"{",".join(map(str, point))}": {json.dumps(record)}')
    header = {"device_name": "", "kernel_name": "", "tune_params_keys": list(names)}
    path.write_text(json.dumps(header)[:-1] + ', "cache": {\n' + ",\n".join(lines) + "}\n}")


def run() -> Iterator[Row]:
    with tuned_store([MATMUL]) as (url, report), TemporaryDirectory() as folder:
        add_relatives(url, report.kernels[0].hash)
        write_peer_cache(path := Path(folder, "cache.json"))

        def theirs() -> object:
            return read_cache(path, open_cache=False)["cache"]["1,2,3,4,5"]

        def ours() -> None:
            with tilefwk.open_cache(url) as cache:
                if cache.lookup(tilefwk.make_op(**MATMUL), SOC).source != "cache":
                    raise RuntimeError("the tuned entry was not served")

        times = in_turn(lambda: cpu_seconds(theirs), lambda: cpu_seconds(ours), rounds=5)
    yield ratio("Open 100,000 entries and look one up, Kernel Tuner / ours", *times, at_least=50)
