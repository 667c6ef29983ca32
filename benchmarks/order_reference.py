"""The yardstick for orders of requests: the published time model, its greedy and its search.

Written from the description of the stock kernel, and sharing no code with the package. The
published timings have no prefill, whose rows are given the costs that the simulator finds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tilefwk.base.arithmetic import Floats, Integers

GROUP, HEAD_DIM = 8, 128


@dataclass(frozen=True)
class Batch:
    """Causal decodes, and behind them one chunk of prefill if `chunk_tokens` is above 0."""

    cores: int
    kv_heads: int
    decodes: int
    chunk_tokens: int = 0
    chunk_keys: int = 0

    @cached_property
    def seats(self) -> Floats:
        """The rows of each position on each core."""
        seats = np.zeros((self.decodes, self.cores))
        for row in range(self.decodes * self.kv_heads):
            seats[row // self.kv_heads, row % self.cores] += 1
        return seats

    @cached_property
    def chunk_rows(self) -> list[tuple[int, int]]:
        """The queries and keys of each row. The chunk is of over 64 tokens, so it has one head."""
        cached = self.chunk_keys - self.chunk_tokens
        return [
            (min(128, self.chunk_tokens - start), min(self.chunk_keys, start + 128 + cached))
            for start in range(0, self.chunk_tokens, 128)
            for _ in range(self.kv_heads * GROUP)
        ]

    @cached_property
    def prefill(self) -> Floats:
        """The chunk's load on each core, in the keys that a decode would read meanwhile."""
        loads = np.zeros(self.cores)
        for row, (queries, keys) in enumerate(self.chunk_rows, self.decodes * self.kv_heads):
            row_ns = keys * (5 + 4.6 * queries / 128) + 1400 + 4600 * queries / 128
            loads[row % self.cores] += round(row_ns / (5.3 if self.kv_heads == 1 else 9.6))
        return loads

    @cached_property
    def _keys_in_l2(self) -> float:
        return float(self.prefill.sum() - sum(keys for _, keys in self.chunk_rows) / 4)

    def loads_us(self, loads: Floats) -> Floats:
        """While a cores have work, each reads at the lesser of its own rate and its share."""
        launch_us, core, shared = (
            (69, 107e3, 1387e3) if self.kv_heads == 1 else (62.5, 60.5e3, 1030e3)
        )
        from_memory = 1 - self._keys_in_l2 / loads.reshape(-1, self.cores)[0].sum()
        rates = np.minimum(core, shared / from_memory / np.arange(self.cores, 0, -1))
        return np.asarray(launch_us + np.diff(np.sort(loads), prepend=0) @ (4 * HEAD_DIM / rates))

    def time_us(self, keys: Integers) -> float:
        return float(self.loads_us(self.prefill + keys @ self.seats))

    def greedy(self, keys: Integers) -> Integers:
        """Longest first, each to the free seat whose busiest core is lightest."""
        period = self.cores // np.gcd(self.cores, self.kv_heads)
        seats = [list(range(at, self.decodes, period)) for at in range(min(period, self.decodes))]
        sizes, owns = list(map(len, seats)), self.seats[: len(seats)] > 0
        loads, placed = self.prefill.copy(), np.zeros_like(keys)
        for length in sorted(keys, reverse=True):
            busiest = (loads * owns).max(axis=1).tolist()
            _, _, at = min((busiest[at], sizes[at], at) for at, free in enumerate(seats) if free)
            placed[seats[at].pop(0)] = length
            loads += length * self.seats[at]
        return placed

    def searched_us(self, keys: Integers) -> float:
        """Swap pairs while the time falls, from the greedy, ascending and given orders."""
        return min(map(self._descended_us, (self.greedy(keys), np.sort(keys), keys.copy())))

    def _descended_us(self, keys: Integers) -> float:
        loads = self.prefill + keys @ self.seats
        best_us, before_us = self.time_us(keys), np.inf
        while best_us < before_us:
            before_us = best_us
            for one in range(self.decodes):
                swapped = loads + (keys - keys[one])[:, None] * (self.seats[one] - self.seats)
                times_us = self.loads_us(swapped)
                if times_us[other := times_us.argmin()] < best_us - 1e-3:
                    loads, best_us = swapped[other], float(times_us[other])
                    keys[[one, other]] = keys[[other, one]]
        return best_us

    def arguments(self, keys: Sequence[int]) -> dict[str, Any]:
        """For `tilefwk.order_requests`."""
        has_chunk = bool(self.chunk_tokens)
        return {
            "kv_lens": [*keys, *[self.chunk_keys] * has_chunk],
            "q_lens": [1] * self.decodes + [self.chunk_tokens] if has_chunk else 1,
            "q_heads": GROUP * self.kv_heads,
            "kv_heads": self.kv_heads,
            "soc": {24: "910B2", 20: "910B3"}[self.cores],
        }


def lengths(random: np.random.Generator, count: int) -> Integers:
    return np.maximum(random.lognormal(np.log(3000), 0.9, count), 2).astype(np.int64)
