"""Lookups in a warm process: of a tuned op, and of a batch never seen before."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from statistics import median
from typing import Any

from sqlalchemy import bindparam, create_engine, select

import tilefwk
from benchmarks.comparing import SOC, Row, cpu_seconds, in_turn, ratio
from benchmarks.kernels import Fields
from benchmarks.stores import large_store, tuned_store
from tilefwk.kinds.record import BOOKKEEPING, Op
from tilefwk.split import compile_splitter
from tilefwk.storage.tables import entries

Lookup = Callable[[Op, str], object]
HEADS = {"kind": "attention", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 128}
CALLS = 2000


def decode_batch(draw: random.Random, longest: int = 32768) -> Fields:
    return HEADS | {"q_lens": 1, "kv_lens": [draw.randint(128, longest) for _ in range(32)]}


def seconds_per_call(lookup: Lookup, ops: Sequence[Op]) -> float:
    def calls() -> None:
        for op in ops:
            lookup(op, SOC)

    return cpu_seconds(calls) / len(ops)


def tuple_and_dict(op: Op) -> Lookup:
    """Triton's way: a tuple of the fields that matter, as the key of a dict."""
    fields_of = attrgetter(*(name for name in type(op).model_fields if name not in BOOKKEEPING))
    table = {(SOC, fields_of(op)): op}
    return lambda op, soc: table[soc, fields_of(op)]


def _same(op: Op) -> list[Op]:
    return [op] * CALLS


def _equal(op: Op) -> list[Op]:
    return [op.model_copy() for _ in range(CALLS)]


def _timed(lookup: Lookup, make_ops: Callable[[Op], list[Op]], op: Op) -> float:
    return seconds_per_call(lookup, make_ops(op))


def exact() -> Iterator[Row]:
    kernels = [
        {"kind": "matmul", "dtype": "bf16", "m": 200, "n": 4096, "k": 4096},
        {"kind": "vector", "op": "Add", "dtype": "fp16", "inputs": [[4096, 1024]] * 2},
        decode_batch(random.Random(0)),
    ]
    with tuned_store(kernels) as (url, _), tilefwk.open_cache(url) as cache:
        slowest: dict[str, list[Row]] = {}
        for fields in kernels:
            op = tilefwk.make_op(**fields)
            if cache.lookup(op, SOC).source != "cache":
                raise RuntimeError("a tuned entry was not served")
            for which, make_ops in {"the same op": _same, "an equal new op": _equal}.items():
                ways = (cache.lookup, tuple_and_dict(op))
                times = in_turn(*(partial(_timed, way, make_ops, op) for way in ways), rounds=7)
                what = f"Repeated exact lookup of {which} / a tuple and a dict ({op.kind})"
                slowest.setdefault(which, []).append(ratio(what, *times, at_most=3))
    for rows in slowest.values():
        yield max(rows, key=attrgetter("figure"))


@contextmanager
def point_queries(url: str) -> Iterator[tuple[Callable[..., object], Callable[..., object]]]:
    """For a random row, on a pooled connection: prepared, and with the statement built anew."""
    engine, draw = create_engine(url), random.Random(0)
    statement = select(entries).where(entries.c.hash == bindparam("hash"))
    with engine.connect() as connection:
        hashes = connection.scalars(select(entries.c.hash).limit(CALLS)).all()

    def prepared(*_: object) -> object:
        with engine.connect() as connection:
            return connection.execute(statement, {"hash": draw.choice(hashes)}).one()

    def built(*_: object) -> object:
        with engine.connect() as connection:
            wanted = entries.c.hash == draw.choice(hashes)
            return connection.execute(select(entries).where(wanted)).one()

    yield prepared, built
    engine.dispose()


def each_seconds(call: Callable[[Any], object], arguments: Iterable[object]) -> list[float]:
    """By the wall clock, so that a wait for another thread or process counts."""
    times = []
    for argument in arguments:
        started = time.perf_counter()
        call(argument)
        times.append(time.perf_counter() - started)
    return times


