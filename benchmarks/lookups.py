"""Lookups in a warm process: of a tuned op, and of a batch never seen before."""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from sqlalchemy import bindparam, create_engine, select

import tilefwk
from benchmarks.comparing import SOC, Row, cpu_seconds, in_turn, ratio
from benchmarks.kernels import Fields
from benchmarks.stores import tuned_store
from tilefwk.ops.record import BOOKKEEPING, Op
from tilefwk.split import compile_splitter
from tilefwk.storage.tables import entries

Lookup = Callable[[Op, str], object]
HEADS = {"kind": "attention", "q_heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 128}
CALLS = 2000


def decode_batch(draw: random.Random) -> Fields:
    return HEADS | {"q_lens": 1, "kv_lens": [draw.randint(128, 32768) for _ in range(32)]}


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


def ragged() -> Iterator[Row]:
    """Each round opens and closes the cache, so that writing down all its misses counts too."""
    compile_splitter()
    draw = random.Random(1)
    with tuned_store([decode_batch(draw) for _ in range(32)]) as (url, report):
        engine, hashes = create_engine(url), [kernel.hash for kernel in report.kernels]
        prepared = select(entries).where(entries.c.hash == bindparam("hash"))

        def query(*_: object) -> object:
            with engine.connect() as connection:
                wanted = entries.c.hash == draw.choice(hashes)
                return connection.execute(select(entries).where(wanted)).one()

        def prepared_query(*_: object) -> object:
            with engine.connect() as connection:
                return connection.execute(prepared, {"hash": draw.choice(hashes)}).one()

        def whole_life(ops: Sequence[Op]) -> None:
            with tilefwk.open_cache(url) as cache:
                for op in ops:
                    cache.lookup(op, SOC)

        def ours() -> float:
            ops = [tilefwk.make_op(**decode_batch(draw)) for _ in range(CALLS)]
            return cpu_seconds(partial(whole_life, ops)) / CALLS

        queries = (
            partial(seconds_per_call, way, [None] * CALLS) for way in (query, prepared_query)
        )
        lookup, written, reused = in_turn(ours, *queries, rounds=5)
        engine.dispose()
    what = "Lookup of a new ragged decode batch of 32 / a SQLAlchemy Core point query"
    yield ratio(what, lookup, written, at_most=2)
    yield ratio("The same / a point query whose statement is built only once", lookup, reused)
