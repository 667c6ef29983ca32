"""`order_requests`: what it gains under the published time model, and what a call costs."""

from collections.abc import Iterator
from functools import partial
from itertools import count, product

import numpy as np

import tilefwk
from benchmarks.comparing import Row, in_turn, ratio
from benchmarks.lookups import median_seconds, point_queries
from benchmarks.order_reference import GROUP, HEAD_DIM, Batch, lengths
from benchmarks.stores import large_store, tuned_store
from tilefwk.base.arithmetic import Floats, Integers
from tilefwk.kinds.attention.order.reach import ServedAttention
from tilefwk.kinds.attention.order.stream import Scheduled, served_orders

BATCHES_PER_CELL = {16: 40, 32: 40, 64: 20, 128: 8, 256: 4}  # by the count of decodes
KV_HEADS = (1, 2, 4, 8)
STREAM_STEPS, OUTPUT_TOKENS = 3000, 300
CALLS = 200
_ROUNDING_US = 1e-6


def ordered(batch: Batch, keys: Integers, max_swaps: int | None = None) -> list[int]:
    order = tilefwk.order_requests(**batch.arguments(keys.tolist()), max_swaps=max_swaps)
    return order[: batch.decodes]


def new_batch(draw: np.random.Generator, *sizes: int, has_prefill: bool) -> tuple[Batch, Integers]:
    cores, kv_heads, decodes = sizes
    tokens = int(draw.integers(128, 2049)) * has_prefill
    chunk_keys = (tokens + int(draw.integers(0, 4096))) * has_prefill
    return Batch(cores, kv_heads, decodes, tokens, chunk_keys), lengths(draw, decodes)


def cell_us(cores: int, kv_heads: int, decodes: int, has_prefill: bool) -> Floats:
    """A line for each batch: its time as given, under the greedy, the search, and our order."""
    draw, lines = np.random.default_rng([cores, kv_heads, decodes]), []
    for _ in range(BATCHES_PER_CELL[decodes]):
        batch, keys = new_batch(draw, cores, kv_heads, decodes, has_prefill=has_prefill)
        orders = (keys, batch.greedy(keys), keys[ordered(batch, keys)])
        given_us, greedy_us, our_us = map(batch.time_us, orders)
        lines.append((given_us, greedy_us, batch.searched_us(keys), our_us))
    return np.array(lines)


def gains() -> Iterator[Row]:
    for cores, has_prefill in product((24, 20), (False, True)):
        sizes = product(KV_HEADS, BATCHES_PER_CELL)
        cells = [cell_us(cores, *each, has_prefill) for each in sizes]
        given_us, _, _, our_us = np.concatenate(cells).T
        given, greedy, searched, ours = np.array([cell.mean(axis=0) for cell in cells]).T
        where = f"{cores} cores{', with a prefill' * has_prefill}"
        slower = int((our_us > given_us + _ROUNDING_US).sum())
        measured = f"of {len(our_us)} batches"
        yield Row(f"Orders slower than the given one: {where}", measured, slower, at_most=0)
        yield Row(
            f"Gain of an order / the greedy's, in the worst of 20 cells: {where}",
            f"gains of {(given / ours).min():.2f} to {(given / ours).max():.2f}",
            float(((greedy + _ROUNDING_US) / ours).min()),
            at_least=1,
        )
        yield Row(
            f"Share of the search's saving that an order keeps: {where}",
            f"the greedy keeps {(given - greedy).sum() / (given - searched).sum():.2f}",
            float((given - ours).sum() / (given - searched).sum()),
            at_least=0.85,
        )


def stream(batch: Batch) -> tuple[float, float]:
    """With one swap a step at most: the share of the greedy's gain, and the swaps a step."""
    draw = np.random.default_rng([batch.kv_heads, batch.decodes])
    keys, seats = lengths(draw, batch.decodes), np.arange(batch.decodes)
    times_us, swaps = np.zeros(3), 0
    for step in range(STREAM_STEPS):
        leaving = draw.random(batch.decodes) < 1 / OUTPUT_TOKENS
        keys = np.where(leaving, lengths(draw, batch.decodes), keys + 1)
        before, seats = seats, seats[ordered(batch, keys[seats], max_swaps=1)]
        swaps += bool((before != seats).any())
        if step % 10 == 0:
            given_us, greedy_us, our_us = map(
                batch.time_us, (keys, batch.greedy(keys), keys[seats])
            )
            times_us += (
                given_us,
                min(greedy_us, given_us),
                our_us,
            )  # a greedy that loses is not used
    given_us, greedy_us, our_us = times_us
    return float((given_us / our_us - 1) / (given_us / greedy_us - 1)), swaps / STREAM_STEPS