def median_seconds(
    call: Callable[[Any], object], arguments: Iterable[object] = range(CALLS)
) -> float:
    return median(each_seconds(call, arguments))


def ragged() -> Iterator[Row]:
    """Long contexts have nothing to gain, so the default stands; on short ones neighbours win."""
    compile_splitter()
    draw = random.Random(1)
    yield from _ragged(partial(decode_batch, draw, 32768), "up to 32,768 keys", "launch")
    draw = random.Random(1)
    yield from _ragged(partial(decode_batch, draw, 512), "up to 512 keys", "launch")
    in_tnd = {"layout": "TND", "sparse_mode": 3}
    yield from _ragged(lambda: decode_batch(draw) | in_tnd, "TND, up to 32,768 keys", "order")


def _ragged(new_batch: Callable[[], Fields], which: str, result: str) -> Iterator[Row]:
    """The mean waits for the background writer's turn, whose CPU time counts too."""
    sources = Counter[str]()
    with (
        large_store([new_batch() for _ in range(16)]) as (url, _),
        tilefwk.open_cache(url) as cache,
        point_queries(url) as queries,
    ):

        def new_ops(count: int) -> list[Op]:
            return [tilefwk.make_op(**new_batch()) for _ in range(count)]

        def with_result(op: Op) -> object:
            plan = cache.lookup(op, SOC)
            sources[plan.source] += 1
            return getattr(plan, result)

        def one_round(ops: Sequence[Op]) -> None:
            each_seconds(with_result, ops)
            time.sleep(1.2)

        each_seconds(with_result, new_ops(10))
        compile_splitter()  # the loops that those lookups ran
        mean, prepared, built = in_turn(
            lambda: cpu_seconds(partial(one_round, new_ops(CALLS))) / CALLS,
            *(partial(seconds_per_call, query, [None] * CALLS) for query in queries),
            rounds=5,
        )
        alone, whole, query = in_turn(
            lambda: median_seconds(partial(cache.lookup, soc=SOC), new_ops(100)),
            lambda: median_seconds(with_result, new_ops(100)),
            partial(median_seconds, queries[0], range(100)),
            rounds=21,
        )
    borrowed = f"{sources['neighbor'] / sources.total():.0%} better than the default"
    what = f"Lookup of a new decode batch of 32 ({which}, {borrowed}) / a prepared query, median"
    yield ratio(what, alone, query, at_most=1)
    yield ratio(f"The same, and reading its `{result}`", whole, query, at_most=1)
    yield ratio("The same, as mean CPU time with the background's", mean, prepared, at_most=1)
    yield ratio("That mean / a point query that is built each time", mean, built, at_most=2)


def custom() -> Iterator[Row]:
    """As a kernel's wrapper would call it: the op is described anew for every launch."""

    def fields(rows: int) -> Fields:
        return {
            "kind": "custom",
            "name": "softmax",
            "shape": {"rows": rows, "columns": 4096},
            "parameters": {"block": [128, 256, 512, 1024], "stages": [1, 2]},
            "default": {"block": 128, "stages": 1},
            "constraints": ["columns % block == 0"],
            "buffers": {"ub": "4 * block * stages"},
        }

    def launch(step: int) -> None:
        if cache.lookup(tilefwk.make_op(**fields(1 + step % 8)), SOC).source != "cache":
            raise RuntimeError("a tuned entry was not served")

    tuned = large_store(list(map(fields, range(1, 9))), measure=lambda run: run["tiling"]["block"])
    with tuned as (url, _), tilefwk.open_cache(url) as cache, point_queries(url) as (query, _):
        times = in_turn(*(partial(median_seconds, way) for way in (launch, query)), rounds=7)
    yield ratio("`make_op` and a hit, for a custom kernel / a prepared query", *times, at_most=0.25)
