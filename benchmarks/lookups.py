"""Lookups in a warm process: of a tuned op, and of a batch never seen before."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import attrgetter

from sqlalchemy import create_engine, select

import tilefwk
from benchmarks.comparing import SOC, Row, cpu_seconds, in_turn, ratio
from benchmarks.kernels import Fields
from benchmarks.stores import tuned_store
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


def ragged() -> Iterator[Row]:
    """Long contexts have nothing to gain, so the default stands; on short ones neighbours win."""
    compile_splitter()
    for longest in (32768, 512):
        yield _ragged(partial(decode_batch, random.Random(1), longest), f"{longest:,} keys")


def _ragged(new_batch: Callable[[], Fields], longest: str) -> Row:
    """Each round waits for the background writer's turn, whose CPU time counts too."""
    draw, sources = random.Random(0), Counter[str]()
    with tuned_store([new_batch() for _ in range(16)]) as (url, report):
        cache = tilefwk.open_cache(url)
        engine, hashes = create_engine(url), [kernel.hash for kernel in report.kernels]

        def query(*_: object) -> object:
            with engine.connect() as connection:
                wanted = entries.c.hash == draw.choice(hashes)
                return connection.execute(select(entries).where(wanted)).one()

        def look_up(ops: Sequence[Op]) -> None:
            sources.update(cache.lookup(op, SOC).source for op in ops)
            time.sleep(1.2)

        def ours() -> float:
            ops = [tilefwk.make_op(**new_batch()) for _ in range(CALLS)]
            return cpu_seconds(partial(look_up, ops)) / CALLS

        times = in_turn(ours, partial(seconds_per_call, query, [None] * CALLS), rounds=5)
        cache.close()
        engine.dispose()
    borrowed = f"{sources['neighbor'] / sources.total():.0%} from neighbours"
    what = f"Lookup of a new decode batch of 32 (up to {longest}, {borrowed}) / a point query"
    return ratio(what, *times, at_most=2)