def streams() -> Iterator[Row]:
    sizes = product((24, 20), KV_HEADS, (32, 64, 128))
    shares, swaps = zip(*(stream(Batch(*each)) for each in sizes), strict=True)
    what, worst = "with `max_swaps=1`, in the worst of 24 streams", "median {:.2f}".format
    yield Row(
        f"Share of the greedy's gain {what}", worst(np.median(shares)), min(shares), at_least=0.95
    )
    yield Row(f"Swaps a step {what}", worst(np.median(swaps)), max(swaps), at_most=0.2)


def served_share(kv_heads: int, decodes: int) -> float:
    """Gives the share of a whole search's saving that the plugin's lasting order keeps."""
    served = ServedAttention("910B2", "0.23", GROUP * kv_heads, kv_heads, HEAD_DIM)
    draw, names = np.random.default_rng([kv_heads, decodes]), count()
    steps = [dict[int, Scheduled]()]
    for _ in range(STREAM_STEPS):
        staying = (each for each in steps[-1].items() if draw.random() > 1 / OUTPUT_TOKENS)
        step = {name: Scheduled(1, each.kv_len + 1, True) for name, each in staying}
        for prompt in lengths(draw, decodes - len(step)).tolist():
            step[next(names)] = Scheduled(prompt, prompt, False)
        steps.append(step)
    times_us = np.zeros(3)
    for step, order in [*zip(steps, served_orders(served, steps), strict=True)][200::10]:
        given, ours = (
            np.array([step[name].kv_len for name in each if step[name].is_decode])
            for each in (step, order)
        )
        batch = Batch(24, kv_heads, len(given))
        times_us += [*map(batch.time_us, (given, ours, given[ordered(batch, given)]))]
    given_us, our_us, searched_us = times_us
    return float((given_us - our_us) / (given_us - searched_us))


def plugin() -> Iterator[Row]:
    shares = [served_share(*each) for each in product(KV_HEADS, (32, 64, 256))]
    what = "Share of a tune's saving that the vLLM plugin's order keeps, median of 12 streams"
    yield Row(what, f"{min(shares):.2f} to {max(shares):.2f}", float(np.median(shares)))


def agreement() -> Iterator[Row]:
    """Times the orders by the simulator, on a chip of each count of cores and each bandwidth."""
    for soc, has_prefill in product(("910B2", "910B3", "910B4"), (False, True)):
        draw, ops = np.random.default_rng(0), []
        for kv_heads, decodes, _ in product(KV_HEADS, (16, 32, 64, 128), range(8)):
            batch, keys = new_batch(draw, 24, kv_heads, decodes, has_prefill=has_prefill)
            fields = batch.arguments(keys.tolist())
            del fields["soc"]
            call = {"layout": "TND", "head_dim": HEAD_DIM, "page_size": 128, "sparse_mode": 3}
            ops.append({"kind": "attention", **call, **fields})
        with tuned_store(ops[:1], soc) as (url, _), tilefwk.open_cache(url) as cache:
            plans = [cache.lookup(tilefwk.make_op(**each), soc) for each in ops[1:]]
        gain = sum(plan.default_us for plan in plans) / sum(plan.time_us for plan in plans)
        yield Row(
            f"Orders that the simulator finds slower: {soc}{', with a prefill' * has_prefill}",
            f"of {len(plans)} batches, which gain {gain:.3f}",
            sum(plan.time_us > plan.default_us for plan in plans),
            at_most=0,
        )


def speed() -> Iterator[Row]:
    """Of the slowest count of KV heads, on new batches, in most of which a swap is made."""
    with large_store() as (url, _), point_queries(url) as (query, _):
        for decodes in (32, 128, 256):
            draw, rows = np.random.default_rng(0), []
            batches = [lengths(draw, decodes).tolist() for _ in range(CALLS)]
            for kv_heads in KV_HEADS:
                heads = {"q_heads": GROUP * kv_heads, "kv_heads": kv_heads}
                call = partial(tilefwk.order_requests, **heads, soc="910B2", max_swaps=1)
                ways = (partial(median_seconds, each, batches) for each in (call, query))
                what = f"`order_requests` of {decodes} with `max_swaps=1` / a prepared query"
                rows.append(ratio(what, *in_turn(*ways, rounds=7), at_most=2))
            yield max(rows, key=lambda row: row.figure)
