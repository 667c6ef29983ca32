"""A server's life: lookups while another process writes, and memory under ever new shapes."""

import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.synchronize import Event
from statistics import median

import psutil

import tilefwk
from benchmarks.comparing import SOC, Row, ratio
from benchmarks.kernels import Fields
from benchmarks.lookups import HEADS, decode_batch, each_seconds, median_seconds, point_queries
from benchmarks.stores import MATMUL, copies_of_matmul, large_store
from tilefwk.split import compile_splitter
from tilefwk.storage.database import Database
from tilefwk.storage.entries import keep_better

BURST, BURSTS, WARM_UP_BURSTS = 40, 600, 100
SHAPES = 1_000_000
_SPAWN = multiprocessing.get_context("spawn")


def keep_storing(url: str, started: Event) -> None:
    """Fifty entries a second, in the family of those that are being served."""
    with Database(url) as database:
        for entry in copies_of_matmul(url, range(2 * 10**6, 3 * 10**6)):
            with database.writing() as connection:
                keep_better(connection, [entry])
            started.set()
            time.sleep(0.02)


def bursts_seconds(url: str, tuned: list[Fields]) -> tuple[list[list[float]], list[float], float]:
    """Of each step's hits, of its one new batch, and of the query."""
    draw, bursts, misses = random.Random(0), [], []
    with tilefwk.open_cache(url) as cache, point_queries(url) as (query, _):
        look_up = partial(cache.lookup, soc=SOC)
        for _ in range(WARM_UP_BURSTS + BURSTS):
            bursts.append(each_seconds(look_up, [tilefwk.make_op(**each) for each in tuned]))
            misses += each_seconds(look_up, [tilefwk.make_op(**decode_batch(draw))])
            time.sleep(0.02)
        if any(look_up(tilefwk.make_op(**each)).source != "cache" for each in tuned):
            raise RuntimeError("a tuned entry was not served")
        return bursts[WARM_UP_BURSTS:], misses[WARM_UP_BURSTS:], median_seconds(query)


def beside_a_writer() -> Iterator[Row]:
    """The server is a new process, so that it also meets the loading of the compiled splitter."""
    tuned = [MATMUL | {"m": 16 * step} for step in range(1, BURST + 1)]
    with large_store(tuned, trials=0) as (url, _), ProcessPoolExecutor(1, _SPAWN) as server:
        writer = _SPAWN.Process(target=keep_storing, args=(url, started := _SPAWN.Event()))
        writer.start()
        try:
            started.wait(120)
            bursts, misses, query = server.submit(bursts_seconds, url, tuned).result()
            if not writer.is_alive():
                raise RuntimeError("the writer failed")
        finally:
            writer.kill()
    what = "A hit beside a writer, median of the slowest burst of 40 / a prepared query"
    yield ratio(what, max(map(median, bursts)), query, at_most=0.25)
    slowest = max(*map(max, bursts), *misses)
    yield ratio("The slowest lookup of that run / a prepared query", slowest, query, at_most=100)


def new_shape(draw: random.Random, number: int) -> Fields:
    """A tenth of the shapes has enough custom kernels to fill the bounds on ops and families."""
    if number % 100 == 0:
        return MATMUL | {"m": 1 + number // 100}
    if number % 20 == 1:  # each of a family of its own
        return {"kind": "custom", "name": f"k{number}", "parameters": {"block": [1, 2]}}
    return HEADS | {"q_lens": 1, "kv_lens": draw.choices(range(128, 32769), k=32)}


def resident_bytes(url: str) -> list[int]:
    """After a tenth of the shapes, and after all."""
    draw, sizes = random.Random(0), []
    compile_splitter()  # so that both sizes include numba
    with tilefwk.open_cache(url) as cache:
        for number in range(SHAPES):
            cache.lookup(tilefwk.make_op(**new_shape(draw, number)), SOC)
            if number + 1 in (SHAPES // 10, SHAPES):
                sizes.append(psutil.Process().memory_info().rss)
    return sizes


def memory() -> Iterator[Row]:
    with large_store() as (url, _), ProcessPoolExecutor(1, _SPAWN) as server:
        tenth, whole = server.submit(resident_bytes, url).result()
    what = f"Memory of a server after {SHAPES:,} distinct shapes / after a tenth of them"
    yield Row(what, f"{whole / 1e6:.0f} MB / {tenth / 1e6:.0f} MB", whole / tenth, at_most=1.2)
