"""What neighbours keep of the gain of exact tuning, on batches that mix prefill and decode."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import tilefwk
from benchmarks.comparing import Row
from benchmarks.kernels import Fields
from benchmarks.stores import tuned_store

STEPS = 400
TUNED, LOOKED_UP = slice(0, 200, 10), slice(205, STEPS, 10)
CHUNK_TOKENS = 2048  # of prefill in one step


@dataclass(frozen=True)
class Stream:
    soc: str
    q_heads: int
    kv_heads: int
    head_dim: int
    layout: str
    seed: int


STREAMS = (
    Stream("910B2", 64, 8, 128, "BSND", 201),
    Stream("910B4", 28, 4, 128, "BSND", 202),
    Stream("910B3", 12, 2, 128, "TND", 203),
    Stream("910B2", 64, 1, 576, "TND", 204),
    Stream("950PR", 24, 4, 128, "BSND", 205),
    Stream("950PR", 32, 8, 128, "BSND", 1),  # the worst of those that the rule was developed on
)


def batches(stream: Stream) -> Iterator[Fields]:
    """Continuous batching with chunked prefill. Load and prompt lengths double along the stream."""
    draw, decoding = random.Random(stream.seed), list[int]()
    heads = {name: vars(stream)[name] for name in ("q_heads", "kv_heads", "head_dim", "layout")}

    def prompt(drift: float) -> int:
        return 32 + int(min(draw.lognormvariate(6.8, 0.9) * drift, 32768))

    for step in range(STEPS):
        drift = 2 ** (step / STEPS)
        decoding = [length + 1 for length in decoding if draw.random() > 0.05]
        decoding += [prompt(drift) for _ in range(round(20 * drift) - len(decoding))]
        arriving = [prompt(drift) for _ in range(draw.randint(1, 3))]
        chunks = [min(length, CHUNK_TOKENS // len(arriving)) for length in arriving]
        lengths = {"q_lens": [1] * len(decoding) + chunks, "kv_lens": decoding + arriving}
        yield {"kind": "attention", "sparse_mode": 3, "page_size": 128, **heads, **lengths}


def total_times_us(stream: Stream) -> tuple[float, float, float]:
    """Of the later batches: at their defaults, as looked up, and each tuned for itself."""
    steps = list(batches(stream))
    with tuned_store(steps[TUNED], stream.soc) as (url, _), tilefwk.open_cache(url) as cache:
        plans = [cache.lookup(tilefwk.make_op(**each), stream.soc) for each in steps[LOOKED_UP]]
    with tuned_store(steps[LOOKED_UP], stream.soc) as (_, exact):
        # Not the report's total, which leaves ties out while the lookups' sum has them.
        exact_us = sum(kernel.count * kernel.time_us for kernel in exact.kernels)
        return exact.default_us, sum(plan.time_us for plan in plans), exact_us


def run(streams: Sequence[Stream] = STREAMS) -> Iterator[Row]:
    for stream in streams:
        default_us, served_us, exact_us = total_times_us(stream)
        heads = f"{stream.q_heads}/{stream.kv_heads}x{stream.head_dim} {stream.layout}"
        yield Row(
            f"Share of exact tuning's saving that neighbours keep: {heads} on {stream.soc}",
            f"gain {default_us / served_us:.3f}; exact {default_us / exact_us:.3f}",
            (default_us - served_us) / (default_us - exact_us),
            at_least=0.8,
        )
