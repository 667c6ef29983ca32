"""Opening a store of 100,000 entries for one lookup, beside Kernel Tuner's cache of that size."""

import json
import random
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from kernel_tuner.util import read_cache

import tilefwk
from benchmarks.comparing import SOC, Row, cpu_seconds, in_turn, ratio
from benchmarks.stores import MATMUL, large_store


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
    with large_store() as (url, _), TemporaryDirectory() as folder:
        write_peer_cache(path := Path(folder, "cache.json"))

        def theirs() -> object:
            return read_cache(path, open_cache=False)["cache"]["1,2,3,4,5"]

        def ours() -> None:
            with tilefwk.open_cache(url) as cache:
                if cache.lookup(tilefwk.make_op(**MATMUL), SOC).source != "cache":
                    raise RuntimeError("the tuned entry was not served")

        times = in_turn(lambda: cpu_seconds(theirs), lambda: cpu_seconds(ours), rounds=5)
    yield ratio("Open 100,000 entries and look one up, Kernel Tuner / ours", *times, at_least=115)
